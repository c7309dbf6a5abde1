// For cores with the int8 matrix extension, such as Cortex-A710 and Neoverse V1.
#ifdef __aarch64__
#include <arm_neon.h>

#include "cpu/kernel_set.h"

EDGEINFER_BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm")
namespace edgeinfer::neon_i8mm {

constexpr int kLanes = 4;
#include "cpu/kernels/vectors.h"

constexpr char kName[] = "neon_i8mm";
constexpr Tuning kTuning = {.i8_rows = 6,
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

// SMMLA multiplies eight inputs of two rows by the weights of two outputs, twice the work of SDOT. The weights must
// first be interleaved into octets, which is worthwhile from four rows on. An odd last row is paired with itself.
template <int R, int kPrefetchLines>
  requires(R >= 4)
__attribute__((noinline)) void multiply_tile_i8(const Tile& tile) {
  constexpr int kPairs = ceil_div(R, 2);
  int32x4_t sums[kPairs][kTileVectors][2] = {};  // each is a 2 x 2 block, row-major
  const uint8_t *from = tile.weights, *prefetch_address = tile.prefetch_address;
  Strided<int8_t> inputs = tile.inputs;
  for (int group = 0; group < tile.groups; ++group, prefetch_address += tile.prefetch_step) {
    prefetch<kPrefetchLines>(prefetch_address);
    EDGEINFER_UNROLL for (int octet = 0; octet < kGroup / 8; ++octet, inputs.data += 8) {
      int8x16_t rows[kPairs];
      EDGEINFER_UNROLL for (int p = 0; p < kPairs; ++p) {
        rows[p] = vcombine_s8(load_octet(inputs[2 * p]), load_octet(inputs[2 * p + (2 * p + 1 < R)]));
      }
      EDGEINFER_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Quads quads = load_quads(from, octet, v);
        const int32x4x2_t weights = vzipq_s32((int32x4_t)quads.first, (int32x4_t)quads.second);
        EDGEINFER_UNROLL for (int i = 0; i < 2 * kPairs; ++i) {
          int32x4_t& sum = sums[i % kPairs][v][i / kPairs];
          sum = vmmlaq_s32(sum, rows[i % kPairs], (int8x16_t)weights.val[i / kPairs]);
        }
        EDGEINFER_UNROLL for (int i = 0; i < 2 * kPairs; ++i) pin_accumulator(sums[i % kPairs][v][i / kPairs]);
      }
    }
    from += kGroup * kLayout.strip;
  }
  store_sums<R>(tile, [&](int r, int v) {
    const int64x2_t left = (int64x2_t)sums[r / 2][v][0], right = (int64x2_t)sums[r / 2][v][1];
    return (U32)(r % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
  });
}

// The attention tile with SMMLA, for an even row count that amortizes the zipping of the table.
template <int R, int V>
  requires(R >= 4 && R % 2 == 0)
struct ByteTile<R, V> {
  static constexpr int kStepElements = 8, kElementBytes = 1;

  int32x4_t sums[R / 2][V][2] = {};  // each holds two columns of one row, then of the next row

  template <class Table>
  EDGEINFER_INLINE void accumulate(Strided<const int8_t> rows, int step_count, const Table& load_table) {
    for (size_t step = 0; step < static_cast<size_t>(step_count); ++step, rows.data += kStepElements) {
      int32x4x2_t columns[V];
      EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
        columns[v] = vzipq_s32((int32x4_t)load_table(2 * step, v), (int32x4_t)load_table(2 * step + 1, v));
      }
      EDGEINFER_UNROLL for (int pair = 0; pair < R / 2; ++pair) {
        const int8x16_t octets = vcombine_s8(load_octet(rows[2 * pair]), load_octet(rows[2 * pair + 1]));
        EDGEINFER_UNROLL for (int i = 0; i < 2 * V; ++i) {
          int32x4_t& sum = sums[pair][i / 2][i % 2];
          sum = vmmlaq_s32(sum, octets, (int8x16_t)columns[i / 2].val[i % 2]);
        }
        EDGEINFER_UNROLL for (int i = 0; i < 2 * V; ++i) pin_accumulator(sums[pair][i / 2][i % 2]);
      }
    }
  }

  EDGEINFER_INLINE I32 get_sum(int r, int v) const {
    const int64x2_t left = (int64x2_t)sums[r / 2][v][0], right = (int64x2_t)sums[r / 2][v][1];
    return (I32)(r % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
  }
};

#include "cpu/kernels/kernel_table.h"

}  // namespace edgeinfer::neon_i8mm
EDGEINFER_END_TARGET
#endif
