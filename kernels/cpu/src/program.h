// A program is a list of ops, recorded once and replayed at every step on a pool of threads.
//
// An op is cut into tasks that write disjoint outputs. No value depends on the cut, or on which
// thread takes a task.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "vector.h"

namespace baton {

// One thread's part of an op's tasks.
struct alignas(64) Share {
  std::atomic<Index> next{0};
  Index end = 0;
};

struct Op {
  // Called at the start of each replay: reads the step's sizes and returns the number of tasks.
  std::function<Index(Index threads)> plan;
  std::function<void(Index task)> run;
  Index tasks = 0;
  std::vector<Share> shares;
  alignas(64) std::atomic<Index> finished{0};
};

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

class Program {
 public:
  template <class Plan, class Run>
  void add(Plan plan, Run run) {
    Op& op = ops_.emplace_back();
    op.plan = plan;
    op.run = run;
  }

  void plan(Index threads) {
    for (Op& op : ops_) {
      op.tasks = op.plan(threads);
      op.finished = 0;
      if (op.shares.empty()) op.shares = std::vector<Share>(threads);
      for (Index i = 0; i < threads; i++) {
        op.shares[i].next.store(ceil_div(op.tasks * i, threads), std::memory_order_relaxed);
        op.shares[i].end = ceil_div(op.tasks * (i + 1), threads);
      }
    }
  }

  // A thread takes its own share in order, so that it can prefetch for its next task, and then
  // helps with the others. It waits for the tasks, not for the threads: one that has lost its core
  // delays nobody unless it holds a task.
  void work(Index thread) {
    for (Op& op : ops_) {
      for (Index i = 0, n = op.shares.size(); i < n && op.finished < op.tasks; i++) {
        Share& share = op.shares[(thread + i) % n];
        Index done = 0;
        for (Index task; share.next < share.end && (task = share.next++) < share.end; done++)
          op.run(task);
        if (done) op.finished += done;
      }
      spin_until([&] { return op.finished == op.tasks; });
    }
  }

  // A matmul's input as bfloat16. Ops run one after another, so they share it.
  std::vector<BFloat16> narrowed;

 private:
  std::deque<Op> ops_;
};

// The caller of replay() is one of the threads. The others sleep between replays.
class Pool {
 public:
  explicit Pool(Index threads) {
    for (Index i = 1; i < threads; i++) threads_.emplace_back([this, i] { serve(i); });
  }

  ~Pool() {
    announce([&] { closing_ = true; });
    for (std::thread& thread : threads_) thread.join();
  }

  void replay(Program& program) {
    program.plan(threads_.size() + 1);
    announce([&] { program_ = &program, replays_++; });
    program.work(0);
    {
      std::lock_guard lock(mutex_);
      program_ = nullptr;
    }
    spin_until([&] { return working_ == 0; });
  }

 private:
  template <class Change>
  void announce(Change change) {
    {
      std::lock_guard lock(mutex_);
      change();
    }
    changed_.notify_all();
  }

  void serve(Index thread) {
    for (Index seen = 0;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return closing_ || (program_ && replays_ != seen); });
      if (closing_) return;
      Program* program = program_;
      seen = replays_;
      working_++;
      lock.unlock();
      program->work(thread);
      working_--;
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  Program* program_ = nullptr;
  Index replays_ = 0;
  bool closing_ = false;
  std::atomic<Index> working_{0};
  std::vector<std::thread> threads_;
};

// At least n elements of a thread's own working memory, with whatever it last held.
template <class T>
T* at_least(std::vector<T>& scratch, Index n) {
  if (Index(scratch.size()) < n) scratch.resize(n);
  return scratch.data();
}

}  // namespace baton
