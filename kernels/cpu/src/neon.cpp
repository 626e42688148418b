// The kernels for 64-bit Arm. Weights stay bfloat16 in memory and are widened in registers.
#include <arm_neon.h>

#define BATON_LANES 4
// Of 32 registers, a tile also needs four for weights, four for their words, an input and a mask.
#define BATON_ACCUMULATORS 20
#define BATON_MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)

#include "library.h"
