// Vector primitives common to the two 256-bit x86 kernel sets.

EDGEINFER_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
EDGEINFER_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
EDGEINFER_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
EDGEINFER_INLINE U32 load_widened_u16(const void* from) { return (U32)_mm256_cvtepu16_epi32(load<__m128i>(from)); }

EDGEINFER_INLINE U32 load_group_scales(const uint8_t* indices, int half, const GroupScales& table) {
  const __m128i nibbles = _mm_cvtsi64_si128(load<uint64_t>(indices) >> 4 * half & 0x0f0f0f0f0f0f0f0f);
  return (U32)_mm256_cvtepi8_epi32(_mm_shuffle_epi8(load<__m128i>(&table), nibbles));
}
