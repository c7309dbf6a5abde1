// The Arm version of round_to_int8 in kernels/quantize.h. It sums the codes after narrowing them, which takes a quarter
// of the additions. The Arm tiles have signed 4-bit codes, so they need no group starts.

inline int32_t round_to_int8(const float* x, int depth, float factor, int8_t* codes, int32_t* /*group_starts*/) {
  // FMLA overwrites its addend. Reloading the constant uses a load pipe, where a copy would use a vector pipe.
  static const volatile F32 kAddend = F32{} + kRoundingBias;
  int32x4_t row_sum = {};
  for (int offset = 0; offset < depth; offset += kBlock) {
    int8x16x4_t block_codes;
    EDGEINFER_UNROLL for (int i = 0; i < kBlock / kVectorBytes; ++i) {
      U32 rounded[4];
      EDGEINFER_UNROLL for (int j = 0; j < 4; ++j, x += kLanes) rounded[j] =
          (U32)fma(load<F32>(x), splat(factor), kAddend);
      block_codes.val[i] =
          (int8x16_t)narrow<I8>(narrow<I16>(rounded[0], rounded[1]), narrow<I16>(rounded[2], rounded[3]));
    }
    int16x8_t block_sum = {};
    EDGEINFER_UNROLL for (int i = 0; i < kBlock / kVectorBytes; ++i) {
      block_sum = vpadalq_s8(block_sum, block_codes.val[i]);
      store(codes + offset + i * kVectorBytes, block_codes.val[i]);
    }
    row_sum = vpadalq_s16(row_sum, block_sum);
  }
  return vaddvq_s32(row_sum);
}
