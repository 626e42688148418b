// Rows times panels: the linear op, and the scores of attention.
//
// Lanes run across the output's columns, and each output is one sum in the order of the input's
// columns. So a row gets the same bits whichever tile it falls in.
#pragma once

#include <memory>

#include "buffers.h"

namespace baton {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kTileRows = std::min(6, BATON_ACCUMULATORS / kPanelVectors);
constexpr int kTilePanels = 4;

constexpr int panels_for(int rows) {
  return std::clamp(BATON_ACCUMULATORS / (rows * kPanelVectors), 1, kTilePanels);
}

// X is the input's type: float, or BFloat16 where the processor multiplies pairs.
template <class X>
struct Product {
  const X* x;
  Index x_stride;
  // Followed by the kTilePanels that will probably be needed next, which are only prefetched.
  const uint32_t* const* panels;
  Index word_stride;
  Index words;
  float* out;
  Index out_stride;
  bool resume;  // Add to what `out` holds.
};

template <class W, int R, int P, class X>
void multiply_tile(const Product<X>& p, Index row, Index panel, Index ahead, Index ahead_step) {
  constexpr int V = P * kPanelVectors;
  const X* x = p.x + row * p.x_stride;
  float* out = p.out + row * p.out_stride + panel * kPanel;
  Floats sums[R][V];
  BATON_UNROLL
  for (int r = 0; r < R; r++) {
    BATON_UNROLL
    for (int v = 0; v < V; v++)
      sums[r][v] = p.resume ? load(out + r * p.out_stride + v * kLanes) : Floats{};
  }
  for (Index word = 0, at = 0; word < p.words; word++, at += p.word_stride, x += kPerWord<W>) {
    BATON_UNROLL
    for (int n = 0; n < P; n++) {
      // A single row is through its panels too soon for the next ones to be worth the cache.
      if (R == 1) __builtin_prefetch(p.panels[panel + n] + at + 8 * kPanel);
      if (R > 1)
        __builtin_prefetch(reinterpret_cast<const char*>(p.panels[panel + P + n]) + ahead, 0, 2);
    }
    ahead += ahead_step;
    auto weights = [&](int v) {
      return load<Words>(p.panels[panel + v / kPanelVectors] + at + v % kPanelVectors * kLanes);
    };
    if constexpr (std::is_same_v<X, float>) {
      BATON_UNROLL
      for (int part = 0; part < kPerWord<W>; part++) {
        BATON_UNROLL
        for (int r = 0; r < R; r++) {
          Floats input = splat(x[r * p.x_stride + part]);
          BATON_UNROLL
          for (int v = 0; v < V; v++)
            sums[r][v] = multiply_add(input, widen<W>(weights(v), part), sums[r][v]);
        }
      }
    } else {
#ifdef BATON_DOT_PAIRS
      BATON_UNROLL
      for (int r = 0; r < R; r++) {
        Words pair = load<uint32_t>(x + r * p.x_stride) + Words{};
        BATON_UNROLL
        for (int v = 0; v < V; v++) sums[r][v] = BATON_DOT_PAIRS(pair, weights(v), sums[r][v]);
      }
#endif
    }
  }
  BATON_UNROLL
  for (int r = 0; r < R; r++) {
    BATON_UNROLL
    for (int v = 0; v < V; v++) store(out + r * p.out_stride + v * kLanes, sums[r][v]);
  }
}

// The rows are cut into even tiles. While they pass over some panels, each fetches its share of
// the next ones, so that memory stays busy during the arithmetic.
template <class W, class X>
void multiply(const Product<X>& p, Index rows, Index panels) {
  const Index tiles = ceil_div(rows, kTileRows), step = ceil_div(p.word_stride * 4, tiles);
  const Index small = rows / tiles, larger_tiles = rows % tiles;
  // Fewer rows take more panels, to keep enough sums and memory streams in flight.
  const Index most = panels_for(ceil_div(rows, tiles));
  for (Index panel = 0; panel < panels; panel += most) {
    for (Index tile = 0, row = 0; tile < tiles; tile++) {
      const Index count = small + (tile < larger_tiles);
      with_constant<kTileRows>(count, [&](auto tile_rows) {
        constexpr int R = decltype(tile_rows)::value;
        with_constant<panels_for(R)>(std::min(most, panels - panel), [&](auto tile_panels) {
          multiply_tile<W, R, decltype(tile_panels)::value>(p, row, panel, tile * step * p.words,
                                                            step);
        });
      });
      row += count;
    }
  }
}

template <class W, class Input>
void add_product(Program& program, Rows out, Input input, Index x_stride, Weight weight,
                 const float* bias) {
  // A task's inputs and weights stay in the second-level cache at these sizes.
  constexpr Index kTaskRows = 16 * kTileRows, kPassWords = 1024;
  const Index panels = ceil_div(out.width, kPanel);
  auto task_panels = std::make_shared<Index>();

  auto plan = [=](Index threads) {
    Index row_blocks = ceil_div(*out.count, kTaskRows);
    bool plenty = row_blocks * panels >= 8 * threads * kTilePanels;
    *task_panels = plenty ? kTilePanels : kTilePanels / 2;
    return row_blocks * ceil_div(panels, *task_panels);
  };
  auto run = [=](Index task) {
    Index across = ceil_div(panels, *task_panels);
    Index row = task / across * kTaskRows, rows = std::min(kTaskRows, *out.count - row);
    Index first = task % across * *task_panels, count = std::min(*task_panels, panels - first);
    Index column = first * kPanel, columns = std::min(count * kPanel, out.width - column);
    for (Index r = 0; bias && r < rows; r++)
      std::copy_n(bias + column, columns, out[row + r] + column);
    for (Index word = 0; word < weight.words; word += kPassWords) {
      // Next comes this task's next pass, and after the last the next task's first.
      const uint32_t* starts[2 * kTilePanels];
      const uint32_t* next = word + kPassWords < weight.words
                                 ? weight.panel(first) + (word + kPassWords) * kPanel
                                 : weight.panel(first + count);
      for (Index n = 0; n < count; n++) starts[n] = weight.panel(first + n) + word * kPanel;
      for (Index n = 0; n < kTilePanels; n++) starts[count + n] = next + n * weight.words * kPanel;
      auto x = input() + row * x_stride + word * kPerWord<W>;
      Index words = std::min(kPassWords, weight.words - word);
      Product<std::decay_t<decltype(*x)>> product{
          x, x_stride, starts, kPanel, words, out[row] + column, out.stride, bias || word > 0};
      multiply<W>(product, rows, count);
    }
  };
  program.add(plan, run);
}

inline void add_linear(Program& program, Rows out, Rows x, Weight weight, const float* bias) {
  auto floats = [=] { return x.data; };
  if (!weight.is_bfloat16) return add_product<float>(program, out, floats, x.stride, weight, bias);
#ifdef BATON_DOT_PAIRS
  std::vector<BFloat16>* narrowed = &program.narrowed;
  auto reserve = [=](Index) {
    at_least(*narrowed, *x.count * x.width);
    return 0;
  };
  program.add(reserve, nullptr);
  add_rowwise(program, x, [=](Index row) {
    BFloat16* to = narrowed->data() + row * x.width;
    for (Index i = 0; i < x.width; i++) narrow(x[row][i], to[i]);
  });
  add_product<BFloat16>(program, out, [=] { return narrowed->data(); }, x.width, weight, bias);
#else
  add_product<BFloat16>(program, out, floats, x.stride, weight, bias);
#endif
}

// Reads rows of a packed weight, so that a tied embedding and head are stored once.
inline void add_embed(Program& program, Rows out, Weight table, const int32_t* ids, bool add) {
  with_stored_type(table.is_bfloat16, [&](auto stored) {
    using T = decltype(stored);
    add_rowwise(program, out, [=](Index row) {
      auto column = reinterpret_cast<const T*>(table.panel(ids[row] / kPanel) + ids[row] % kPanel);
      for (Index i = 0; i < out.width; i++) {
        float value = widen(column[i / kPerWord<T> * kPerWord<T> * kPanel + i % kPerWord<T>]);
        out[row][i] = add ? out[row][i] + value : value;
      }
    });
  });
}

}  // namespace baton
