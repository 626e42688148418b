// The kernels for AMX. A bfloat16 matmul rounds its input and runs in tile registers; all else is
// as in avx512bf16.cpp.
#include <immintrin.h>

#define BATON_LANES 16
#define BATON_ACCUMULATORS 24
#define BATON_MULTIPLY_ADD _mm512_fmadd_ps
#define BATON_DOT_PAIRS(a, b, c) _mm512_dpbf16_ps(c, (__m512bh)(a), (__m512bh)(b))
#define BATON_ROUND_PAIRS(first, second) (Words) _mm512_cvtne2ps_pbh(second, first)

#include "amx_tile.h"
#include "library.h"
