// For ARMv8.0, such as Cortex-A53 and A72.
#ifdef __aarch64__
#include <arm_neon.h>

#include "cpu/kernel_set.h"

namespace edgeinfer::neon {

constexpr int kLanes = 4;
#include "cpu/kernels/vectors.h"

constexpr char kName[] = "neon";
constexpr Tuning kTuning = {.i8_rows = 2,
                            .i4_rows = 1,
                            .unpack_min_rows = 3,
                            .float_rows = 4,
                            .float_vectors = 4,
                            .pair_rows = 6,
                            .pair_vectors = 2,
                            .byte_tile_for_keys = true};

#include "cpu/gemm/neon.h"

// Eight inputs, with each group of four broadcast to every lane.
struct Octet {
  int8x16_t first, second;
};
EDGEINFER_INLINE Octet load_octet(const int8_t* from) {
  return {(int8x16_t)broadcast(from), (int8x16_t)broadcast(from + 4)};
}

// Each output has two lanes. Pairs of products are first summed in int16, where they reach at most 2 * 128 * 127.
using ByteSum = PairSum;
EDGEINFER_INLINE ByteSum dot(ByteSum sum, int8x16_t first, int8x16_t second, Octet inputs) {
  const int16x8_t low = vmull_s8(vget_low_s8(first), vget_low_s8(inputs.first));
  const int16x8_t high = vmull_high_s8(first, inputs.first);
  return {vpadalq_s16(sum.low, vmlal_s8(low, vget_low_s8(second), vget_low_s8(inputs.second))),
          vpadalq_s16(sum.high, vmlal_high_s8(high, second, inputs.second))};
}

#include "cpu/gemm/neon_tiles.h"

#include "cpu/gemm/neon_byte_tile.h"
#include "cpu/kernels/kernel_table.h"

}  // namespace edgeinfer::neon
#endif
