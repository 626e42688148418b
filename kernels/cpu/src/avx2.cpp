// The kernels for AVX2. Weights stay bfloat16 in memory and are widened in registers.
#include <immintrin.h>

#define BATON_LANES 8
// Of 16 registers, a tile also needs two for weights, one for an input and one for a mask.
#define BATON_ACCUMULATORS 10
#define BATON_MULTIPLY_ADD _mm256_fmadd_ps

#include "library.h"
