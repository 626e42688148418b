// Attention over paged KV, the same for prompt chunks and single tokens.
//
// Keys are taken in segments that start at fixed positions. A row gets a softmax for each segment
// that it sees, and merges them in order. So its result depends on neither the other rows nor the
// page size, nor on whether its segments were spread over threads.
#pragma once

#include "scoring.h"

namespace baton {

// For each row of a run: weighted sums of values, the largest score, and the sum of the weights.
struct Partial {
  float *sums, *peaks, *totals;
};

// A run's rows are its tokens, each with a group of query heads that share one KV head: each key is
// read once for all of them. `Run::head` numbers the groups.
template <class T>
class Attention {
 public:
  using X = Operand<T>;
  // Matrix instructions may read and write so many rows past the last.
  static constexpr Index kSpareRows = kWrittenRows<X> - 1;

  Attention(Rows out, Rows queries, LayerCache cache, Batch batch, Scoring scoring)
      : out_(out),
        queries_(queries),
        cache_(cache),
        batch_(batch),
        scoring_(scoring),
        scale_(scoring.unit() * M_LOG2E),
        query_stride_(round_up(cache.head_dim, kSpan)),
        padded_(round_up(cache.value_dim(), kSpan)),
        group_(out.width / cache.value_dim() / cache.heads) {
    // A latent's many heads would otherwise make one short sequence a single task.
    while (group_ > 32 && group_ % 2 == 0) group_ /= 2, groups_per_head_ *= 2;
  }

  Index group() const { return group_; }
  Index groups() const { return cache_.heads * groups_per_head_; }
  Index partial_size(Run run) const { return sums_size(run) + 2 * lanes(run); }

  Range segments(Run run) const {
    return {seen(run, 0).begin / kSegment, ceil_div(seen(run, run.tokens - 1).end, kSegment)};
  }

  Partial partial_at(float* memory, Run run) const {
    float* peaks = memory + sums_size(run);
    return {memory, peaks, peaks + lanes(run)};
  }

  const X* queries(Run run) const {
    thread_local Scratch scratch;
    X* q = scratch.at_least<X>((rows(run) + kSpareRows) * query_stride_);
    for_rows(run, {0, run.tokens}, [&](Index r, Index row, Index head) {
      const Index dim = cache_.head_dim;
      copy_as_operand(q + r * query_stride_, queries_[row] + head * dim, dim, query_stride_);
    });
    return q;
  }

  // Rows that see nothing of the segment get nothing.
  void attend(Partial part, Run run, const X* q, Index n) const {
    const Range tokens = seeing(run, n);
    const Index start = n * kSegment, from = tokens.begin * group_, count = tokens.size() * group_;
    thread_local Scratch score_scratch, range_scratch;
    float* scores = score_scratch.at_least<float>((count + kSpareRows) * kSegment);
    Range* visible = range_scratch.at_least<Range>(count);
    for (Index t = 0; t < tokens.size(); t++) {
      const auto [begin, end] = seen(run, tokens.begin + t);
      const Range within{std::max<Index>(begin - start, 0), std::min(end - start, kSegment)};
      std::fill_n(visible + t * group_, group_, within);
    }
    const Range keys{visible[0].begin, visible[count - 1].end};
    Segment<T> segment(cache_, batch_.seats[run.row], run.head / groups_per_head_, start, keys);
    const Index panel = keys.begin / kPanel;
    const Product<X> product{q + from * query_stride_,
                             query_stride_,
                             segment.panels + panel,
                             segment.word_stride,
                             cache_.head_dim / kPerWord<T>,
                             scores + panel * kPanel,
                             kSegment,
                             false};
    const auto score = cache_.head_dim % kSpan ? multiply_in_vectors<T, X> : multiply<T, X>;
    score(product, count, ceil_div(keys.end, kPanel) - panel);
    if (scoring_.adjusts()) {
      for_rows(run, tokens, [&](Index r, Index row, Index head) {
        scoring_.adjust(scores + r * kSegment, visible[r], head, batch_.positions[row] - start);
      });
    }
    X* weights = reinterpret_cast<X*>(scores);
    exponentiate(weights, scores, scale_, part.peaks + from, part.totals + from, count, visible);
    float* sums = part.sums + from * padded_;
    if constexpr (kSpareRows > 0)
      add_values_in_tiles(sums, weights, segment.values, visible, count);
    else
      add_values(sums, weights, segment.values, visible, count);
  }

  // Writes the run's output, from `part_of(n)` for each of its segments in order.
  template <class PartOf>
  void merge(Run run, PartOf part_of) const {
    thread_local Scratch scratch;
    const Partial all = partial_at(scratch.at_least<float>(partial_size(run)), run);
    std::fill_n(all.sums, rows(run) * padded_, 0.f);
    std::fill_n(all.totals, lanes(run), 0.f);
    std::fill_n(all.peaks, lanes(run), -INFINITY);
    if (scoring_.sinks) {
      for_rows(run, {0, run.tokens}, [&](Index r, Index, Index head) {
        all.peaks[r] = scoring_.sinks[head] / scoring_.unit(), all.totals[r] = 1;
      });
    }
    for (auto [n, last] = segments(run); n < last; n++) {
      const Partial part = part_of(n);
      const Range tokens = seeing(run, n);
      for (Index r = tokens.begin * group_, end = tokens.end * group_; r < end; r += kLanes)
        add_rows(all, part, r, std::min(kLanes, end - r));
    }
    const Index dim = cache_.value_dim();
    const float value_scale = cache_.value_scale * shortfall(cache_);
    for_rows(run, {0, run.tokens}, [&](Index r, Index row, Index head) {
      const float *sums = all.sums + r * padded_, scale = value_scale / all.totals[r];
      float* result = out_[row] + head * dim;
      for (Index i = 0; i < dim; i++) result[i] = sums[sum_slot<T>(i)] * scale;
    });
  }

 private:
  Range seen(Run run, Index token) const { return scoring_.seen(batch_, run.row + token); }
  Index rows(Run run) const { return run.tokens * group_; }
  Index sums_size(Run run) const { return (rows(run) + kSpareRows) * padded_; }
  // With room to read a whole vector from any row.
  Index lanes(Run run) const { return round_up(rows(run), kPanel) + kPanel; }

  // The tokens that see some of a segment. They are adjacent, since neither end of `seen` falls.
  Range seeing(Run run, Index segment) const {
    Range tokens{0, run.tokens};
    while (seen(run, tokens.begin).end <= segment * kSegment) tokens.begin++;
    while (seen(run, tokens.end - 1).begin >= (segment + 1) * kSegment) tokens.end--;
    return tokens;
  }

  // The keys that all rows see are taken together, and those before and after them token by token:
  // a masked value is never read.
  void add_values(float* sums, const X* weights, const T* const* values, const Range* visible,
                  Index count) const {
    auto by_token = [&](auto keys_of, bool resume) {
      for (Index r = 0; r < count; r += group_)
        weigh(sums + r * padded_, padded_, weights + r * kSegment, values, group_,
              keys_of(visible[r]), resume);
    };
    const Range first = visible[0], last = visible[count - 1];
    const bool before = first.begin < last.begin, after = first.end < last.end;
    const Range shared{before ? round_up(last.begin, 2) : last.begin,
                       after ? first.end / 2 * 2 : first.end};
    if (shared.size() <= 0) return by_token([](Range keys) { return keys; }, false);
    if (before) by_token([&](Range keys) { return Range{keys.begin, shared.begin}; }, false);
    weigh(sums, padded_, weights, values, count, shared, before);
    if (after) by_token([&](Range keys) { return Range{shared.end, keys.end}; }, true);
  }

  // Token by token only if a zero would meet NaN or infinity. That gives the same bits.
  void add_values_in_tiles(float* sums, X* weights, const T* const* values, const Range* visible,
                           Index count) const {
    const Range first = visible[0], last = visible[count - 1];
    const bool is_safe = are_finite(values, cache_.value_dim(), {first.begin, last.begin}) &&
                         are_finite(values, cache_.value_dim(), {first.end, last.end});
    for (Index r = 0, step = is_safe ? count : group_; r < count; r += step)
      weigh_in_tiles(sums + r * padded_, padded_, weights + r * kSegment, values, step,
                     visible + r);
  }

  // Adds up to a vector of rows.
  void add_rows(Partial all, Partial part, Index row, Index count) const {
    const Floats old = load(all.peaks + row), next = load(part.peaks + row);
    const Floats peak = larger(next, old);
    const Floats earlier = exp2_of_negative((old - peak) * scale_);
    const Floats later = exp2_of_negative((next - peak) * scale_);
    const Floats total = load(all.totals + row) * earlier + load(part.totals + row) * later;
    store(all.peaks + row, peak, count), store(all.totals + row, total, count);
    const Index width = padded_;
    for (Index r = 0, i = row * width; r < count; r++) {
      const Floats a = splat(earlier[r]), b = splat(later[r]);
      for (Index end = i + width; i < end; i += kLanes)
        store(all.sums + i, multiply_add(load(all.sums + i), a, load(part.sums + i) * b));
    }
  }

  // Calls body(r, the batch's row, the query head), where r counts from the first of the tokens.
  template <class Body>
  void for_rows(Run run, Range tokens, Body body) const {
    for (Index token = tokens.begin, r = 0; token < tokens.end; token++)
      for (Index head = run.head * group_; head < (run.head + 1) * group_; head++)
        body(r++, run.row + token, head);
  }

  Rows out_, queries_;
  LayerCache cache_;
  Batch batch_;
  Scoring scoring_;
  float scale_;  // For a softmax in base 2.
  Index query_stride_, padded_, group_, groups_per_head_ = 1;
};

// One step's tasks. With too few runs for the threads, each segment of a short run is a task of its
// own, which leaves its part in `Program::handover` for a second op to merge.
struct AttentionTasks {
  static constexpr Index kWhole = -1, kRunRows = kWrittenRows<BFloat16> > 1 ? 96 : 60,
                         kShortRun = 4;

  struct Task {
    Run run;
    Index segment, part_at;
  };
  std::vector<Task> attend, merge;

  // Returns the floats that the parts take.
  template <class T>
  Index plan(const Attention<T>& attention, Batch batch, Index rows, Index threads) {
    attend.clear(), merge.clear();
    find_runs(runs_, batch, rows, std::max<Index>(1, kRunRows / attention.group()));
    const Index heads = attention.groups();
    const bool few = threads > 1 && Index(runs_.size()) * heads < 4 * threads;
    Index size = 0;
    // Head by head, so that tasks in a row find their keys in the cache.
    for (Index head = 0; head < heads; head++) {
      for (Run run : runs_) {
        run.head = head;
        if (!few || run.tokens > kShortRun || attention.segments(run).size() == 1) {
          attend.push_back({run, kWhole, 0});
          continue;
        }
        merge.push_back({run, kWhole, size});
        for (auto [n, end] = attention.segments(run); n < end;
             n++, size += attention.partial_size(run))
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
                Scoring scoring) {
  scoring.scale *= cache.key_scale * shortfall(cache);
  const Attention<T> attention(out, queries, cache, batch, scoring);
  auto tasks = std::make_shared<AttentionTasks>();
  Scratch* parts = &program.handover;

  auto count = [=](Index threads) {
    parts->at_least<float>(tasks->plan(attention, batch, *out.count, threads));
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
                const Index first = attention.segments(task.run).begin;
                attention.merge(task.run, [&](Index n) {
                  const Index at = task.part_at + (n - first) * attention.partial_size(task.run);
                  return attention.partial_at(parts->get<float>() + at, task.run);
                });
              });
}

}  // namespace baton
