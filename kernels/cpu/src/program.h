// A program is a list of ops, recorded once and replayed at every step on a pool of threads.
//
// An op is cut into tasks that write disjoint outputs. No value depends on the cut, or on which
// thread takes a task.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "vector.h"

namespace baton {

template <class Condition>
void spin_until(Condition holds) {
  for (int spins = 0; !holds(); spins++) {
    // After a few microseconds, the thread that we wait for may be waiting for this core.
    if (spins > 200) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

class Op {
 public:
  // Called at the start of each replay: reads the step's sizes and returns the number of tasks.
  using Count = std::function<Index(Index threads)>;
  using Run = std::function<void(Index task)>;

  Op(Count count, Run run) : count_(count), run_(run) {}

  void plan(Index threads) {
    tasks_ = count_(threads);
    finished_.store(0, std::memory_order_relaxed);
    if (shares_.empty()) shares_ = std::vector<Share>(threads);
    for (Index i = 0; i < threads; i++) {
      shares_[i].next.store(ceil_div(tasks_ * i, threads), std::memory_order_relaxed);
      shares_[i].end = ceil_div(tasks_ * (i + 1), threads);
    }
  }

  // A thread takes its own share in order, so that it can prefetch for its next task, and then
  // helps with the others. It waits for the tasks, not for the threads: one that has lost its core
  // delays nobody unless it holds a task.
  void work(Index thread) {
    for (Index i = 0, n = shares_.size(); i < n && finished_ < tasks_; i++) {
      Share& share = shares_[(thread + i) % n];
      Index done = 0;
      for (Index task; share.next < share.end && (task = share.next++) < share.end; done++)
        run_(task);
      if (done) finished_ += done;
    }
    spin_until([&] { return finished_ == tasks_; });
  }

 private:
  // One thread's part of the tasks.
  struct alignas(64) Share {
    std::atomic<Index> next{0};
    Index end = 0;
  };

  Count count_;
  Run run_;
  Index tasks_ = 0;
  std::vector<Share> shares_;
  alignas(64) std::atomic<Index> finished_{0};
};

// Working memory that starts on a cache line, and holds whatever it last held.
class Scratch {
 public:
  template <class T>
  T* at_least(Index n) {
    const size_t lines = ceil_div(n * sizeof(T), sizeof(Line));
    if (lines_.size() < lines) lines_.resize(lines);
    return get<T>();
  }

  template <class T>
  T* get() {
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

class Program {
 public:
  void add(Op::Count count, Op::Run run) { ops_.emplace_back(count, run); }

  // An op with no tasks, which lays out memory for those that follow.
  void prepare(std::function<void()> action) {
    add([=](Index) { return action(), 0; }, nullptr);
  }

  Index size() const { return ops_.size(); }

  // Chooses the ops that `work` runs. Between two such stretches, the caller may change any buffer.
  void plan(Index threads, Index first, Index end) {
    first_ = first, end_ = end;
    for (Index n = first; n < end; n++) ops_[n].plan(threads);
  }

  void work(Index thread) {
    for (Index n = first_; n < end_; n++) ops_[n].work(thread);
  }

  // What one op leaves for the next. It grows only while the ops are counted.
  Scratch handover;

 private:
  std::deque<Op> ops_;
  Index first_ = 0, end_ = 0;
};

}  // namespace baton
