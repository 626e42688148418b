// Rows times bfloat16 or int8 panels, in AMX's tile registers. Sixteen words of a panel are one B
// tile.
//
// Whole tiles are read and written: the input's rows and words, the panels' words and the output's
// rows are all padded to 16. Rows do not mix, and a single row takes this path too.
#pragma once

#include "quantized.h"

namespace baton {

constexpr Index kMatrixTile = 16, kBlockRows = 2 * kMatrixTile;
template <>
constexpr Index kWrittenRows<BFloat16> = kMatrixTile;

// Registers 0 to 3 hold sums, 4 and 5 rows, 6 and 7 panels. The intrinsics take only literals.
#define BATON_TILE_PRODUCT(sums, a, b) \
  do {                                 \
    if constexpr (sizeof(X) == 1)      \
      _tile_dpbssd(sums, a, b);        \
    else                               \
      _tile_dpbf16ps(sums, a, b);      \
  } while (false)

// Rows that only pass through must not push the panels out of the first-level cache.
#define BATON_TILE_ROWS(tile, from, stride)   \
  do {                                        \
    if constexpr (Large)                      \
      _tile_stream_loadd(tile, from, stride); \
    else                                      \
      _tile_loadd(tile, from, stride);        \
  } while (false)

// `next_out` is where the next call stores. A tile's store waits for lines that are not yet cached.
template <bool TwoDown, bool TwoAcross, bool Large, class X>
void multiply_matrix_tiles(const Product<X>& p, Index row, Index panel, Ahead ahead,
                           const float* next_out) {
  const Index x_bytes = p.x_stride * sizeof(X), out_bytes = p.out_stride * 4;
  const Index panel_bytes = p.word_stride * 4;
  const X *x0 = p.x + row * p.x_stride, *x1 = x0 + kMatrixTile * p.x_stride;
  float* out0 = p.out + row * p.out_stride + panel * kPanel;
  float* out1 = out0 + kMatrixTile * p.out_stride;
  if (p.resume) {
    _tile_loadd(0, out0, out_bytes);
    if (TwoAcross) _tile_loadd(1, out0 + kPanel, out_bytes);
    if (TwoDown) _tile_loadd(2, out1, out_bytes);
    if (TwoDown && TwoAcross) _tile_loadd(3, out1 + kPanel, out_bytes);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  const Index out_rows = ceil_div(kBlockRows * kMatrixTile, p.words);
  for (Index word = 0, r = 0; word < p.words; word += kMatrixTile) {
    for (Index end = std::min(r + out_rows, kBlockRows); Large && r < end; r++)
      for (Index n : {0, 1}) __builtin_prefetch(next_out + r * p.out_stride + n * kPanel, 1, 2);
    for (Index end = ahead.at + ahead.step * kMatrixTile; ahead.at < end; ahead.at += 64)
      for (Index n = panel + 1 + TwoAcross; n < panel + 2 + 2 * TwoAcross; n++)
        __builtin_prefetch(reinterpret_cast<const char*>(p.panels[n]) + ahead.at, 0, 2);
    BATON_TILE_ROWS(4, x0 + kPerWord<X> * word, x_bytes);
    _tile_loadd(6, p.panels[panel] + word * p.word_stride, panel_bytes);
    BATON_TILE_PRODUCT(0, 4, 6);
    if (TwoAcross) _tile_loadd(7, p.panels[panel + 1] + word * p.word_stride, panel_bytes);
    if (TwoAcross) BATON_TILE_PRODUCT(1, 4, 7);
    if (TwoDown) BATON_TILE_ROWS(5, x1 + kPerWord<X> * word, x_bytes);
    if (TwoDown) BATON_TILE_PRODUCT(2, 5, 6);
    if (TwoDown && TwoAcross) BATON_TILE_PRODUCT(3, 5, 7);
  }
  _tile_stored(0, out0, out_bytes);
  if (TwoAcross) _tile_stored(1, out0 + kPanel, out_bytes);
  if (TwoDown) _tile_stored(2, out1, out_bytes);
  if (TwoDown && TwoAcross) _tile_stored(3, out1 + kPanel, out_bytes);
}

// Palette 1, with eight tiles of 16 rows of 64 bytes.
struct alignas(64) TileShapes {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

template <bool Large, class X>
void multiply_blocks(const Product<X>& p, Index rows, Index panels) {
  const Index blocks = ceil_div(rows, kBlockRows), step = 4 * ceil_div(kPanel, blocks);
  for (Index panel = 0; panel < panels; panel += 2) {
    for (Index block = 0, row = 0; block < blocks; block++, row += kBlockRows) {
      const Index next = block + 1 < blocks ? (row + kBlockRows) * p.out_stride : 2 * kPanel;
      with_constant<2>(ceil_div(rows - row, kMatrixTile), [&](auto down) {
        with_constant<2>(panels - panel, [&](auto across) {
          multiply_matrix_tiles<decltype(down)::value == 2, decltype(across)::value == 2, Large>(
              p, row, panel, {block * step * p.words, step}, p.out + panel * kPanel + next);
        });
      });
    }
  }
}

template <class X>
void multiply_in_tiles(const Product<X>& p, Index rows, Index panels) {
  constexpr Index kFirstLevelBytes = 48 << 10;
  // For each call, since torch may reshape or release this thread's tiles between steps.
  static constexpr TileShapes kShapes;
  _tile_loadconfig(&kShapes);
  // GCC's tile intrinsics do not declare the memory that they read.
  asm volatile("" ::: "memory");
  if (rows > kBlockRows && rows * p.words * 4 > kFirstLevelBytes)
    multiply_blocks<true>(p, rows, panels);
  else
    multiply_blocks<false>(p, rows, panels);
}

template <>
inline void multiply<BFloat16, BFloat16>(const Product<BFloat16>& p, Index rows, Index panels) {
  multiply_in_tiles(p, rows, panels);
}

template <>
inline bool sum_blocks<Int8ByRow>(float* sums, Inputs x, const Weight& weight, Piece piece) {
  const uint32_t* starts[2 * kTilePanels];
  for (Index n = 0; n < 2 * kTilePanels; n++) starts[n] = weight.panel(piece.panel + n);
  multiply_in_tiles<int8_t>(
      {x.row<int8_t>(0), x.stride, starts, kPanel, weight.words, sums, kTaskColumns, false},
      piece.rows, piece.panels);
  return false;
}

}  // namespace baton
