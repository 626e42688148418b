// Chooses and weighs one row's experts.
#pragma once

#include "rowwise.h"

namespace baton {

struct Routing {
  Index chosen, groups, kept_groups, best_of_group;
  const float* choice_bias;  // Or null.
  Index is_sigmoid, renormalized;
  double factor;
  Index weighs_inputs;
};

struct Choice {
  int32_t expert;
  float weight;
};

// The indices of the `count` largest, from the largest down. Ties go to the lowest. Even among NaN,
// they are distinct and below n.
inline void find_best(int32_t* best, Index count, const float* merits, Index n) {
  for (Index i = 0; i < n; i++) {
    Index place = std::min(i, count);
    for (; place > 0 && merits[i] > merits[best[place - 1]]; place--)
      if (place < count) best[place] = best[place - 1];
    if (place < count) best[place] = i;
  }
}

inline void score_experts(float* scores, const float* logits, Index n, bool is_sigmoid) {
  const float most = is_sigmoid ? 0 : maximum(logits, n);
  const float total = is_sigmoid ? 1 : sum_of_exp(logits, n, most, 1);
  for_vectors(n, [=](Index i, Index left) {
    const Floats x = load(logits + i, left);
    store(scores + i, is_sigmoid ? sigmoid(x) : exp(x - most) / total, left);
  });
}

// Puts the experts outside the best groups last. `best` is working memory for n indices.
inline void drop_groups(float* merits, Index n, const Routing& routing, int32_t* best) {
  thread_local Scratch scratch;
  float* sums = scratch.at_least<float>(routing.groups);
  const Index size = n / routing.groups;
  for (Index group = 0; group < routing.groups; group++) {
    const float* members = merits + group * size;
    find_best(best, routing.best_of_group, members, size);
    sums[group] = 0;
    for (Index i = 0; i < routing.best_of_group; i++) sums[group] += members[best[i]];
  }
  find_best(best, routing.groups, sums, routing.groups);
  for (Index i = routing.kept_groups; i < routing.groups; i++)
    std::fill_n(merits + best[i] * size, size, -INFINITY);
}

// Writes `routing.chosen` choices among n experts, in id order.
inline void route(Choice* choices, const float* logits, Index n, const Routing& routing) {
  thread_local Scratch score_scratch, index_scratch;
  float *scores = score_scratch.at_least<float>(2 * n), *merits = scores + n;
  int32_t* best = index_scratch.at_least<int32_t>(n);
  score_experts(scores, logits, n, routing.is_sigmoid);
  std::copy_n(scores, n, merits);
  if (routing.choice_bias) accumulate(merits, routing.choice_bias, n);
  if (routing.kept_groups < routing.groups) drop_groups(merits, n, routing, best);
  find_best(best, routing.chosen, merits, n);
  std::sort(best, best + routing.chosen);
  float total = 0;
  for (Index i = 0; i < routing.chosen; i++) total += scores[best[i]];
  const float divisor = routing.renormalized ? total + 1e-20f : 1;
  for (Index i = 0; i < routing.chosen; i++)
    choices[i] = {best[i], scores[best[i]] / divisor * float(routing.factor)};
}

inline void add_route(Program& program, int32_t* ids, float* weights, Rows logits,
                      Routing routing) {
  add_rowwise(program, logits, [=](Index row) {
    thread_local Scratch scratch;
    Choice* choices = scratch.at_least<Choice>(routing.chosen);
    route(choices, logits[row], logits.width, routing);
    for (Index i = 0, at = row * routing.chosen; i < routing.chosen; i++)
      ids[at + i] = choices[i].expert, weights[at + i] = choices[i].weight;
  });
}

}  // namespace baton
