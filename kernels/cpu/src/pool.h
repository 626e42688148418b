// The threads that replay programs. The caller of replay() is one; the others sleep in between.
#pragma once

#include <condition_variable>
#include <mutex>

#include "program.h"

namespace baton {

class Pool {
 public:
  // The new thread inherits the caller's affinity mask.
  void add_thread() {
    threads_.emplace_back([this, thread = threads_.size() + 1] { serve(thread); });
  }

  ~Pool() {
    announce([&] { closing_ = true; });
    for (std::thread& thread : threads_) thread.join();
  }

  void replay(Program& program, Index first, Index end) {
    program.plan(threads_.size() + 1, first, end);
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

}  // namespace baton
