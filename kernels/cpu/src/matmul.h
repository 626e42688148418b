// The ops on packed weights: linear, also head by head, and embed.
#pragma once

#include "quantized.h"

namespace baton {

// A task on floats runs in passes of at most this many words.
constexpr Index kPassWords = 1024;
// Matrix instructions outrun the reading of weights, so their tasks take more rows: as many as fit
// in this part of the second-level cache.
constexpr Index kTaskInputBytes = 800 << 10;
template <class X>
constexpr Index kMostTaskRows = kWrittenRows<X> > 1 ? 256 : kTaskRows;

// `after` is the panel that this thread will probably need next.
template <class W, class X>
void multiply_floats(Rows out, Inputs x, const Weight& weight, const float* bias, Piece piece,
                     const uint32_t* after) {
  alignas(64) float sums[kMostTaskRows<X> * kTaskColumns];
  const auto [row, rows, first, panels] = piece;
  const Index words = std::is_same_v<X, float> ? ceil_div(x.width, kPerWord<W>) : weight.words;
  const Index column = first * kPanel, x_stride = x.stride / sizeof(X);
  // Whole tiles with no bias go straight to their place.
  const bool direct = !bias && rows % kWrittenRows<X> == 0 && column + panels * kPanel <= out.width;
  float* to = direct ? out[row] + column : sums;
  const Index stride = direct ? out.stride : kTaskColumns;
  // A single row reads each weight once, so it gains nothing from short passes.
  const Index step = rows == 1 ? words : even_part(words, kPassWords, kGrain);
  for (Index word = 0; word < words; word += step) {
    const uint32_t* starts[2 * kTilePanels];
    const uint32_t* next =
        word + step < words ? weight.panel(first) + (word + step) * kPanel : after;
    for (Index n = 0; n < panels; n++) starts[n] = weight.panel(first + n) + word * kPanel;
    for (Index n = 0; n < kTilePanels; n++) starts[panels + n] = next + n * weight.words * kPanel;
    const X* from = x.row<X>(row) + word * kPerWord<W>;
    const Index length = std::min(step, words - word);
    multiply<W, X>({from, x_stride, starts, kPanel, length, to, stride, word > 0}, rows, panels);
  }
  if (direct) return;
  write_sums(out, bias, piece, [&](Index r, Index i) { return load(sums + r * kTaskColumns + i); });
}

// How one kind of weight takes its inputs, and multiplies them.
class Multiplier {
 public:
  Index row_bytes, row_grain = kGrain, most_rows = kTaskRows;
  // It can read rows of float32 where they are.
  bool takes_floats = false;
  void (*multiply)(Rows, Inputs, const Weight&, const float* bias, Piece, const uint32_t* after);

  Multiplier(const Weight& weight, Index width) : width_(width) {
    if (weight.kind < kInt8) {
      with_stored_type(weight.kind, [&](auto stored) { for_floats<decltype(stored)>(); });
      return;
    }
    with_codec(weight, [&](auto codec) {
      using Codec = decltype(codec);
      row_bytes = Codec::row_bytes(width), multiply = multiply_quantized<Codec>;
      prepare_ = [](char* to, const float* from, Index n) {
        Codec::prepare(reinterpret_cast<typename Codec::X*>(to), from, n);
      };
    });
  }

  // A row of inputs is rounded once, and padded with zeros like the weights.
  void prepare(char* to, const float* from, const int32_t* order) const {
    if (!order) return prepare_(to, from, width_);
    thread_local Scratch scratch;
    float* sorted = scratch.at_least<float>(width_);
    for (Index i = 0; i < width_; i++) sorted[i] = from[order[i]];
    prepare_(to, sorted, width_);
  }

 private:
  template <class W>
  void for_floats() {
    using X = Operand<W>;
    if (std::is_same_v<X, float>) row_grain = kTileRows, takes_floats = width_ % kPerWord<W> == 0;
    row_bytes = round_up(width_, 2 * kGrain) * sizeof(X), multiply = multiply_floats<W, X>;
    most_rows = std::clamp(kTaskInputBytes / row_bytes, kTaskRows, kMostTaskRows<X>);
    prepare_ = [](char* to, const float* from, Index n) {
      copy_as_operand(reinterpret_cast<X*>(to), from, n, round_up(n, 2 * kGrain));
    };
  }

  Index width_;
  void (*prepare_)(char* to, const float* from, Index n);
};

// Each of a stack of weights multiplies its share of the columns of `x` into its share of `out`.
inline void add_linear(Program& program, Rows out, Rows x, Weight weights, Index heads,
                       const float* bias) {
  const Index width = x.width / heads, outputs = out.width / heads;
  const Multiplier multiplier(weights, width);
  const Index stride = Inputs::stride_for(heads * multiplier.row_bytes);
  Scratch* scratch = &program.handover;
  auto inputs = [=](Index head) {
    if (multiplier.takes_floats)
      return Inputs{reinterpret_cast<char*>(x.data + head * width), width, 4 * x.stride};
    return Inputs{scratch->get<char>() + head * multiplier.row_bytes, width, stride};
  };
  if (!multiplier.takes_floats) {
    program.prepare([=] { scratch->at_least<char>(round_up(*x.count, kGrain) * stride); });
    add_rowwise(program, x, [=](Index row) {
      for (Index head = 0; head < heads; head++)
        multiplier.prepare(inputs(head).row<char>(row), x[row] + head * width,
                           weights.stacked(head).order);
    });
  }

  struct Plan {
    Index task_rows;
    Cut cut;
  };
  auto plan = std::make_shared<Plan>();
  auto count = [=](Index threads) {
    const Index rows = task_rows(*out.count, multiplier.row_grain, multiplier.most_rows);
    const Index blocks = ceil_div(*out.count, rows) * heads;
    *plan = {rows, Cut(weights, blocks, threads)};
    return blocks * plan->cut.across;
  };
  program.add(count, [=](Index task) {
    const Index block = task / plan->cut.across, head = block % heads;
    const Index row = block / heads * plan->task_rows;
    const Index rows = std::min(plan->task_rows, *out.count - row);
    const Piece piece = plan->cut.piece(row, rows, task % plan->cut.across);
    const Weight weight = weights.stacked(head);
    multiplier.multiply(out.columns(head * outputs, outputs), inputs(head), weight, bias, piece,
                        weight.panel(piece.panel + piece.panels));
  });
}

// Reads rows of a packed weight, so that a tied embedding and head are stored once.
inline void add_embed(Program& program, Rows out, Weight table, const int32_t* ids, bool add) {
  auto add_reading = [&](auto read) {
    add_rowwise(program, out, [=](Index row) {
      for (Index i = 0; i < out.width; i++) {
        float& to = out[row][table.order ? table.order[i] : i];
        to = add ? to + read(ids[row], i) : read(ids[row], i);
      }
    });
  };
  if (table.kind >= kInt8) {
    return with_codec(table, [&](auto codec) {
      add_reading([=](Index id, Index i) { return dequantize<decltype(codec)>(table, id, i); });
    });
  }
  with_stored_type(table.kind, [&](auto stored) {
    using T = decltype(stored);
    add_reading([=](Index id, Index i) {
      auto column = reinterpret_cast<const T*>(table.panel(id / kPanel) + id % kPanel);
      return widen(column[i / kPerWord<T> * kPerWord<T> * kPanel + i % kPerWord<T>]);
    });
  });
}

}  // namespace baton
