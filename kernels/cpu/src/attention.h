// Causal attention over paged KV, the same for prompt chunks and single tokens.
//
// Keys are taken in segments that start at fixed positions. A row gets a softmax for each segment,
// and merges them in order. So its result depends on neither the other rows nor the page size.
#pragma once

#include <memory>

#include "matmul.h"

namespace baton {

constexpr Index kSegment = 128;
// Values are read two vectors at a time, which is one load of bfloat16 pairs.
constexpr Index kSpan = 2 * kLanes;

// Where a row of sums keeps dimension i. Widening leaves a span's even values before its odd ones.
template <class T>
constexpr Index sum_slot(Index i) {
  return kPerWord<T> == 1 ? i : i / kSpan * kSpan + i % 2 * kLanes + i % kSpan / 2;
}

// Adds weights[r][key] * values[key] to sums[r], for R rows and S spans, key after key.
template <class T, int R, int S>
void weigh_tile(float* sums, Index stride, const float* weights, const T* const* values, Index at,
                Index begin, Index end) {
  Floats tile[R][2 * S];
  BATON_UNROLL
  for (int r = 0; r < R; r++) {
    BATON_UNROLL
    for (int v = 0; v < 2 * S; v++) tile[r][v] = load(sums + r * stride + at + v * kLanes);
  }
  for (Index key = begin; key < end; key++) {
    BATON_UNROLL
    for (int r = 0; r < R; r++) {
      Floats weight = splat(weights[r * kSegment + key]);
      BATON_UNROLL
      for (int v = 0; v < 2 * S; v++) {
        Words words = load<Words>(values[key] + at + v / kPerWord<T> * kPerWord<T> * kLanes);
        tile[r][v] = multiply_add(weight, widen<T>(words, v % 2), tile[r][v]);
      }
    }
  }
  BATON_UNROLL
  for (int r = 0; r < R; r++) {
    BATON_UNROLL
    for (int v = 0; v < 2 * S; v++) store(sums + r * stride + at + v * kLanes, tile[r][v]);
  }
}

template <class T>
void weigh(float* sums, Index stride, const float* weights, const T* const* values, Index rows,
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
    auto key = [&](Index i) {
      return reinterpret_cast<const uint32_t*>(cache.keys<T>(seat, head, start + i)) +
             (start + i) % page;
    };
    if (page % kPanel == 0) {
      word_stride = page;
      for (Index i = 0; i < length; i += kPanel) panels[i / kPanel] = key(i);
    } else {
      thread_local std::vector<uint32_t> scratch;
      uint32_t* copy = at_least(scratch, words * kSegment);
      word_stride = kSegment;
      for (Index i = 0; i < length; i++) {
        const uint32_t* from = key(i);
        for (Index w = 0; w < words; w++) copy[w * kSegment + i] = load<uint32_t>(from + w * page);
        if (i % kPanel == 0) panels[i / kPanel] = copy + i;
      }
    }
    for (Index i = 0; i < length;) {
      const T* value = cache.value<T>(seat, head, start + i);
      Index end = std::min(length, i + page - (start + i) % page);
      for (; i < end; i++, value += dim) values[i] = value;
    }
    if (dim % kSpan) {
      thread_local std::vector<T> scratch;
      T* copy = at_least(scratch, round_up(dim, kSpan) * kSegment);
      for (Index i = 0; i < length; i++, copy += round_up(dim, kSpan)) {
        std::copy_n(values[i], dim, copy);
        values[i] = copy;
      }
    }
  }
};

// A softmax's normaliser, as its largest score and the sum of exp(score - largest).
struct Mass {
  float peak, total;
};

// Turns the first n scores into exp(score - largest). The later ones may be anything, NaN too.
inline Mass exponentiate(float* scores, Index n) {
  Index padded = round_up(n, kLanes);
  std::fill(scores + n, scores + padded, -INFINITY);
  float peak = maximum(scores, padded);
  Floats total{};
  for (Index i = 0; i < padded; i += kLanes) {
    Floats weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return {peak, sum_lanes(total)};
}

inline void merge(Mass& mass, float* sums, Mass next, const float* next_sums, Index n) {
  float peak = std::max(mass.peak, next.peak);
  Floats scales = exp(Floats{mass.peak - peak, next.peak - peak});
  mass = {peak, mass.total * scales[0] + next.total * scales[1]};
  for (Index i = 0; i < n; i += kLanes)
    store(sums + i, load(sums + i) * scales[0] + load(next_sums + i) * scales[1]);
}

// Adjacent tokens of one seat.
struct Run {
  Index row, tokens;
};

// All the query heads that share one KV head, for one run, so that each key is read once for them.
template <class T>
void attend(Rows out, Rows queries, const LayerCache& cache, Batch batch, float scale, Run run,
            Index head) {
  const Index dim = cache.head_dim, padded = round_up(dim, kSpan);
  const Index group = out.width / dim / cache.heads, rows = run.tokens * group;
  const Index seat = batch.seats[run.row], first = batch.positions[run.row];
  auto place = [&](Rows buffer, Index r) {
    return buffer[run.row + r / group] + (head * group + r % group) * dim;
  };

  thread_local std::vector<float> scratch;
  thread_local std::vector<Mass> mass_scratch;
  float* scores = at_least(scratch, rows * (kSegment + 3 * padded));
  float *sums = scores + rows * kSegment, *parts = sums + rows * padded, *q = parts + rows * padded;
  Mass *masses = at_least(mass_scratch, 2 * rows), *part_masses = masses + rows;
  std::fill_n(sums, rows * padded, 0.f);
  std::fill_n(masses, rows, Mass{-INFINITY, 0});
  for (Index r = 0; r < rows; r++) {
    const float* query = place(queries, r);
    for (Index i = 0; i < dim; i++) q[r * dim + i] = query[i] * scale;
  }

  for (Index start = 0; start < first + run.tokens; start += kSegment) {
    auto visible = [&](Index r) { return std::min(kSegment, first + r / group + 1 - start); };
    const Index from = std::max<Index>(0, start - first) * group, length = visible(rows - 1);
    Segment<T> segment(cache, seat, head, start, length);
    Product<float> product{
        q + from * dim,           dim,      segment.panels, segment.word_stride, dim / kPerWord<T>,
        scores + from * kSegment, kSegment, false};
    multiply<T>(product, rows - from, ceil_div(length, kPanel));
    for (Index r = from; r < rows; r++)
      part_masses[r] = exponentiate(scores + r * kSegment, visible(r));

    // First the keys that all rows see, then each token's own: a masked value is never read.
    auto add_values = [&](Index r, Index count, Index begin, Index end) {
      weigh(parts + r * padded, padded, scores + r * kSegment, segment.values, count, begin, end);
    };
    std::fill_n(parts, rows * padded, 0.f);
    add_values(from, rows - from, 0, visible(from));
    for (Index r = from + group; r < rows; r += group)
      add_values(r, group, visible(from), visible(r));
    for (Index r = from; r < rows; r++)
      merge(masses[r], sums + r * padded, part_masses[r], parts + r * padded, padded);
  }

  for (Index r = 0; r < rows; r++) {
    float* result = place(out, r);
    for (Index i = 0; i < dim; i++) result[i] = sums[r * padded + sum_slot<T>(i)] / masses[r].total;
  }
}

inline void add_attend(Program& program, Rows out, Rows queries, LayerCache cache, Batch batch,
                       float scale) {
  const Index longest = ceil_div(48, out.width / cache.head_dim / cache.heads);
  auto runs = std::make_shared<std::vector<Run>>();
  auto plan = [=](Index) {
    runs->clear();
    for (Index row = 0; row < *out.count; row++) {
      bool joins = row > 0 && batch.seats[row] == batch.seats[row - 1];
      if (!joins || runs->back().tokens == longest) runs->push_back({row, 0});
      runs->back().tokens++;
    }
    return Index(runs->size()) * cache.heads;
  };
  with_stored_type(cache.is_bfloat16, [&](auto stored) {
    program.add(plan, [=](Index task) {
      // Head by head, so that tasks in a row find their keys in the cache.
      Run run = (*runs)[task % runs->size()];
      attend<decltype(stored)>(out, queries, cache, batch, scale, run, task / runs->size());
    });
  });
}

}  // namespace baton
