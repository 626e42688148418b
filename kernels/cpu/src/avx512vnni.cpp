// The kernels for AVX-512 without BF16. Weights stay bfloat16 and are widened in registers.

// Widening shares its ports with the multiplies, and needs registers. Eight rows of two panels
// widen less for each product than six of four, and keep their sums off the stack.
#define BATON_TILE_ROWS 8

#include "avx512.h"
#include "library.h"
