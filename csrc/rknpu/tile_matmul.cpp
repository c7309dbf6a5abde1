// CPU matmul kernels for weights in the NPU's layout: with dot-product instructions (RK3588), with baseline NEON
// (RK3576), and for tests on other architectures.
#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include <string_view>

#include "rknpu/layout.h"

namespace edgeinfer::rknpu {
namespace {

// One output's 32 weights in a tile, or the 32 inputs that they multiply.
struct Int8x32 {
  using Int8x16 = int8_t __attribute__((vector_size(16)));
  Int8x16 first, second;

  Int8x32() = default;
  explicit Int8x32(const int8_t* source) {
    std::memcpy(&first, source, 16);
    std::memcpy(&second, source + 16, 16);
  }
};

using Accumulator = int32_t __attribute__((vector_size(16)));

#ifdef __aarch64__
EDGEINFER_INLINE int32_t sum_lanes(Accumulator sum) { return vaddvq_s32((int32x4_t)sum); }
// A compiler barrier. Without it, compilers hoist the loads of a whole tile and spill registers.
EDGEINFER_INLINE void prevent_reordering(Accumulator& sum) { asm volatile("" : "+w"(sum) : : "memory"); }
#else
EDGEINFER_INLINE int32_t sum_lanes(Accumulator sum) { return sum[0] + sum[1] + sum[2] + sum[3]; }
EDGEINFER_INLINE void prevent_reordering(Accumulator&) {}
#endif

namespace baseline {

EDGEINFER_INLINE Accumulator accumulate_dot(Accumulator sum, const Int8x32& a, const Int8x32& b) {
#if defined(__aarch64__)
  // The sum of two products fits int16, because no input is -128.
  const int8x16_t a0 = (int8x16_t)a.first, a1 = (int8x16_t)a.second, b0 = (int8x16_t)b.first, b1 = (int8x16_t)b.second;
  const int16x8_t low = vmlal_s8(vmull_s8(vget_low_s8(a0), vget_low_s8(b0)), vget_low_s8(a1), vget_low_s8(b1));
  return (Accumulator)vpadalq_s16(vpadalq_s16((int32x4_t)sum, low), vmlal_high_s8(vmull_high_s8(a0, b0), a1, b1));
#elif defined(__SSE2__)
  auto widen_odd = [](auto bytes) { return _mm_srai_epi16((__m128i)bytes, 8); };
  auto widen_even = [&](auto bytes) { return widen_odd(_mm_slli_epi16((__m128i)bytes, 8)); };
  auto dot_16 = [&](auto x, auto y) {
    return (Accumulator)_mm_madd_epi16(widen_odd(x), widen_odd(y)) +
           (Accumulator)_mm_madd_epi16(widen_even(x), widen_even(y));
  };
  return sum + dot_16(a.first, b.first) + dot_16(a.second, b.second);
#else
  for (int i = 0; i < 16; ++i) sum[0] += a.first[i] * b.first[i] + a.second[i] * b.second[i];
  return sum;
#endif
}

#include "rknpu/tile_matmul_loops.h"

}  // namespace baseline

#ifdef __aarch64__
EDGEINFER_BEGIN_TARGET("arch=armv8.2-a+dotprod")
namespace dot_product {

EDGEINFER_INLINE Accumulator accumulate_dot(Accumulator sum, const Int8x32& a, const Int8x32& b) {
  const int32x4_t first = vdotq_s32((int32x4_t)sum, (int8x16_t)a.first, (int8x16_t)b.first);
  return (Accumulator)vdotq_s32(first, (int8x16_t)a.second, (int8x16_t)b.second);
}

#include "rknpu/tile_matmul_loops.h"

}  // namespace dot_product
EDGEINFER_END_TARGET
#endif

}  // namespace

TileMatmul select_tile_matmul([[maybe_unused]] const KernelSet& kernels) {
#ifdef __aarch64__
  if (std::string_view(kernels.name).starts_with("neon_")) return dot_product::multiply_tiles;
#endif
  return baseline::multiply_tiles;
}

}  // namespace edgeinfer::rknpu
