// Converts 4-bit weights to int8, for matmuls with enough rows to amortize the conversion.

constexpr int kStrip = kLayout.strip, kStripVectors = kStrip / kLanes;

#ifndef EDGEINFER_NEON_KERNELS  // gemm/neon.h has a version with byte multiplies
// Converts blocks of a 4-bit strip to the equivalent int8 strip.
inline void unpack_int4(const uint8_t* from, int blocks, const GroupScales& table, uint8_t* to) {
  constexpr int kLineBytes = kLayout.line_bytes();
  constexpr int kPrefetchLines = kGroup / 8;
  for (int group = 0; group < 2 * blocks; ++group, to += kGroup * kStrip) {
    const uint8_t* indices = from + group / 2 * kStrip * (kBlock / 2 + 1);
    const uint8_t* codes = indices + kStrip + group % 2 * kPrefetchLines * kLineBytes;
    EDGEINFER_UNROLL for (int v = 0; v < kStripVectors; ++v) {
      // One 16-bit multiply scales two unsigned codes. `bias` makes each byte its weight + 128, so no byte carries.
      const U32 scale = load_group_scales(indices + v * kLanes, group % 2, table);
      const U16 factor = (U16)((scale & 0xffff) | scale << 16), bias = (128 - 8 * factor) * 257;
      constexpr uint16_t kInputXorMask = (kLayout.xor_mask_i4 ^ 0x88) * 257;
      constexpr uint16_t kOutputXorMask = (kLayout.xor_mask_i8 ^ 0x80) * 257;
      EDGEINFER_UNROLL for (int line = 0; line < kPrefetchLines; ++line) {
        const U16 pairs = load<U16>(codes + line * kLineBytes + v * kVectorBytes) ^ kInputXorMask;
        uint8_t* quads = to + 2 * line * kLineBytes + v * kVectorBytes;
        store(quads, ((pairs & 0x0f0f) * factor + bias) ^ kOutputXorMask);
        store(quads + kLineBytes, ((pairs >> 4 & 0x0f0f) * factor + bias) ^ kOutputXorMask);
      }
    }
  }
}
#endif

// Converts the two planes of a kInt8Planes strip to the equivalent int8 strip.
inline void unpack_planes(const uint8_t* high, const uint8_t* low, int blocks, uint8_t* to) {
  constexpr int kLineBytes = kLayout.line_bytes();
  constexpr int kBlockBytes = kStrip * (kBlock / 2 + 1);
  // The concatenation of the two unsigned nibbles is the weight + 128.
  constexpr uint32_t kInputXorMask = (kLayout.xor_mask_i4 ^ 0x88) * 0x01010101u;
  constexpr uint32_t kOutputXorMask = (kLayout.xor_mask_i8 ^ 0x80) * 0x01010101u;
  for (int line = 0; line < blocks * kBlock / 8; ++line, to += 2 * kLineBytes) {
    const int offset = line / (kBlock / 8) * kBlockBytes + kStrip + line % (kBlock / 8) * kLineBytes;
    EDGEINFER_UNROLL for (int i = 0; i < kLineBytes; i += kVectorBytes) {
      const U32 upper = load<U32>(high + offset + i) ^ kInputXorMask,
                lower = load<U32>(low + offset + i) ^ kInputXorMask;
      store(to + i, ((upper << 4 & 0xf0f0f0f0) | (lower & 0x0f0f0f0f)) ^ kOutputXorMask);
      store(to + kLineBytes + i, ((upper & 0xf0f0f0f0) | (lower >> 4 & 0x0f0f0f0f)) ^ kOutputXorMask);
    }
  }
}
