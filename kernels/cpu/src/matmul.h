// The ops on packed weights: linear and embed.
#pragma once

#include "tile.h"

namespace baton {

// A task is at most this many rows by kTilePanels panels, in passes of at most this many words. Its
// inputs and weights then stay in the second-level cache.
constexpr Index kTaskRows = 96, kPassWords = 1024;
// Rows and words are cut at multiples of this, as AMX needs.
constexpr Index kGrain = 16;

// The size of the fewest even parts of n that are no larger than `most`.
constexpr Index even_part(Index n, Index most, Index grain) {
  return round_up(ceil_div(n, ceil_div(n, most)), grain);
}

// How one step's product is cut into tasks.
struct Cut {
  Index rows, panels, task_rows, task_panels, across;

  Cut() = default;
  Cut(Rows out, Index threads, Index row_grain) : rows(*out.count) {
    panels = ceil_div(out.width, kPanel);
    task_rows = even_part(std::max<Index>(rows, 1), kTaskRows / row_grain * row_grain, row_grain);
    task_panels = kTilePanels;
    while (task_panels > 1 && down() * panels < 4 * threads * task_panels) task_panels /= 2;
    across = ceil_div(panels, task_panels);
  }

  Index down() const { return ceil_div(rows, task_rows); }

  struct Piece {
    Index row, rows, panel, panels;
  };

  Piece operator[](Index task) const {
    const Index row = task / across * task_rows, panel = task % across * task_panels;
    return {row, std::min(task_rows, rows - row), panel, std::min(task_panels, panels - panel)};
  }
};

template <class W, class Input>
void add_product(Program& program, Rows out, Input input, Index x_stride, Index words,
                 Weight weight, const float* bias) {
  using X = std::decay_t<decltype(*input())>;
  constexpr Index kColumns = kTilePanels * kPanel;
  const Index pass = even_part(words, kPassWords, kGrain);
  auto cut = std::make_shared<Cut>();

  auto count = [=](Index threads) {
    *cut = Cut(out, threads, std::is_same_v<X, float> ? kTileRows : kGrain);
    return cut->down() * cut->across;
  };
  auto run = [=](Index task) {
    alignas(64) float sums[kTaskRows * kColumns];
    const auto [row, rows, first, panels] = (*cut)[task];
    const Index column = first * kPanel;
    // Whole tiles with no bias go straight to their place.
    const bool direct =
        !bias && rows % kWrittenRows<X> == 0 && column + panels * kPanel <= out.width;
    float* to = direct ? out[row] + column : sums;
    const Index stride = direct ? out.stride : kColumns;
    // A single row reads each weight once, so it gains nothing from short passes.
    for (Index word = 0, step = rows == 1 ? words : pass; word < words; word += step) {
      // Next comes this task's next pass, and after the last the next task's first.
      const uint32_t* starts[2 * kTilePanels];
      const uint32_t* next = word + step < words ? weight.panel(first) + (word + step) * kPanel
                                                 : weight.panel(first + panels);
      for (Index n = 0; n < panels; n++) starts[n] = weight.panel(first + n) + word * kPanel;
      for (Index n = 0; n < kTilePanels; n++) starts[panels + n] = next + n * weight.words * kPanel;
      const X* x = input() + row * x_stride + word * kPerWord<W>;
      const Index length = std::min(step, words - word);
      multiply<W, X>({x, x_stride, starts, kPanel, length, to, stride, word > 0}, rows, panels);
    }
    for (Index r = 0; !direct && r < rows; r++) {
      for_vectors(std::min(panels * kPanel, out.width - column), [&](Index i, Index left) {
        const Floats sum = load(sums + r * kColumns + i);
        store(out[row + r] + column + i, bias ? sum + load(bias + column + i, left) : sum, left);
      });
    }
  };
  program.add(count, run);
}

inline void add_linear(Program& program, Rows out, Rows x, Weight weight, const float* bias) {
  auto floats = [=] { return x.data; };
  if (!weight.is_bfloat16)
    return add_product<float>(program, out, floats, x.stride, x.width, weight, bias);
#ifdef BATON_DOT_PAIRS
  // The input is rounded once, and padded with zeros like the weights. A line more between rows
  // keeps them out of each other's cache sets.
  const Index padded = 2 * weight.words, stride = padded + 2 * kGrain;
  auto rounded = [scratch = &program.handover] { return scratch->get<BFloat16>(); };
  auto reserve = [=, scratch = &program.handover](Index) {
    scratch->at_least<BFloat16>(round_up(*x.count, kGrain) * stride);
    return 0;
  };
  program.add(reserve, nullptr);
  add_rowwise(program, x, [=](Index row) {
    copy_as_operand(rounded() + row * stride, x[row], x.width, padded);
  });
  add_product<BFloat16>(program, out, rounded, stride, weight.words, weight, bias);
#else
  add_product<BFloat16>(program, out, floats, x.stride, x.width / 2, weight, bias);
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
