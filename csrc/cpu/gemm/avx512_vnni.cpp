#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/kernel_set.h"

EDGEINFER_BEGIN_TARGET("prfchw,avx2,fma,avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")
namespace edgeinfer::avx512_vnni {

constexpr int kLanes = 16;
#include "cpu/kernels/vectors.h"

constexpr char kName[] = "avx512_vnni";
constexpr WeightLayout kLayout = {.strip = 64, .xor_mask_i8 = 0x80, .xor_mask_i4 = 0x88};
constexpr Tuning kTuning = {.i8_rows = 6,
                            .i4_rows = 6,
                            .unpack_min_rows = 9,
                            .float_rows = 6,
                            .float_vectors = 4,
                            .pair_rows = 6,
                            .pair_vectors = 4};

// The masked intrinsics compile to the same instructions. The unmasked ones cause a false warning in GCC 12.
constexpr __mmask16 kAllLanes = 0xffff;

EDGEINFER_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
EDGEINFER_INLINE F32 max(F32 a, F32 b) { return _mm512_maskz_max_ps(kAllLanes, a, b); }
EDGEINFER_INLINE F32 min(F32 a, F32 b) { return _mm512_maskz_min_ps(kAllLanes, a, b); }
EDGEINFER_INLINE F32 load(const float* from, int count) {
  return count == kLanes ? load<F32>(from) : (F32)_mm512_maskz_loadu_ps((1 << count) - 1, from);
}
EDGEINFER_INLINE void store(float* to, F32 v, int count) {
  count == kLanes ? store(to, v) : _mm512_mask_storeu_ps(to, (1 << count) - 1, v);
}
EDGEINFER_INLINE U32 load_widened_u16(const void* from) {
  return (U32)_mm512_maskz_cvtepu16_epi32(kAllLanes, load<__m256i>(from));
}

EDGEINFER_INLINE U32 load_group_scales(const uint8_t* indices, int half, const GroupScales& table) {
  const U32 nibbles = (U32)_mm512_maskz_cvtepu8_epi32(kAllLanes, load<__m128i>(indices)) >> 4 * half;
  const __m512i scales = _mm512_maskz_cvtepi8_epi32(kAllLanes, load<__m128i>(&table));
  return (U32)_mm512_maskz_permutexvar_epi32(kAllLanes, (__m512i)nibbles, scales);
}

#define EDGEINFER_VNNI ""
#define EDGEINFER_REGISTER "v"
#include "cpu/gemm/vnni.h"
#include "cpu/kernels/kernel_table.h"

}  // namespace edgeinfer::avx512_vnni
EDGEINFER_END_TARGET
#endif
