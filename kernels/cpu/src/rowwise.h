// Ops that treat each row alone: norms, activations, rope with the KV write, and log-softmax.
#pragma once

#include "buffers.h"

namespace baton {

struct Norm {
  const float* weight;
  const float* bias;  // Or null.
  Index size;
  double eps;
  Index centered;
};

inline void normalize(float* out, const float* x, const Norm& norm) {
  const Index n = norm.size;
  float mean = 0;
  if (norm.centered) {
    Floats sum{};
    for_vectors(n, [&](Index i, Index left) { sum += load(x + i, left); });
    mean = sum_lanes(sum) / n;
  }
  Floats squares{};
  for_vectors(n, [&](Index i, Index left) {
    Floats offset = load(x + i, left, mean) - mean;
    squares = multiply_add(offset, offset, squares);
  });
  float scale = 1 / std::sqrt(sum_lanes(squares) / n + float(norm.eps));
  for_vectors(n, [=](Index i, Index left) {
    Floats y = (load(x + i, left) - mean) * scale * load(norm.weight + i, left);
    store(out + i, norm.bias ? y + load(norm.bias + i, left) : y, left);
  });
}

inline void add_norm(Program& program, Rows out, Rows x, Norm norm, Rows addend) {
  add_rowwise(program, x, [=](Index row) {
    for (Index i = 0; addend.data && i < x.width; i++) x[row][i] += addend[row][i];
    for (Index i = 0; i < x.width; i += norm.size) normalize(out[row] + i, x[row] + i, norm);
  });
}

enum Activation { kSilu, kGeluTanh, kGelu };

BATON_INLINE Floats activate(Floats x, Activation kind) {
  if (kind == kGelu) {
    for (Index i = 0; i < kLanes; i++) x[i] *= 0.5f * std::erfc(-x[i] * float(M_SQRT1_2));
    return x;
  }
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  Floats argument =
      kind == kSilu ? x : float(2 * M_2_SQRTPI * M_SQRT1_2) * (x + 0.044715f * x * x * x);
  return x / (1.f + exp(-argument));
}

inline void add_activate(Program& program, Rows out, Rows x, Activation kind) {
  const Index n = out.width;
  add_rowwise(program, x, [=](Index row) {
    for_vectors(n, [=, from = x[row], to = out[row]](Index i, Index left) {
      Floats y = activate(load(from + i, left), kind);
      store(to + i, x.width > n ? y * load(from + n + i, left) : y, left);
    });
  });
}

inline void add_gather(Program& program, Rows out, Rows x, const int32_t* rows) {
  add_rowwise(program, out, [=](Index row) { std::copy_n(x[rows[row]], out.width, out[row]); });
}

// `angles` holds the position's cosines and then its sines, half a head of each.
inline void rotate(float* head, const float* angles, Index half) {
  for_vectors(half, [=](Index i, Index left) {
    Floats a = load(head + i, left), b = load(head + half + i, left);
    Floats cos = load(angles + i, left), sin = load(angles + half + i, left);
    store(head + i, a * cos - b * sin, left);
    store(head + half + i, b * cos + a * sin, left);
  });
}

inline void add_write_kv(Program& program, Rows qkv, LayerCache cache, Batch batch,
                         const float* rope) {
  with_stored_type(cache.is_bfloat16, [&](auto stored) {
    using T = decltype(stored);
    constexpr Index W = kPerWord<T>;
    const Index dim = cache.head_dim, kv_width = cache.heads * dim, page_size = cache.page_size;
    add_rowwise(program, qkv, [=](Index row) {
      Index seat = batch.seats[row], position = batch.positions[row], slot = position % page_size;
      for (Index at = 0; rope && at < qkv.width - kv_width; at += dim)
        rotate(qkv[row] + at, rope + position * dim, dim / 2);
      const float* key = qkv[row] + qkv.width - 2 * kv_width;
      for (Index head = 0; head < cache.heads; head++, key += dim) {
        T* page = cache.page<T>(seat, head, position / page_size);
        T *column = page + slot * W, *value = page + (page_size + slot) * dim;
        for_vectors(dim, [=](Index i, Index left) {
          T stored[kLanes];
          store_narrowed(stored, load(key + i, left));
          for (Index j = 0; j < left; j += W)
            std::memcpy(column + (i + j) * page_size, stored + j, 4);
          store_narrowed(stored, load(key + kv_width + i, left));
          std::memcpy(value + i, stored, left * sizeof(T));
        });
      }
    });
  });
}

// In double across runs, since a float sum over a whole vocabulary loses its small terms.
inline double sum_of_exp(const float* x, Index n, float most, float scale) {
  double total = 0;
  for (Index run = 0; run < n; run += 256) {
    Floats sum{};
    for_vectors(std::min<Index>(256, n - run), [&](Index i, Index left) {
      sum += exp((load(x + run + i, left, -INFINITY) - most) * scale);
    });
    total += sum_lanes(sum);
  }
  return total;
}

inline void add_log_softmax(Program& program, Rows x) {
  const Index n = x.width;
  add_rowwise(program, x, [=](Index row) {
    float most = maximum(x[row], n);
    float log_total = std::log(sum_of_exp(x[row], n, most, 1));
    for (Index i = 0; i < n; i++) x[row][i] = x[row][i] - most - log_total;
  });
}

}  // namespace baton
