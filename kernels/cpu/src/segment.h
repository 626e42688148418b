// Attention within one segment of keys: reading it, its softmax, and weighing its values.
#pragma once

#include "bytes.h"
#include "tile.h"

namespace baton {

constexpr Index kSegment = 256;
// Values are read two vectors at a time, which is one load of bfloat16 pairs.
constexpr Index kSpan = 2 * kLanes;

// From `begin` up to, but without, `end`.
struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
};

// Where a row of sums keeps dimension i. Widening leaves a span's even values before its odd ones.
template <class T>
constexpr Index sum_slot(size_t i) {
  return kPerWord<T> == 1 ? i : i / kSpan * kSpan + i % 2 * kLanes + i % kSpan / 2;
}

// Sums weights[r][key] * values[key] into sums[r], for R rows and S spans, key after key.
template <class T, int R, int S>
BATON_OUTLINE void weigh_tile(float* sums, Index stride, const Operand<T>* weights,
                              const T* const* values, Index at, Range keys, bool resume) {
  const Index begin = keys.begin, end = keys.end;
  Floats tile[R][2 * S];
  BATON_UNROLL
  for (int r = 0; r < R; r++) {
    BATON_UNROLL
    for (int v = 0; v < 2 * S; v++)
      tile[r][v] = resume ? load(sums + r * stride + at + v * kLanes) : Floats{};
  }
  auto words = [&](Index key, int v) {
    return load<Words>(values[key] + at + v / kPerWord<T> * kPerWord<T> * kLanes);
  };
  if constexpr (std::is_same_v<Operand<T>, float>) {
    for (Index key = begin; key < end; key++) {
      BATON_UNROLL
      for (int r = 0; r < R; r++) {
        Floats weight = splat(weights[r * kSegment + key]);
        BATON_UNROLL
        for (int v = 0; v < 2 * S; v++)
          tile[r][v] = multiply_add(weight, widen<T>(words(key, v), v % 2), tile[r][v]);
      }
    }
  } else {
#ifdef BATON_DOT_PAIRS
    // An even key and the next at a time. A lone one is paired with itself, at a weight of zero.
    auto add = [&](Index key, Index other, uint32_t kept) __attribute__((always_inline)) {
      Words pairs[R];
      BATON_UNROLL
      for (int r = 0; r < R; r++)
        pairs[r] = (load<uint32_t>(weights + r * kSegment + (key & ~1)) & kept) + Words{};
      BATON_UNROLL
      for (int v = 0; v < 2 * S; v++) {
        const Words a = words(key, v), b = words(other, v);
        const Words both = v % 2 ? a >> 16 | (b & 0xffff0000u) : (a & 0xffffu) | b << 16;
        BATON_UNROLL
        for (int r = 0; r < R; r++) tile[r][v] = BATON_DOT_PAIRS(pairs[r], both, tile[r][v]);
      }
    };
    if (begin % 2) add(begin, begin, 0xffff0000u);
    for (Index key = begin + begin % 2; key + 1 < end; key += 2) add(key, key + 1, ~0u);
    if (end % 2) add(end - 1, end - 1, 0xffffu);
#endif
  }
  BATON_UNROLL
  for (int r = 0; r < R; r++) {
    BATON_UNROLL
    for (int v = 0; v < 2 * S; v++) store(sums + r * stride + at + v * kLanes, tile[r][v]);
  }
}

// Sets the sums, or resumes them. They have the same bits however they are cut at even keys.
template <class T>
void weigh(float* sums, Index stride, const Operand<T>* weights, const T* const* values, Index rows,
           Range keys, bool resume) {
  if (resume && !keys.size()) return;
  constexpr int kMostRows = std::min(6, BATON_ACCUMULATORS / 2);
  for (Index row = 0; row < rows; row += kMostRows) {
    with_constant<kMostRows>(rows - row, [&](auto tile_rows) {
      constexpr int R = decltype(tile_rows)::value;
      constexpr int kMost = std::min(4, BATON_ACCUMULATORS / (2 * R));
      for (Index at = 0; at < stride; at += kMost * kSpan) {
        with_constant<kMost>((stride - at) / kSpan, [&](auto spans) {
          weigh_tile<T, R, decltype(spans)::value>(
              sums + row * stride, stride, weights + row * kSegment, values, at, keys, resume);
        });
      }
    });
  }
}

inline bool are_finite(const BFloat16* const* values, Index dim, Range keys) {
  bool found = false;
  for (Index key = keys.begin; key < keys.end; key++)
    for (Index i = 0; i < dim; i++) found |= (load<uint16_t>(values[key] + i) & 0x7f80) == 0x7f80;
  return !found;
}

// The same with matrix instructions, which take a span of keys at a time. Spans lie at fixed
// positions, and what a row does not see adds an exact zero, so its bits depend on no other row.
// That takes finite values, where only some rows see them. Whole tiles of rows are read and
// written.
template <class T>
void weigh_in_tiles(float* sums, Index stride, T* weights, const T* const* values, Index rows,
                    const Range* seen) {
  const Range keys{seen[0].begin, seen[rows - 1].end};
  const Range spans{keys.begin & -kSpan, round_up(keys.end, kSpan)};
  for (Index r = 0; r < rows; r++) {
    T* row = weights + r * kSegment;
    std::fill(row + spans.begin, row + seen[r].begin, T{});
    std::fill(row + seen[r].end, row + spans.end, T{});
  }
  const Index words = spans.size() / 2, panels = stride / kPanel;
  thread_local Scratch pair_scratch, start_scratch;
  uint32_t* pairs = pair_scratch.at_least<uint32_t>(words * stride);
  for (Index word = 0, key = spans.begin; word < words; word++, key += 2) {
    for (Index at = 0; at < stride; at += kSpan) {
      auto span_of = [&](Index n) {
        return keys.begin <= n && n < keys.end ? load<Words>(values[n] + at) : Words{};
      };
      const Words a = span_of(key), b = span_of(key + 1);
      const Words even = (a & 0xffffu) | b << 16, odd = a >> 16 | (b & 0xffff0000u);
      std::memcpy(pairs + at * words + word * kPanel, &even, sizeof even);
      std::memcpy(pairs + (at + kPanel) * words + word * kPanel, &odd, sizeof odd);
    }
  }
  auto starts = start_scratch.at_least<const uint32_t*>(panels + kTilePanels);
  for (Index n = 0; n < panels + kTilePanels; n++) starts[n] = pairs + n % panels * words * kPanel;
  multiply<T, T>({weights + spans.begin, kSegment, starts, kPanel, words, sums, stride, false},
                 rows, panels);
}

// Makes four columns of a panel from four keys, in blocks that the compiler shuffles in registers.
inline void transpose_four(uint32_t* to, const uint32_t* const* keys, Index words) {
  using Four = uint32_t __attribute__((vector_size(16)));
  Index w = 0;
  for (; w + 4 <= words; w += 4) {
    const Four a = load<Four>(keys[0] + w), b = load<Four>(keys[1] + w);
    const Four c = load<Four>(keys[2] + w), d = load<Four>(keys[3] + w);
    const Four ab[] = {{a[0], b[0], a[1], b[1]}, {a[2], b[2], a[3], b[3]}};
    const Four cd[] = {{c[0], d[0], c[1], d[1]}, {c[2], d[2], c[3], d[3]}};
    BATON_UNROLL
    for (int i = 0; i < 4; i++) {
      const int half = i / 2, at = i % 2 * 2;
      const Four word = {ab[half][at], ab[half][at + 1], cd[half][at], cd[half][at + 1]};
      std::memcpy(to + (w + i) * kPanel, &word, sizeof word);
    }
  }
  for (; w < words; w++)
    for (int i = 0; i < 4; i++) to[w * kPanel + i] = load<uint32_t>(keys[i] + w);
}

// Exactly, but too small by F::kShortfall.
template <class F>
void widen_page(BFloat16* to, const F* from, Index n) {
  for_vectors(n, [=](Index i, Index left) {
    F last[kLanes] = {};
    const F* codes = left < kLanes ? std::copy_n(from + i, left, last) - left : from + i;
    const Halves halves = __builtin_convertvector((Words)F::widened(codes) >> 16, Halves);
    std::memcpy(to + i, &halves, left * sizeof(BFloat16));
  });
}

// What a cache's values are multiplied by, beside its scales, once they are read.
inline float shortfall(const LayerCache& cache) {
  return cache.kind == kFp8 ? E4M3::kShortfall : 1;
}

// Some of one head's keys and values in one segment, indexed from the segment's start. They are
// read in place, unless the keys are latent, a page is no whole number of panels or a value no
// whole number of spans: then from a padded copy. Pages of fp8 are first copied to bfloat16.
template <class T>
struct Segment {
  const uint32_t* panels[kSegment / kPanel + kTilePanels] = {};
  Index word_stride;
  const T* values[kSegment];

  Segment(const LayerCache& cache, Index seat, Index head, Index start, Range keys) {
    const Index dim = cache.head_dim, words = dim / kPerWord<T>, page = cache.page_size;
    const Index value_dim = cache.value_dim();
    const Index values_at = cache.latent ? dim - value_dim : page * dim;
    const bool in_place = !cache.latent && page % kPanel == 0;
    thread_local Scratch key_scratch;
    uint32_t* copy = in_place ? nullptr : key_scratch.at_least<uint32_t>(words * kSegment);
    word_stride = in_place ? page : cache.latent ? kPanel : kSegment;
    const Index first = keys.begin / kPanel * kPanel;
    Index i = in_place ? first : keys.begin;
    const Index first_page = (start + i) / page;
    for (Index slot = (start + i) % page, n = first_page; i < keys.end; slot = 0, n++) {
      const T* block = read_page(cache, seat, head, n, n - first_page);
      const uint32_t* columns = reinterpret_cast<const uint32_t*>(block) + slot;
      const Index count = std::min(keys.end - i, page - slot);
      for (Index j = 0; j < count; j++) values[i + j] = block + values_at + (slot + j) * dim;
      for (Index j = 0; in_place && j < count; j += kPanel) panels[(i + j) / kPanel] = columns + j;
      for (Index w = 0; !in_place && !cache.latent && w < words; w++)
        std::memcpy(copy + w * kSegment + i, columns + w * page, 4 * count);
      i += count;
    }
    for (i = first; !in_place && i < keys.end; i += kPanel)
      panels[i / kPanel] = copy + (cache.latent ? i * words : i);
    if (cache.latent) transpose_keys(copy, values_at, words, keys);
    if (value_dim % kSpan) pad_values(value_dim, keys);
  }

 private:
  static const T* read_page(const LayerCache& cache, Index seat, Index head, Index n, Index nth) {
    if (cache.kind <= kBFloat16) return cache.page<T>(seat, head, n);
    const Index size = (cache.latent ? 1 : 2) * cache.page_size * cache.head_dim;
    thread_local Scratch scratch;
    BFloat16* to = scratch.at_least<BFloat16>((kSegment / cache.page_size + 2) * size) + nth * size;
    if (cache.kind == kFp8) widen_page(to, cache.page<E4M3>(seat, head, n), size);
    if (cache.kind == kE5M2) widen_page(to, cache.page<E5M2>(seat, head, n), size);
    return reinterpret_cast<const T*>(to);
  }

  // A latent key starts `values_at` before its value.
  void transpose_keys(uint32_t* to, Index values_at, Index words, Range keys) const {
    for (Index i = keys.begin / 4 * 4; i < keys.end; i += 4) {
      const uint32_t* four[4];
      for (Index j = 0; j < 4; j++) {
        const T* value = values[std::clamp(i + j, keys.begin, keys.end - 1)];
        four[j] = reinterpret_cast<const uint32_t*>(value - values_at);
      }
      transpose_four(to + i / kPanel * kPanel * words + i % kPanel, four, words);
    }
  }

  void pad_values(Index dim, Range keys) {
    thread_local Scratch scratch;
    T* padded = scratch.at_least<T>(round_up(dim, kSpan) * kSegment);
    for (Index i = keys.begin; i < keys.end; i++, padded += round_up(dim, kSpan)) {
      std::copy_n(values[i], dim, padded);
      values[i] = padded;
    }
  }
};

// Turns the scores that each row has `seen` into weights of 2^(scale * (score - largest)), which
// may take the scores' place. The others may be anything, NaN too. All peaks come first, so that
// no row waits for its own.
template <class X>
void exponentiate(X* weights, float* scores, float scale, float* peaks, float* totals, Index rows,
                  const Range* seen) {
  for (Index r = 0; r < rows; r++) {
    float* row = scores + r * kSegment;
    const Index begin = seen[r].begin & -kSpan, end = round_up(seen[r].end, kSpan);
    std::fill(row + begin, row + seen[r].begin, -INFINITY);
    std::fill(row + seen[r].end, row + end, -INFINITY);
    Floats even = splat(-INFINITY), odd = even;
    for (Index i = begin; i < end; i += kSpan)
      even = larger(load(row + i), even), odd = larger(load(row + i + kLanes), odd);
    peaks[r] = largest_lane(larger(even, odd));
  }
  for (Index r = 0; r < rows; r++) {
    float* row = scores + r * kSegment;
    const Floats peak = splat(peaks[r]);
    Floats total{};
    for (Index i = seen[r].begin & -kSpan, end = seen[r].end; i < end; i += kSpan) {
      Floats even = exp2_of_negative((load(row + i) - peak) * scale);
      Floats odd = exp2_of_negative((load(row + i + kLanes) - peak) * scale);
      store_two(weights + r * kSegment + i, even, odd);
      total += even + odd;
    }
    totals[r] = sum_lanes(total);
  }
}

}  // namespace baton
