// Vector primitives common to the three Arm kernel sets.

// Selects the Arm versions of the epilogue, unpack_int4 and round_to_int8 in kernels/.
#define EDGEINFER_NEON_KERNELS

constexpr WeightLayout kLayout = {.strip = 16, .xor_mask_i8 = 0, .xor_mask_i4 = 0};

EDGEINFER_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
EDGEINFER_INLINE F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
EDGEINFER_INLINE F32 min(F32 a, F32 b) { return vminq_f32(a, b); }
EDGEINFER_INLINE U32 load_widened_u16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }

// NEON has no pairwise int16 dot product, so the two products have separate accumulators until reduce_pairs().
struct PairSum {
  int32x4_t low, high;
};
EDGEINFER_INLINE U32 reduce_pairs(PairSum sum) { return (U32)vpaddq_s32(sum.low, sum.high); }
EDGEINFER_INLINE PairSum dot(PairSum sum, U32 a, U32 b) {
  return {vmlal_s16(sum.low, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b)),
          vmlal_high_s16(sum.high, (int16x8_t)a, (int16x8_t)b)};
}

EDGEINFER_INLINE int8x16_t lookup_scales(uint8x16_t indices, int half, int8x16_t table) {
  return vqtbl1q_s8(table, half ? indices >> 4 : indices & 15);
}

// Converts blocks of a 4-bit strip to the equivalent int8 strip.
inline void unpack_int4(const uint8_t* from, int blocks, const GroupScales& scale_table, uint8_t* to) {
  constexpr int kLineBytes = kLayout.line_bytes(), kLineVectors = kLineBytes / kVectorBytes;
  const int8x16_t table = load<int8x16_t>(&scale_table);
  for (int block = 0; block < blocks; ++block) {
    const uint8x16_t indices = load<uint8x16_t>(from);
    from += kLayout.strip;
    EDGEINFER_UNROLL for (int half = 0; half < 2; ++half) {
      const int8x16_t strip_scales = lookup_scales(indices, half, table);
      int8x16_t scales[kLineVectors];  // each lane holds four copies of its output's scale
      EDGEINFER_UNROLL for (uint32_t v = 0; v < kLineVectors; ++v) {
        scales[v] = vqtbl1q_s8(strip_scales, (uint8x16_t)((U32{0, 1, 2, 3} + v * kLanes) * 0x01010101));
      }
      EDGEINFER_UNROLL for (int line = 0; line < kGroup / 8; ++line, from += kLineBytes, to += 2 * kLineBytes) {
        const int8x16x4_t codes = vld1q_s8_x4(reinterpret_cast<const int8_t*>(from));
        EDGEINFER_UNROLL for (int v = 0; v < kLineVectors; ++v) {
          store(to + v * kVectorBytes, vmulq_s8(vshrq_n_s8(vshlq_n_s8(codes.val[v], 4), 4), scales[v]));
        }
        EDGEINFER_UNROLL for (int v = 0; v < kLineVectors; ++v) {
          store(to + kLineBytes + v * kVectorBytes, vmulq_s8(vshrq_n_s8(codes.val[v], 4), scales[v]));
        }
      }
    }
  }
}

EDGEINFER_INLINE int32_t get_group_start(uint32_t) { return 0; }

// Initializes an accumulator with the sums of four outputs.
EDGEINFER_INLINE void load_accumulator(int32x4_t& sum, const int32_t* from) { sum = vld1q_s32(from); }
EDGEINFER_INLINE void load_accumulator(PairSum& sum, const int32_t* from) {
  const int32x4_t values = vld1q_s32(from);
  sum = {vzip1q_s32(values, int32x4_t{}), vzip2q_s32(values, int32x4_t{})};
}

// A compiler barrier: `sum` is computed before this point, and later loads are issued after it. Without it, compilers
// hoist the loads and products of a whole group and spill registers.
EDGEINFER_INLINE void pin_accumulator(int32x4_t& sum) { asm volatile("" : "+w"(sum) : : "memory"); }
EDGEINFER_INLINE void pin_accumulator(PairSum& sum) {
  pin_accumulator(sum.low);
  pin_accumulator(sum.high);
}
