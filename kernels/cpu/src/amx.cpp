// The kernels for AMX. Matmuls in bfloat16 and W8A8, and attention's two products, run in tile
// registers; all else is as in avx512bf16.cpp.
#define BATON_BF16
#include "avx512.h"
// These need the vector layer, and come before their first use.
#include "amx_tile.h"
#include "library.h"
