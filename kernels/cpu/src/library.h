// The C interface. An op's function only adds it to a program; kernels/ops.py says what it does.
#pragma once

#include "attention.h"
#include "matmul.h"
#include "pool.h"
#include "rowwise.h"
#include "sampling.h"

#define BATON_EXPORT extern "C" __attribute__((visibility("default")))

using namespace baton;

BATON_EXPORT Pool* baton_new_pool() { return new Pool; }
BATON_EXPORT void baton_add_thread(Pool* pool) { pool->add_thread(); }
BATON_EXPORT void baton_free_pool(Pool* pool) { delete pool; }
BATON_EXPORT Program* baton_new_program() { return new Program; }
BATON_EXPORT void baton_free_program(Program* program) { delete program; }
BATON_EXPORT void baton_replay(Pool* pool, Program* program) { pool->replay(*program); }

BATON_EXPORT void baton_embed(Program* p, Rows out, Weight table, const int32_t* ids, Index add) {
  add_embed(*p, out, table, ids, add);
}

BATON_EXPORT void baton_linear(Program* p, Rows out, Rows x, Weight weight, const float* bias) {
  add_linear(*p, out, x, weight, bias);
}

BATON_EXPORT void baton_norm(Program* p, Rows out, Rows x, Norm norm, Rows addend) {
  add_norm(*p, out, x, norm, addend);
}

BATON_EXPORT void baton_activate(Program* p, Rows out, Rows x, Index kind) {
  add_activate(*p, out, x, Activation(kind));
}

BATON_EXPORT void baton_gather(Program* p, Rows out, Rows x, const int32_t* rows) {
  add_gather(*p, out, x, rows);
}

BATON_EXPORT void baton_write_kv(Program* p, Rows qkv, LayerCache cache, Batch batch,
                                 const float* rope) {
  add_write_kv(*p, qkv, cache, batch, rope);
}

BATON_EXPORT void baton_attend(Program* p, Rows out, Rows queries, LayerCache cache, Batch batch,
                               double scale) {
  with_stored_type(cache.is_bfloat16, [&](auto stored) {
    add_attend<decltype(stored)>(*p, out, queries, cache, batch, scale);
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
