// The portable kernel set: 128-bit vectors (SSE2 on x86-64), with int8 products computed as int16 pairs.
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "cpu/kernel_set.h"

namespace edgeinfer::generic {

constexpr int kLanes = 4;
#include "cpu/kernels/vectors.h"

constexpr char kName[] = "generic";
constexpr WeightLayout kLayout = {.strip = 16, .xor_mask_i8 = 0, .xor_mask_i4 = 0};
constexpr Tuning kTuning = {.i8_rows = 2,
                            .i4_rows = 2,
                            .unpack_min_rows = 7,
                            .float_rows = 2,
                            .float_vectors = 4,
                            .pair_rows = 2,
                            .pair_vectors = 4};

EDGEINFER_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

using PairSum = U32;
EDGEINFER_INLINE U32 reduce_pairs(U32 sum) { return sum; }
EDGEINFER_INLINE U32 dot(U32 sum, U32 a, U32 b) {
#ifdef __SSE2__
  return sum + (U32)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return sum + (U32)(((I32)(a << 16) >> 16) * ((I32)(b << 16) >> 16)) + (U32)(((I32)a >> 16) * ((I32)b >> 16));
#endif
}

EDGEINFER_INLINE U32 load_widened_u16(const void* from) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Halves>(from), U32);
}

EDGEINFER_INLINE U32 load_group_scales(const uint8_t* indices, int half, const GroupScales& table) {
  I32 scales = {};
  EDGEINFER_UNROLL for (int i = 0; i < kLanes; ++i) scales[i] = table[indices[i] >> 4 * half & 15];
  return (U32)scales;
}

EDGEINFER_INLINE int32_t get_group_start(uint32_t) { return 0; }

// Sign-extends the kBits-wide field at `bit_offset` of each 16-bit half.
template <int kBits>
EDGEINFER_INLINE U32 extract_field(U32 v, int bit_offset) {
  return (U32)((I16)((U16)v << (16 - kBits - bit_offset)) >> (16 - kBits));
}

// Accumulates four inputs of each row times the kBits-wide weights at `bit_offset` of each byte.
template <int kBits, int R>
EDGEINFER_INLINE void dot_quads(U32 (&sums)[R][4], const uint8_t* weights, int bit_offset, Strided<int8_t> inputs) {
  EDGEINFER_UNROLL for (int byte = 0; byte < 2; ++byte) {
    EDGEINFER_UNROLL for (int i = 0; i < 4 * R; ++i) {
      const U32 pairs = extract_field<kBits>(load<U32>(weights + i / R * kVectorBytes), bit_offset + 8 * byte);
      sums[i % R][i / R] = dot(sums[i % R][i / R], pairs, extract_field<8>(broadcast(inputs[i % R]), 8 * byte));
    }
  }
}

template <int R, int kPrefetchLines>
void multiply_tile_i8(const Tile& tile) {
  Accumulators<R, 4> sums(tile.accumulate ? tile.sums : nullptr);
  for (int k = 0; k < tile.groups * kGroup; k += 4) {
    if (k % kGroup == 0) prefetch<kPrefetchLines>(tile.prefetch_address + k / kGroup * tile.prefetch_step);
    dot_quads<8>(sums.at, tile.weights + k * kLayout.strip, 0, tile.inputs.from(0, k));
  }
  sums.store_to(tile.sums);
}

template <int R, int kPrefetchLines>
void multiply_tile_i4(const Tile& tile) {
  Accumulators<R, 4> totals(tile.accumulate ? tile.sums : nullptr);
  const uint8_t *from = tile.weights, *indices = nullptr;
  for (int group = 0; group < tile.groups; ++group) {
    prefetch<kPrefetchLines>(tile.prefetch_address + group * tile.prefetch_step);
    if (group % 2 == 0) indices = std::exchange(from, from + kLayout.strip);
    U32 sums[R][4] = {};
    for (int k = group * kGroup; k < (group + 1) * kGroup; k += 8, from += 4 * kVectorBytes) {
      dot_quads<4>(sums, from, 0, tile.inputs.from(0, k));
      dot_quads<4>(sums, from, 4, tile.inputs.from(0, k + 4));
    }
    // A group's sum fits int16.
    EDGEINFER_UNROLL for (int i = 0; i < 4 * R; ++i) {
      const U32 scales = load_group_scales(indices + i / R * kLanes, group % 2, *tile.scales) & 0xffff;
      totals.at[i % R][i / R] = dot(totals.at[i % R][i / R], sums[i % R][i / R], scales);
    }
  }
  totals.store_to(tile.sums);
}

#include "cpu/kernels/kernel_table.h"

}  // namespace edgeinfer::generic
