// The buffers of kernels/buffers.py, as abi.py passes them.
#pragma once

#include "program.h"

namespace baton {

// Matmuls and attention scores are computed in panels of this many columns.
constexpr Index kPanel = 16;

struct Rows {
  float* data;
  const int32_t* count;
  Index width;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
};

// [panels][words][kPanel] 32-bit words. A word holds one column's next float32, or next two
// bfloat16. `words` is a multiple of 16, and the padding is zero.
struct Weight {
  const uint32_t* data;
  Index words;
  Index is_bfloat16;

  const uint32_t* panel(Index n) const { return data + n * words * kPanel; }
};

// One layer's part of the pool. For each block and head it holds the keys as one panel that is
// page_size wide, and then the values as [page_size][head_dim].
struct LayerCache {
  void* data;
  const int32_t* page_table;
  Index table_stride;
  Index block_stride;
  Index head_stride;
  Index heads;
  Index head_dim;
  Index page_size;
  Index is_bfloat16;

  template <class T>
  T* page(Index seat, Index head, Index n) const {
    const Index block = page_table[seat * table_stride + n];
    return static_cast<T*>(data) + block * block_stride + head * head_stride;
  }
};

// Each row's seat and position. A seat's rows are adjacent, at consecutive positions.
struct Batch {
  const int32_t* seats;
  const int32_t* positions;
};

template <class Body>
void with_stored_type(bool is_bfloat16, Body body) {
  is_bfloat16 ? body(BFloat16{}) : body(float{});
}

// Adds an op that treats each row alone.
template <class Body>
void add_rowwise(Program& program, Rows rows, Body body) {
  const Index per_task = ceil_div(8192, rows.width);
  program.add([=](Index) { return ceil_div(*rows.count, per_task); },
              [=](Index task) {
                Index end = std::min<Index>(*rows.count, (task + 1) * per_task);
                for (Index row = task * per_task; row < end; row++) body(row);
              });
}

}  // namespace baton
