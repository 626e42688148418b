// Ops between the processes of one host, through memory that they all map.
//
// Each posts its rows, waits until all have, and reads theirs. They post on two boards in turn, so
// one wait is enough: nobody comes back to a board before all have posted on the other.
#pragma once

#include <chrono>

#include "rowwise.h"

namespace baton {

// As in kernels/buffers.py.
struct Commons {
  char* memory;
  Index rank, ranks, slot_bytes;

  // How many times the rank has posted. These fill the first slot.
  std::atomic<Index>& posts(Index of) const {
    return *reinterpret_cast<std::atomic<Index>*>(memory + 128 * of);
  }

  float* row(Index post, Index of, Index n, Index width) const {
    return reinterpret_cast<float*>(memory + (1 + post % 2 * ranks + of) * slot_bytes) + n * width;
  }

  const float* posted(Index of, Index n, Index width) const {
    return row(posts(rank) - 1, of, n, width);
  }
};

// Ranks are seldom far apart. One that is may be waiting for its turn at the cores, or for this
// one.
template <class Condition>
void wait_for_rank(Condition has_come) {
  using namespace std::chrono;
  const auto began = steady_clock::now();
  spin_until([&] {
    if (has_come()) return true;
    if (const nanoseconds waited = steady_clock::now() - began; waited > 10ms)
      std::this_thread::sleep_for(std::min<nanoseconds>(waited / 64, 1ms));
    return false;
  });
}

inline void add_post(Program& program, Rows x, Commons commons) {
  add_rowwise(program, x, [=](Index row) {
    const Index post = commons.posts(commons.rank);
    std::copy_n(x[row], x.width, commons.row(post, commons.rank, row, x.width));
  });
  program.add([](Index) { return 1; },
              [=](Index) {
                const Index posts = ++commons.posts(commons.rank);
                for (Index of = 0; of < commons.ranks; of++)
                  wait_for_rank([&] { return commons.posts(of) >= posts; });
              });
}

inline void add_sum_ranks(Program& program, Rows x, Commons commons) {
  add_post(program, x, commons);
  add_rowwise(program, x, [=](Index row) {
    std::copy_n(commons.posted(0, row, x.width), x.width, x[row]);
    for (Index of = 1; of < commons.ranks; of++)
      accumulate(x[row], commons.posted(of, row, x.width), x.width);
  });
}

inline void add_join_ranks(Program& program, Rows out, Rows x, Commons commons) {
  add_post(program, x, commons);
  add_rowwise(program, out, [=](Index row) {
    for (Index of = 0, at = 0; at < out.width; of++, at += x.width)
      std::copy_n(commons.posted(of, row, x.width), std::min(x.width, out.width - at),
                  out[row] + at);
  });
}

}  // namespace baton
