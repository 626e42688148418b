// Attention within one segment of keys: reading it, its softmax, and weighing its values.
#pragma once

#include "tile.h"

namespace baton {

constexpr Index kSegment = 256;
// Values are read two vectors at a time, which is one load of bfloat16 pairs.
constexpr Index kSpan = 2 * kLanes;

// Where a row of sums keeps dimension i. Widening leaves a span's even values before its odd ones.
template <class T>
constexpr Index sum_slot(size_t i) {
  return kPerWord<T> == 1 ? i : i / kSpan * kSpan + i % 2 * kLanes + i % kSpan / 2;
}

// Sums weights[r][key] * values[key] into sums[r], for R rows and S spans, key after key.
template <class T, int R, int S>
BATON_OUTLINE void weigh_tile(float* sums, Index stride, const Operand<T>* weights,
                              const T* const* values, Index at, Index begin, Index end) {
  Floats tile[R][2 * S];
  BATON_UNROLL
  for (int r = 0; r < R; r++) {
    BATON_UNROLL
    for (int v = 0; v < 2 * S; v++)
      tile[r][v] = begin ? load(sums + r * stride + at + v * kLanes) : Floats{};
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
    // Two keys at a time. A last one is paired with itself, at a weight of zero.
    auto add = [&](Index key, Index other, uint32_t kept) __attribute__((always_inline)) {
      Words pairs[R];
      BATON_UNROLL
      for (int r = 0; r < R; r++)
        pairs[r] = (load<uint32_t>(weights + r * kSegment + key) & kept) + Words{};
      BATON_UNROLL
      for (int v = 0; v < 2 * S; v++) {
        const Words a = words(key, v), b = words(other, v);
        const Words both = v % 2 ? a >> 16 | (b & 0xffff0000u) : (a & 0xffffu) | b << 16;
        BATON_UNROLL
        for (int r = 0; r < R; r++) tile[r][v] = BATON_DOT_PAIRS(pairs[r], both, tile[r][v]);
      }
    };
    for (Index key = begin; key + 1 < end; key += 2) add(key, key + 1, ~0u);
    if (end % 2) add(end - 1, end - 1, 0xffffu);
#endif
  }
  BATON_UNROLL
  for (int r = 0; r < R; r++) {
    BATON_UNROLL
    for (int v = 0; v < 2 * S; v++) store(sums + r * stride + at + v * kLanes, tile[r][v]);
  }
}

// From key 0 it sets the sums, and from a later one, which must be even, it adds to them.
template <class T>
void weigh(float* sums, Index stride, const Operand<T>* weights, const T* const* values, Index rows,
           Index begin, Index end) {
  constexpr int kMostRows = std::min(6, BATON_ACCUMULATORS / 2);
  for (Index row = 0; begin < end && row < rows; row += kMostRows) {
    with_constant<kMostRows>(rows - row, [&](auto tile_rows) {
      constexpr int R = decltype(tile_rows)::value;
      constexpr int kMost = std::min(4, BATON_ACCUMULATORS / (2 * R));
      for (Index at = 0; at < stride; at += kMost * kSpan) {
        with_constant<kMost>((stride - at) / kSpan, [&](auto spans) {
          weigh_tile<T, R, decltype(spans)::value>(
              sums + row * stride, stride, weights + row * kSegment, values, at, begin, end);
        });
      }
    });
  }
}

// One head's keys and values in one segment. They are read in place, unless a page is no whole
// number of panels or a head no whole number of spans: then from a padded copy.
template <class T>
struct Segment {
  const uint32_t* panels[kSegment / kPanel + kTilePanels] = {};
  Index word_stride;
  const T* values[kSegment];

  Segment(const LayerCache& cache, Index seat, Index head, Index start, Index length) {
    const Index dim = cache.head_dim, words = dim / kPerWord<T>, page = cache.page_size;
    thread_local Scratch key_scratch, value_scratch;
    uint32_t* copy = page % kPanel ? key_scratch.at_least<uint32_t>(words * kSegment) : nullptr;
    word_stride = copy ? kSegment : page;
    for (Index i = 0, slot = start % page, n = start / page; i < length; slot = 0, n++) {
      const T* block = cache.page<T>(seat, head, n);
      const uint32_t* keys = reinterpret_cast<const uint32_t*>(block) + slot;
      const Index count = std::min(length - i, page - slot);
      for (Index j = 0; j < count; j++) values[i + j] = block + (page + slot + j) * dim;
      for (Index j = 0; !copy && j < count; j += kPanel) panels[(i + j) / kPanel] = keys + j;
      for (Index w = 0; copy && w < words; w++)
        std::memcpy(copy + w * kSegment + i, keys + w * page, 4 * count);
      i += count;
    }
    for (Index i = 0; copy && i < length; i += kPanel) panels[i / kPanel] = copy + i;
    if (dim % kSpan) {
      T* padded = value_scratch.at_least<T>(round_up(dim, kSpan) * kSegment);
      for (Index i = 0; i < length; i++, padded += round_up(dim, kSpan)) {
        std::copy_n(values[i], dim, padded);
        values[i] = padded;
      }
    }
  }
};

// Turns each row's first visible(r) scores into weights of 2^(scale * (score - largest)), which may
// take the scores' place. The later ones may be anything, NaN too. All peaks come first, so that
// no row waits for its own.
template <class X, class Visible>
void exponentiate(X* weights, float* scores, float scale, float* peaks, float* totals, Index rows,
                  Visible visible) {
  for (Index r = 0; r < rows; r++) {
    float* row = scores + r * kSegment;
    const Index n = visible(r), padded = round_up(n, 2 * kLanes);
    std::fill(row + n, row + padded, -INFINITY);
    Floats even = splat(-INFINITY), odd = even;
    for (Index i = 0; i < padded; i += 2 * kLanes)
      even = larger(load(row + i), even), odd = larger(load(row + i + kLanes), odd);
    peaks[r] = largest_lane(larger(even, odd));
  }
  for (Index r = 0; r < rows; r++) {
    float* row = scores + r * kSegment;
    const Floats peak = splat(peaks[r]);
    Floats total{};
    for (Index i = 0, n = visible(r); i < n; i += 2 * kLanes) {
      Floats even = exp2_of_negative((load(row + i) - peak) * scale);
      Floats odd = exp2_of_negative((load(row + i + kLanes) - peak) * scale);
      store_two(weights + r * kSegment + i, even, odd);
      total += even + odd;
    }
    totals[r] = sum_lanes(total);
  }
}

}  // namespace baton
