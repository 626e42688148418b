// Rows times panels, in vector registers: the core of the linear op and of attention's scores.
//
// Lanes run across the output's columns, and each output is one sum in the order of the input's
// columns. So a row gets the same bits whichever tile it falls in.
#pragma once

#include "buffers.h"

#ifndef BATON_TILE_ROWS
#define BATON_TILE_ROWS 6
#endif

namespace baton {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kTileRows = std::min(BATON_TILE_ROWS, BATON_ACCUMULATORS / kPanelVectors);
constexpr int kTilePanels = 4;

// The most that fit the registers and divide a task's panels, so that no narrow tile is left over.
constexpr int panels_for(int rows) {
  int panels = kTilePanels;
  while (panels > 1 && panels * rows * kPanelVectors > BATON_ACCUMULATORS) panels /= 2;
  return panels;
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

// The bytes of the next panels that one tile prefetches: from `at`, `step` more for each word.
struct Ahead {
  Index at, step;
};

template <class W, int R, int P, class X>
BATON_OUTLINE void multiply_tile(const Product<X>& p, Index row, Index panel, Ahead ahead) {
  constexpr int V = P * kPanelVectors;
  float* out = p.out + row * p.out_stride + panel * kPanel;
  const X* x[R];
  const uint32_t *panels[P], *next[P];
  Floats sums[R][V];
  BATON_UNROLL
  for (int n = 0; n < P; n++) panels[n] = p.panels[panel + n], next[n] = p.panels[panel + P + n];
  BATON_UNROLL
  for (int r = 0; r < R; r++) {
    x[r] = opaque(p.x + (row + r) * p.x_stride + p.words * kPerWord<W>);
    BATON_UNROLL
    for (int v = 0; v < V; v++)
      sums[r][v] = p.resume ? load(out + r * p.out_stride + v * kLanes) : Floats{};
  }
  // `i` counts up to zero, which saves the loop a comparison.
  for (Index i = -p.words * kPerWord<W>, at = 0; i; i += kPerWord<W>, at += p.word_stride) {
    BATON_UNROLL
    for (int n = 0; n < P; n++) {
      // A single row is through its panels too soon for the next ones to be worth the cache.
      if (R == 1 && P > 1) __builtin_prefetch(panels[n] + at + 8 * kPanel);
      if (R > 1) __builtin_prefetch(reinterpret_cast<const char*>(next[n]) + ahead.at, 0, 2);
    }
    ahead.at += ahead.step;
    auto words = [&](int v) {
      return load<Words>(panels[v / kPanelVectors] + at + v % kPanelVectors * kLanes);
    };
    if constexpr (std::is_same_v<X, float>) {
      BATON_UNROLL
      for (int part = 0; part < kPerWord<W>; part++) {
        BATON_UNROLL
        for (int r = 0; r < R; r++) {
          Floats input = splat(x[r][i + part]);
          BATON_UNROLL
          for (int v = 0; v < V; v++)
            sums[r][v] = multiply_add(input, widen<W>(words(v), part), sums[r][v]);
        }
      }
    } else {
#ifdef BATON_DOT_PAIRS
      BATON_UNROLL
      for (int r = 0; r < R; r++) {
        Words pair = load<uint32_t>(x[r] + i) + Words{};
        BATON_UNROLL
        for (int v = 0; v < V; v++) sums[r][v] = BATON_DOT_PAIRS(pair, words(v), sums[r][v]);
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
void multiply_in_vectors(const Product<X>& p, Index rows, Index panels) {
  const Index tiles = ceil_div(rows, kTileRows), step = ceil_div(p.word_stride * 4, tiles);
  const Index small = rows / tiles, larger_tiles = rows % tiles;
  // Fewer rows take more panels, to keep enough sums and memory streams in flight. But in pairs,
  // one sum keeps up with memory, which is fastest when it is read straight through.
  const Index most = rows == 1 && kPerWord<X> == 2 ? 1 : panels_for(ceil_div(rows, tiles));
  for (Index panel = 0; panel < panels; panel += most) {
    for (Index tile = 0, row = 0; tile < tiles; tile++) {
      const Index count = small + (tile < larger_tiles);
      const Ahead ahead{tile * step * p.words, step};
      with_constant<kTileRows>(count, [&](auto tile_rows) {
        constexpr int R = decltype(tile_rows)::value;
        with_constant<panels_for(R)>(std::min(most, panels - panel), [&](auto tile_panels) {
          multiply_tile<W, R, decltype(tile_panels)::value>(p, row, panel, ahead);
        });
      });
      row += count;
    }
  }
}

// `multiply` writes a multiple of this many rows.
template <class X>
constexpr Index kWrittenRows = 1;

// For packed weights, which are padded as matrix instructions need.
template <class W, class X>
void multiply(const Product<X>& p, Index rows, Index panels) {
  multiply_in_vectors<W>(p, rows, panels);
}

}  // namespace baton
