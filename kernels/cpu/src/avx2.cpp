// The kernels for AVX2. Weights stay bfloat16 in memory and are widened in registers.
#include <immintrin.h>

#define BATON_LANES 8
#define BATON_ACCUMULATORS 12
#define BATON_MULTIPLY_ADD _mm256_fmadd_ps

#include "library.h"
