// A scalar model of the AVX-512 instructions that the kernels name, so that their AVX-512 variant
// can be tested on any processor. All its other vector code is the compiler's own.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));

__attribute__((noinline)) inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

// VDPBF16PS adds the odd pair's product first, and treats denormals as zero.
__attribute__((noinline)) inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  auto flush = [](float x) { return std::fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; };
  auto widen = [&](uint32_t half) {
    float x;
    std::memcpy(&x, &(half <<= 16), sizeof x);
    return flush(x);
  };
  for (int i = 0; i < 16; i++)
    for (int part : {1, 0})
      sums[i] = flush(std::fma(widen(a[2 * i + part]), widen(b[2 * i + part]), flush(sums[i])));
  return sums;
}
