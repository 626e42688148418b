// The C interface. An op's function only adds it to a program; kernels/ops.py says what it does.
#pragma once

#include "attention.h"
#include "commons.h"
#include "experts.h"
#include "low_rank.h"
#include "matmul.h"
#include "pool.h"
#include "recurrent.h"
#include "rowwise.h"
#include "sampling.h"

#define BATON_EXPORT extern "C" __attribute__((visibility("default")))

using namespace baton;

BATON_EXPORT Pool* baton_new_pool() { return new Pool; }
BATON_EXPORT void baton_add_thread(Pool* pool) { pool->add_thread(); }
BATON_EXPORT void baton_free_pool(Pool* pool) { delete pool; }
BATON_EXPORT Program* baton_new_program() { return new Program; }
BATON_EXPORT void baton_free_program(Program* program) { delete program; }
BATON_EXPORT Index baton_program_size(Program* program) { return program->size(); }

BATON_EXPORT void baton_replay(Pool* pool, Program* program, Index first, Index end) {
  pool->replay(*program, first, end);
}

BATON_EXPORT void baton_embed(Program* p, Rows out, Weight table, const int32_t* ids, Index add) {
  add_embed(*p, out, table, ids, add);
}

BATON_EXPORT void baton_linear(Program* p, Rows out, Rows x, Weight weight, const float* bias) {
  add_linear(*p, out, x, weight, 1, bias);
}

BATON_EXPORT void baton_linear_by_head(Program* p, Rows out, Rows x, Weight weights, Index heads) {
  add_linear(*p, out, x, weights, heads, nullptr);
}

BATON_EXPORT void baton_adapt(Program* p, Rows out, Rows x, const int32_t* ids, LowRank adapters,
                              Batch batch) {
  with_stored_type(adapters.kind, [&](auto stored) {
    add_adapt<decltype(stored)>(*p, out, x, ids, adapters, batch);
  });
}

BATON_EXPORT void baton_norm(Program* p, Rows out, Rows x, Norm norm, Rows addend) {
  add_norm(*p, out, x, norm, addend);
}

BATON_EXPORT void baton_activate(Program* p, Rows out, Rows x, Activation kind, Rows factor) {
  add_activate(*p, out, x, kind, factor);
}

BATON_EXPORT void baton_add(Program* p, Rows out, Rows x) { add_sum(*p, out, x); }

BATON_EXPORT void baton_scale(Program* p, Rows x, double factor, double cap, double clip) {
  add_scale(*p, x, factor, cap, clip);
}

BATON_EXPORT void baton_gather(Program* p, Rows out, Rows x, const int32_t* rows) {
  add_gather(*p, out, x, rows);
}

BATON_EXPORT void baton_mix(Program* p, Rows out, Rows x, Rows logits, Mixture mixture,
                            int32_t* chosen) {
  add_mix(*p, out, x, logits, mixture, chosen);
}

BATON_EXPORT void baton_route(Program* p, int32_t* chosen, float* weights, Rows logits,
                              Mixture mixture) {
  add_route(*p, chosen, weights, logits, mixture.routing);
}

BATON_EXPORT void baton_sum_ranks(Program* p, Rows x, Commons commons) {
  add_sum_ranks(*p, x, commons);
}

BATON_EXPORT void baton_join_ranks(Program* p, Rows out, Rows x, Commons commons) {
  add_join_ranks(*p, out, x, commons);
}

BATON_EXPORT void baton_convolve(Program* p, Rows out, Rows x, Convolution convolution,
                                 Batch batch) {
  add_convolve(*p, out, x, convolution, batch);
}

BATON_EXPORT void baton_recur(Program* p, Rows out, RecurrentInputs inputs, Recurrence recurrence,
                              Batch batch) {
  add_recur(*p, out, inputs, recurrence, batch);
}

BATON_EXPORT void baton_fold(Program* p, float* state, Index stride, Rows x, Folding kind,
                             Batch batch) {
  add_fold(*p, state, stride, x, kind, batch);
}

BATON_EXPORT void baton_write_kv(Program* p, Rows qkv, LayerCache cache, Batch batch, Rows angles) {
  const auto add = cache.kind == kFloat32    ? add_write_kv<float>
                   : cache.kind == kBFloat16 ? add_write_kv<BFloat16>
                   : cache.kind == kFp8      ? add_write_kv<E4M3>
                                             : add_write_kv<E5M2>;
  add(*p, qkv, cache, batch, angles);
}

BATON_EXPORT void baton_attend(Program* p, Rows out, Rows queries, LayerCache cache, Batch batch,
                               Scoring scoring) {
  with_stored_type(cache.kind, [&](auto stored) {
    add_attend<decltype(stored)>(*p, out, queries, cache, batch, scoring);
  });
}

BATON_EXPORT void baton_recall(Program* p, int32_t* out, const int32_t* count, Batch batch,
                               Sampling state) {
  add_recall(*p, out, count, batch, state);
}

BATON_EXPORT void baton_sample(Program* p, int32_t* out, Rows logits, Batch batch, Sampling state) {
  add_sample(*p, out, logits, batch, state);
}

BATON_EXPORT void baton_log_softmax(Program* p, Rows x) { add_log_softmax(*p, x); }
