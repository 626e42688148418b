// The vector layer that every kernel is written over.
//
// An instruction set defines BATON_LANES, BATON_ACCUMULATORS (the registers that a tile may fill),
// BATON_MULTIPLY_ADD and, if it can multiply bfloat16 pairs, BATON_DOT_PAIRS and BATON_ROUND_PAIRS.
// It may set a tile's height with BATON_TILE_ROWS.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define BATON_INLINE inline __attribute__((always_inline))
#define BATON_OUTLINE __attribute__((noinline))
#define BATON_UNROLL _Pragma("GCC unroll 16")

namespace baton {

using Index = int64_t;
constexpr Index kLanes = BATON_LANES;

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

struct BFloat16 {
  uint16_t bits;
};

// How many values of a stored type share a 32-bit word.
template <class T>
constexpr Index kPerWord = 4 / sizeof(T);

// What is multiplied with a stored type is first made this.
#ifdef BATON_DOT_PAIRS
template <class T>
using Operand = T;
#else
template <class T>
using Operand = float;
#endif

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Subtracting zero, unlike adding it, changes no value, so it compiles to a plain broadcast.
BATON_INLINE Floats splat(float x) { return x - Floats{}; }

BATON_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return BATON_MULTIPLY_ADD(a, b, c);
}

// Hides how a pointer was worked out, so that a loop keeps it in one register.
template <class T>
BATON_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Through memcpy, GCC would keep a second, integer copy of a tile's sums, and run out of registers.
template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <class V = Floats>
BATON_INLINE V load(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}

BATON_INLINE void store(float* to, Floats v) {
  reinterpret_cast<Unaligned<Floats>*>(to)->value = v;
}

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

BATON_INLINE void store_narrowed(float* to, Floats v) { store(to, v); }

// To nearest, ties to even.
BATON_INLINE void store_narrowed(BFloat16* to, Floats v) {
  const Words bits = (Words)v, nan = Words{} + 0x7fc0;
  const Halves halves =
      __builtin_convertvector(v == v ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : nan, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

BATON_INLINE void store_two(float* to, Floats first, Floats second) {
  store(to, first), store(to + kLanes, second);
}

#ifdef BATON_DOT_PAIRS
BATON_INLINE void store_two(BFloat16* to, Floats first, Floats second) {
  store(reinterpret_cast<float*>(to), (Floats)BATON_ROUND_PAIRS(first, second));
}
#endif

// Zeros follow the n values, up to `padded`, which is a multiple of two vectors.
template <class X>
BATON_INLINE void copy_as_operand(X* to, const float* from, Index n, Index padded) {
  for (Index i = 0; i < padded; i += 2 * kLanes)
    store_two(to + i, load(from + i, n - i), load(from + i + kLanes, n - i - kLanes));
}

BATON_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Combines the halves of a vector, then the halves of those, until each lane has all.
template <Index Half = kLanes / 2, class Combine>
BATON_INLINE Floats fold_lanes(Floats v, Combine combine) {
  Floats swapped;
  BATON_UNROLL
  for (Index i = 0; i < kLanes; i++) swapped[i] = v[i ^ Half];
  if constexpr (Half == 1)
    return combine(v, swapped);
  else
    return fold_lanes<Half / 2>(combine(v, swapped), combine);
}

BATON_INLINE float sum_lanes(Floats v) { return fold_lanes(v, std::plus<>())[0]; }

BATON_INLINE float largest_lane(Floats v) {
  return fold_lanes(v, [](Floats a, Floats b) { return larger(a, b); })[0];
}

// Calls body(i, left) for each vector of a row. For all but a last short one, `left` is a constant.
template <class Body>
BATON_INLINE void for_vectors(Index n, Body body) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, n - i);
}

BATON_INLINE float maximum(const float* x, Index n) {
  Floats most = splat(-INFINITY);
  for_vectors(n, [&](Index i, Index left) { most = larger(load(x + i, left, -INFINITY), most); });
  return largest_lane(most);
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

// 2^x for x <= 0, to 2e-7, in half the instructions. Below 2^-100 it gives that, not a denormal.
// The polynomial is the minimax one for |r| <= 1/2.
BATON_INLINE Floats exp2_of_negative(Floats x) {
  const float kRounder = 1.5f * (1 << 23) + 127;
  Floats capped = larger(splat(-100), x), rounded = capped + kRounder;
  Floats r = capped - (rounded - kRounder), series = splat(1.32647269e-3f);
  for (float term : {9.67151266e-3f, 5.55073374e-2f, 0.240222421f, 0.693146978f, 1.f})
    series = multiply_add(series, r, splat(term));
  return series * (Floats)((Words)rounded << 23);
}

BATON_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

// Near zero the quotient loses digits, and Taylor's series to x^9 is exact to float's last bit.
BATON_INLINE Floats tanh(Floats x) {
  const Floats square = x * x, power = exp(x + x);
  Floats series = splat(62.f / 2835);
  for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f})
    series = multiply_add(series, square, splat(term));
  return square < 1.f / 16 ? x * series : (power - 1.f) / (power + 1.f);
}

// NaN stays NaN.
BATON_INLINE Floats clamp(Floats x, float least, float most) {
  return x > most ? splat(most) : larger(splat(least), x);
}

// Calls body(std::integral_constant<int, n>) for a count of 1..Most that is known only at run time.
template <int Most, class Body>
BATON_INLINE void with_constant(Index n, Body body) {
  if constexpr (Most > 1)
    if (n < Most) return with_constant<Most - 1>(n, body);
  body(std::integral_constant<int, Most>{});
}

}  // namespace baton
