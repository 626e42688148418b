// The vector layer that every kernel is written over.
//
// An instruction set defines BATON_LANES, BATON_ACCUMULATORS (the registers that a tile may fill),
// BATON_MULTIPLY_ADD and, if it can multiply bfloat16 pairs, BATON_DOT_PAIRS.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#define BATON_INLINE inline __attribute__((always_inline))
#define BATON_UNROLL _Pragma("GCC unroll 16")

namespace baton {

using Index = int64_t;
constexpr Index kLanes = BATON_LANES;

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));

struct BFloat16 {
  uint16_t bits;
};

// How many values of a stored type share a 32-bit word.
template <class T>
constexpr Index kPerWord = 4 / sizeof(T);

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Subtracting zero, unlike adding it, changes no value, so it compiles to a plain broadcast.
BATON_INLINE Floats splat(float x) { return x - Floats{}; }

BATON_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return BATON_MULTIPLY_ADD(a, b, c);
}

template <class V = Floats>
BATON_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

BATON_INLINE void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }

// The last values of a row go through the same vector arithmetic as the rest, padded with `fill`.
BATON_INLINE Floats load(const float* from, Index left, float fill = 0) {
  if (left >= kLanes) return load(from);
  Floats v = splat(fill);
  for (Index i = 0; i < left; i++) v[i] = from[i];
  return v;
}

BATON_INLINE void store(float* to, Floats v, Index left) {
  if (left >= kLanes) return store(to, v);
  for (Index i = 0; i < left; i++) to[i] = v[i];
}

// Value number `part` of each word, as a float.
template <class T>
BATON_INLINE Floats widen(Words words, int part) {
  if (kPerWord<T> == 1) return (Floats)words;
  return (Floats)(part == 0 ? words << 16 : words & 0xffff0000u);
}

inline float widen(float x) { return x; }

inline float widen(BFloat16 x) {
  uint32_t bits = uint32_t{x.bits} << 16;
  return load<float>(&bits);
}

inline void narrow(float x, float& to) { to = x; }

// To nearest, ties to even.
inline void narrow(float x, BFloat16& to) {
  uint32_t bits = load<uint32_t>(&x);
  to.bits = x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
}

BATON_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

BATON_INLINE float sum_lanes(Floats v) {
  float lanes[kLanes];
  store(lanes, v);
  BATON_UNROLL
  for (Index half = kLanes / 2; half; half /= 2)
    for (Index i = 0; i < half; i++) lanes[i] += lanes[i + half];
  return lanes[0];
}

inline float maximum(const float* x, Index n) {
  Floats most = splat(-INFINITY);
  for (Index i = 0; i < n; i += kLanes) most = larger(load(x + i, n - i, -INFINITY), most);
  float result = most[0];
  for (Index i = 1; i < kLanes; i++) result = std::max(result, most[i]);
  return result;
}

// e^x = 2^n e^r with |r| <= ln(2)/2, where Taylor's series to r^7 is exact to float's last bit.
BATON_INLINE Floats exp(Floats x) {
  const float kRounder = 1.5f * (1 << 23), kLn2High = 355.f / 512, kLn2Low = -2.1219444e-4f;
  Floats capped = x > 88.f ? splat(88.f) : x;
  Floats rounded = multiply_add(capped, splat(M_LOG2E), splat(kRounder));
  Floats n = rounded - kRounder;
  Floats r = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), capped));
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = multiply_add(series, r, splat(term));
  Floats power = (Floats)(((Words)rounded + 127) << 23);
  return x < -87.f ? Floats{} : series * power;
}

// Calls body(std::integral_constant<int, n>) for a count of 1..Most that is known only at run time.
template <int Most, class Body>
BATON_INLINE void with_constant(Index n, Body body) {
  if constexpr (Most > 1)
    if (n < Most) return with_constant<Most - 1>(n, body);
  body(std::integral_constant<int, Most>{});
}

}  // namespace baton
