// How a matmul is cut into tasks, whatever its weights are.
#pragma once

#include "tile.h"

namespace baton {

// As a rule, a task is at most this many rows by kTilePanels panels. Its inputs and weights then
// stay in the second-level cache.
constexpr Index kTaskRows = 96, kTaskColumns = kTilePanels * kPanel;
// Rows and words are cut at multiples of this, as AMX needs.
constexpr Index kGrain = 16;

// The size of the fewest even parts of n that are no larger than `most`.
constexpr Index even_part(Index n, Index most, Index grain) {
  return round_up(ceil_div(n, ceil_div(n, most)), grain);
}

// How many of `rows` one task takes.
constexpr Index task_rows(Index rows, Index grain, Index most = kTaskRows) {
  return even_part(std::max<Index>(rows, 1), most / grain * grain, grain);
}

// What one task multiplies.
struct Piece {
  Index row, rows, panel, panels;
};

// How a weight's panels are cut, so that `blocks` of rows make enough tasks for the threads.
struct Cut {
  Index panels, task_panels, across;

  Cut() = default;
  Cut(const Weight& weight, Index blocks, Index threads) : panels(weight.panels) {
    task_panels = kTilePanels;
    while (task_panels > 1 && blocks * panels < 4 * threads * task_panels) task_panels /= 2;
    across = ceil_div(panels, task_panels);
  }

  Piece piece(Index row, Index rows, Index n) const {
    return {row, rows, n * task_panels, std::min(task_panels, panels - n * task_panels)};
  }
};

// The rows that a weight multiplies, in the form that it takes them in. Unless they are float32,
// they can be read up to the next multiple of kGrain rows.
struct Inputs {
  char* data;
  Index width;
  Index stride;  // In bytes.

  // An odd number of lines keeps rows out of each other's cache sets.
  static constexpr Index stride_for(Index bytes) { return (ceil_div(bytes, 64) | 1) * 64; }

  template <class X>
  X* row(Index n) const {
    return reinterpret_cast<X*>(data + n * stride);
  }
};

// Stores `sum(r, i)`, a vector of the piece's row r from its column i on, with the bias.
template <class Sum>
BATON_INLINE void write_sums(Rows out, const float* bias, Piece piece, Sum sum) {
  const Index column = piece.panel * kPanel;
  const Index width = std::min(piece.panels * kPanel, out.width - column);
  for (Index r = 0; r < piece.rows; r++) {
    for_vectors(width, [&, result = out[piece.row + r] + column](Index i, Index left) {
      store(result + i, bias ? sum(r, i) + load(bias + column + i, left) : sum(r, i), left);
    });
  }
}

}  // namespace baton
