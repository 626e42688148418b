// The kernels for any processor, on the 128-bit vectors that all of them have.
#define BATON_LANES 4
#define BATON_ACCUMULATORS 12
#define BATON_MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))

#include "library.h"

// Only this library is safe to call everywhere, so it answers for the others.
BATON_EXPORT int64_t baton_runs_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("bmi2");
#else
  return 0;
#endif
}

BATON_EXPORT int64_t baton_runs_avx512bf16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
#else
  return 0;
#endif
}
