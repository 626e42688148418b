// A scalar model of the AVX-512 and AMX instructions that the kernels name, so that those variants
// can be tested on any processor. All their other vector code is the compiler's own.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef int8_t Signed __attribute__((vector_size(64)));

__attribute__((noinline)) inline __m512 _mm512_cvtph_ps(__m256i halves) {
  __m512 floats;
  for (int i = 0; i < 16; i++) {
    const int exponent = halves[i] >> 10 & 31, mantissa = halves[i] & 1023;
    float size = exponent ? std::ldexp(1024 + mantissa, exponent - 25) : std::ldexp(mantissa, -24);
    if (exponent == 31) size = mantissa ? NAN : INFINITY;
    floats[i] = halves[i] >> 15 ? -size : size;
  }
  return floats;
}

// VPSHUFB stays within each 16 bytes, and gives zero for a negative index.
__attribute__((noinline)) inline __m512i _mm512_shuffle_epi8(__m512i table, __m512i indexes) {
  Signed bytes = (Signed)indexes;
  for (int i = 0; i < 64; i++)
    bytes[i] = bytes[i] < 0 ? 0 : ((Signed)table)[i & 48 | bytes[i] & 15];
  return (__m512i)bytes;
}

__attribute__((noinline)) inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  for (int i = 0; i < 64; i++) sums[i / 4] += uint8_t(((Signed)a)[i]) * ((Signed)b)[i];
  return sums;
}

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

// VCVTNE2PS2BF16 puts its second argument first. It rounds ties to even, and denormals to zero.
__attribute__((noinline)) inline __m512bh _mm512_cvtne2ps_pbh(__m512 second, __m512 first) {
  __m512bh halves;
  for (int i = 0; i < 32; i++) {
    float x = i < 16 ? first[i] : second[i - 16];
    if (std::fpclassify(x) == FP_SUBNORMAL) x *= 0;
    uint32_t bits;
    std::memcpy(&bits, &x, sizeof x);
    halves[i] = x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40;
  }
  return halves;
}

// Each thread's tile registers. Like the processor, the model faults if they have not been shaped.
struct Tiles {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
  __m512 data[8][16];

  __m512* operator[](int n) {
    if (palette != 1 || n >= 8 || rows[n] != 16 || row_bytes[n] != 64) std::abort();
    return data[n];
  }
};

inline thread_local Tiles tile_registers;

// LDTILECFG also clears the registers.
inline void _tile_loadconfig(const void* shapes) {
  tile_registers = {};
  std::memcpy(&tile_registers, shapes, 64);
}

inline void _tile_zero(int n) { std::memset(tile_registers[n], 0, 1024); }

inline void _tile_loadd(int n, const void* from, long stride) {
  for (int r = 0; r < 16; r++)
    std::memcpy(tile_registers[n] + r, (const char*)from + r * stride, 64);
}

inline void _tile_stream_loadd(int n, const void* from, long stride) {
  _tile_loadd(n, from, stride);
}

inline void _tile_stored(int n, void* to, long stride) {
  for (int r = 0; r < 16; r++) std::memcpy((char*)to + r * stride, tile_registers[n] + r, 64);
}

// TDPBSSD: row r of the sums gains the four bytes k of A's row r times B's row k, all signed.
__attribute__((noinline)) inline void _tile_dpbssd(int sums, int a, int b) {
  if (sums == a || sums == b || a == b) std::abort();
  __m512 *out = tile_registers[sums], *left = tile_registers[a], *right = tile_registers[b];
  for (int r = 0; r < 16; r++) {
    __m512i row = (__m512i)out[r];
    for (int k = 0; k < 16; k++)
      for (int i = 0; i < 64; i++)
        row[i / 4] += ((Signed)left[r])[4 * k + i % 4] * ((Signed)right[k])[i];
    out[r] = (__m512)row;
  }
}

// TDPBF16PS: row r of the sums gains pair k of A's row r times B's row k. The processor adds them
// in another order, so this models the result only to float32's rounding.
__attribute__((noinline)) inline void _tile_dpbf16ps(int sums, int a, int b) {
  typedef uint32_t Pairs __attribute__((vector_size(64)));
  if (sums == a || sums == b || a == b) std::abort();
  __m512 *out = tile_registers[sums], *left = tile_registers[a], *right = tile_registers[b];
  for (int r = 0; r < 16; r++) {
    for (int k = 0; k < 16; k++) {
      const Pairs x = ((Pairs)left[r])[k] + Pairs{}, w = (Pairs)right[k];
      out[r] += (__m512)(x << 16) * (__m512)(w << 16);
      out[r] += (__m512)(x & 0xffff0000) * (__m512)(w & 0xffff0000);
    }
  }
}
