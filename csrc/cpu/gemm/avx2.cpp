#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/kernel_set.h"

EDGEINFER_BEGIN_TARGET("prfchw,avx2,fma")
namespace edgeinfer::avx2 {

constexpr int kLanes = 8;
#include "cpu/kernels/vectors.h"

constexpr char kName[] = "avx2";
constexpr WeightLayout kLayout = {
    .strip = 16, .xor_mask_i8 = 0x80, .xor_mask_i4 = 0x88, .multi_stream = true, .extracts_outliers = true};
// The 4-bit tile is the faster one on AVX2, so weights are never unpacked. Zen 3 reads four long streams a third faster
// than one, and slows down with a longer prefetch distance.
constexpr Tuning kTuning = {.i8_rows = 4,
                            .i4_rows = 6,
                            .unpack_min_rows = kMaxSize,
                            .float_rows = 6,
                            .float_vectors = 2,
                            .pair_rows = 6,
                            .pair_vectors = 2,
                            .interleave_depth = 512,
                            .prefetch_distance = 384,
                            .inlier_rows = 6};

#include "cpu/gemm/ymm.h"

// A compiler barrier. Without it, compilers reassociate chains of integer additions into trees and spill registers.
template <class V>
EDGEINFER_INLINE V pin_register(V v) {
  asm volatile("" : "+x"(v));
  return v;
}

using PairSum = U32;
EDGEINFER_INLINE U32 reduce_pairs(U32 sum) { return sum; }
EDGEINFER_INLINE U32 dot(U32 sum, U32 a, U32 b) {
  return pin_register(sum + (U32)_mm256_madd_epi16((__m256i)a, (__m256i)b));
}

constexpr U32 kPairOfOnes = U32{} + 0x00010001;
constexpr int kLineBytes = kLayout.line_bytes(), kStrips = kLayout.stream_count();
static_assert(kLayout.multi_stream && kLineBytes == 2 * kVectorBytes);

// vpmaddubsw saturates at 32767. With the weight's sign moved to the input, it reaches at most 2 * 128 * 127.
template <int R, int kPrefetchLines>
__attribute__((noinline)) void multiply_tile_i8(const Tile& tile) {
  Accumulators<R, 2> sums(tile.accumulate ? tile.sums : nullptr);
  const uint8_t *from = tile.weights, *prefetch_address = tile.prefetch_address;
  Strided<int8_t> inputs = tile.inputs;
  for (int group = 0; group < tile.groups; ++group, prefetch_address += tile.prefetch_step) {
    prefetch<kPrefetchLines>(prefetch_address);
    EDGEINFER_UNROLL for (int quad = 0; quad < kGroup / 4; ++quad, inputs.data += 4, from += 2 * kVectorBytes) {
      const __m256i weights[2] = {load<__m256i>(from), load<__m256i>(from + kVectorBytes)};
      const __m256i magnitudes[2] = {_mm256_abs_epi8(weights[0]), _mm256_abs_epi8(weights[1])};
      EDGEINFER_UNROLL for (int r = 0; r < R; ++r) {
        const __m256i input = (__m256i)pin_register(broadcast(inputs[r]));
        EDGEINFER_UNROLL for (int v = 0; v < 2; ++v) {
          const __m256i pairs = _mm256_maddubs_epi16(magnitudes[v], _mm256_sign_epi8(input, weights[v]));
          sums.at[r][v] = dot(sums.at[r][v], (U32)pairs, kPairOfOnes);
        }
      }
    }
  }
  sums.store_to(tile.sums);
}

#include "cpu/gemm/avx2_outliers.h"

#include "cpu/gemm/avx2_panel.h"
#include "cpu/kernels/kernel_table.h"

}  // namespace edgeinfer::avx2
EDGEINFER_END_TARGET
#endif
