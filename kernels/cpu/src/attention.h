// Causal attention over paged KV, the same for prompt chunks and single tokens.
//
// Keys are taken in segments that start at fixed positions. A row gets a softmax for each segment,
// and merges them in order. So its result depends on neither the other rows nor the page size, nor
// on whether its segments were spread over threads.
#pragma once

#include "segment.h"

namespace baton {

// Adjacent tokens of one seat, with all the query heads that share one KV head: each key is read
// once for all of these rows.
struct Run {
  Index row, tokens, head;
};

// For each row of a run: weighted sums of values, the largest score, and the sum of the weights.
struct Partial {
  float *sums, *peaks, *totals;
};

template <class T>
class Attention {
 public:
  using X = Operand<T>;

  Attention(Rows out, Rows queries, LayerCache cache, Batch batch, float scale)
      : out_(out),
        queries_(queries),
        cache_(cache),
        batch_(batch),
        scale_(scale * M_LOG2E),
        dim_(cache.head_dim),
        padded_(round_up(dim_, kSpan)),
        group_(out.width / dim_ / cache.heads) {}

  Index group() const { return group_; }
  Index segments(Run run) const { return ceil_div(first(run) + run.tokens, kSegment); }
  Index partial_size(Run run) const { return rows(run) * padded_ + 2 * lanes(run); }

  Partial partial_at(float* memory, Run run) const {
    float* peaks = memory + rows(run) * padded_;
    return {memory, peaks, peaks + lanes(run)};
  }

  const X* queries(Run run) const {
    thread_local Scratch scratch;
    X* q = scratch.at_least<X>(rows(run) * padded_);
    for_rows(queries_, run, [&](Index r, const float* query) {
      copy_as_operand(q + r * padded_, query, dim_, padded_);
    });
    return q;
  }

  // Rows before the segment's start get nothing.
  void attend(Partial part, Run run, const X* q, Index n) const {
    const Index start = n * kSegment, from = first_row(run, n), count = rows(run) - from;
    const Index seen = first(run) + from / group_ + 1 - start;
    auto visible = [&](Index r) {
      return seen >= kSegment ? kSegment : std::min(kSegment, seen + r / group_);
    };
    thread_local Scratch scratch;
    float* scores = scratch.at_least<float>(count * kSegment);
    const Index length = visible(count - 1);
    Segment<T> segment(cache_, batch_.seats[run.row], run.head, start, length);
    multiply_in_vectors<T, X>({q + from * padded_, padded_, segment.panels, segment.word_stride,
                               dim_ / kPerWord<T>, scores, kSegment, false},
                              count, ceil_div(length, kPanel));
    X* weights = reinterpret_cast<X*>(scores);
    exponentiate(weights, scores, scale_, part.peaks + from, part.totals + from, count, visible);

    // First the keys that all rows see, then each token's own: a masked value is never read.
    auto add_values = [&](Index r, Index rows, Index begin, Index end) {
      weigh(part.sums + (from + r) * padded_, padded_, weights + r * kSegment, segment.values, rows,
            begin, end);
    };
    const Index common = visible(0) == length ? length : visible(0) / 2 * 2;
    add_values(0, count, 0, common);
    for (Index r = 0; common < length && r < count; r += group_)
      add_values(r, group_, common, visible(r));
  }

  // Writes the run's output, from `part_of(n)` for each of its segments in order.
  template <class PartOf>
  void merge(Run run, PartOf part_of) const {
    thread_local Scratch scratch;
    const Partial all = partial_at(scratch.at_least<float>(partial_size(run)), run);
    std::fill_n(all.sums, partial_size(run), 0.f);
    std::fill_n(all.peaks, lanes(run), -INFINITY);
    for (Index n = 0; n < segments(run); n++) {
      const Partial part = part_of(n);
      for (Index r = first_row(run, n); r < rows(run); r += kLanes)
        add_rows(all, part, r, std::min(kLanes, rows(run) - r));
    }
    for_rows(out_, run, [&](Index r, float* result) {
      const float *sums = all.sums + r * padded_, scale = 1 / all.totals[r];
      for (Index i = 0; i < dim_; i++) result[i] = sums[sum_slot<T>(i)] * scale;
    });
  }

 private:
  Index first(Run run) const { return batch_.positions[run.row]; }
  Index rows(Run run) const { return run.tokens * group_; }
  // With room to read a whole vector from any row.
  Index lanes(Run run) const { return round_up(rows(run), kPanel) + kPanel; }

  // Adds up to a vector of rows. The lanes past them are never used.
  void add_rows(Partial all, Partial part, Index row, Index count) const {
    const Floats old = load(all.peaks + row), next = load(part.peaks + row);
    const Floats peak = larger(next, old);
    const Floats earlier = exp2_of_negative((old - peak) * scale_);
    const Floats later = exp2_of_negative((next - peak) * scale_);
    store(all.peaks + row, peak);
    store(all.totals + row, load(all.totals + row) * earlier + load(part.totals + row) * later);
    const Index width = padded_;
    for (Index r = 0, i = row * width; r < count; r++) {
      const Floats a = splat(earlier[r]), b = splat(later[r]);
      for (Index end = i + width; i < end; i += kLanes)
        store(all.sums + i, multiply_add(load(all.sums + i), a, load(part.sums + i) * b));
    }
  }

  Index first_row(Run run, Index segment) const {
    return std::max<Index>(0, segment * kSegment - first(run)) * group_;
  }

  template <class Body>
  void for_rows(Rows buffer, Run run, Body body) const {
    for (Index token = 0, r = 0; token < run.tokens; token++)
      for (Index head = run.head * group_; head < (run.head + 1) * group_; head++)
        body(r++, buffer[run.row + token] + head * dim_);
  }

  Rows out_, queries_;
  LayerCache cache_;
  Batch batch_;
  float scale_;  // For a softmax in base 2.
  Index dim_, padded_, group_;
};

// One step's tasks. With too few runs for the threads, each segment of a short run is a task of its
// own, which leaves its part in `Program::handover` for a second op to merge.
struct AttentionTasks {
  static constexpr Index kWhole = -1, kRunRows = 60, kShortRun = 4;

  struct Task {
    Run run;
    Index segment, part_at;
  };
  std::vector<Task> attend, merge;

  // Returns the floats that the parts take.
  template <class T>
  Index plan(const Attention<T>& attention, Batch batch, Index rows, Index heads, Index threads) {
    runs_.clear(), attend.clear(), merge.clear();
    const Index longest = std::max<Index>(1, kRunRows / attention.group());
    for (Index row = 0; row < rows; row++) {
      bool joins = row > 0 && batch.seats[row] == batch.seats[row - 1];
      if (!joins || runs_.back().tokens == longest) runs_.push_back({row, 0, 0});
      runs_.back().tokens++;
    }
    const bool few = threads > 1 && Index(runs_.size()) * heads < 4 * threads;
    Index size = 0;
    // Head by head, so that tasks in a row find their keys in the cache.
    for (Index head = 0; head < heads; head++) {
      for (Run run : runs_) {
        run.head = head;
        if (!few || run.tokens > kShortRun || attention.segments(run) == 1) {
          attend.push_back({run, kWhole, 0});
          continue;
        }
        merge.push_back({run, kWhole, size});
        for (Index n = 0; n < attention.segments(run); n++, size += attention.partial_size(run))
          attend.push_back({run, n, size});
      }
    }
    return size;
  }

 private:
  std::vector<Run> runs_;
};

template <class T>
void add_attend(Program& program, Rows out, Rows queries, LayerCache cache, Batch batch,
                float scale) {
  const Attention<T> attention(out, queries, cache, batch, scale);
  auto tasks = std::make_shared<AttentionTasks>();
  Scratch* parts = &program.handover;

  auto count = [=](Index threads) {
    parts->at_least<float>(tasks->plan(attention, batch, *out.count, cache.heads, threads));
    return tasks->attend.size();
  };
  program.add(count, [=](Index index) {
    const auto task = tasks->attend[index];
    const Run run = task.run;
    const auto* q = attention.queries(run);
    if (task.segment != AttentionTasks::kWhole) {
      const Partial part = attention.partial_at(parts->get<float>() + task.part_at, run);
      return attention.attend(part, run, q, task.segment);
    }
    thread_local Scratch scratch;
    const Partial part =
        attention.partial_at(scratch.at_least<float>(attention.partial_size(run)), run);
    attention.merge(run, [&](Index n) { return attention.attend(part, run, q, n), part; });
  });
  program.add([=](Index) { return tasks->merge.size(); },
              [=](Index index) {
                const auto task = tasks->merge[index];
                attention.merge(task.run, [&](Index n) {
                  const Index at = task.part_at + n * attention.partial_size(task.run);
                  return attention.partial_at(parts->get<float>() + at, task.run);
                });
              });
}

}  // namespace baton
