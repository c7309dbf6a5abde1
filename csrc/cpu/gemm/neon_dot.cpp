// For cores with the dot-product extension, such as Cortex-A55 and A76.
#ifdef __aarch64__
#include <arm_neon.h>

#include "cpu/kernel_set.h"

EDGEINFER_BEGIN_TARGET("arch=armv8.2-a+dotprod")
namespace edgeinfer::neon_dot {

constexpr int kLanes = 4;
#include "cpu/kernels/vectors.h"

constexpr char kName[] = "neon_dot";
constexpr Tuning kTuning = {.i8_rows = 5,
                            .i4_rows = 2,
                            .unpack_min_rows = 5,
                            .float_rows = 4,
                            .float_vectors = 4,
                            .pair_rows = 6,
                            .pair_vectors = 2,
                            .byte_tile_for_keys = true,
                            .byte_tile_for_values = true};

#include "cpu/gemm/neon.h"
#include "cpu/gemm/sdot.h"

#include "cpu/gemm/neon_tiles.h"

#include "cpu/gemm/neon_byte_tile.h"
#include "cpu/kernels/kernel_table.h"

}  // namespace edgeinfer::neon_dot
EDGEINFER_END_TARGET
#endif
