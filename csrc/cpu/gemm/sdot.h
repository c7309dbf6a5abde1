// The int8 dot product of neon_tiles.h, with the dot-product extension. SDOT multiplies four inputs by the four weights
// of each lane.

using Octet = int8x8_t;
EDGEINFER_INLINE Octet load_octet(const int8_t* from) { return vld1_s8(from); }

using ByteSum = int32x4_t;
EDGEINFER_INLINE U32 reduce_pairs(ByteSum sum) { return (U32)sum; }
EDGEINFER_INLINE ByteSum dot(ByteSum sum, int8x16_t first, int8x16_t second, Octet inputs) {
  return vdotq_lane_s32(vdotq_lane_s32(sum, first, inputs, 0), second, inputs, 1);
}
