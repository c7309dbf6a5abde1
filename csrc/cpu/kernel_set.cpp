#include "cpu/kernel_set.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace edgeinfer {

#define EDGEINFER_DECLARE(name)   \
  namespace name {                \
  extern const KernelSet kernels; \
  }
EDGEINFER_DECLARE(generic)
EDGEINFER_DECLARE(avx2)
EDGEINFER_DECLARE(avx_vnni)
EDGEINFER_DECLARE(avx512_vnni)
EDGEINFER_DECLARE(neon)
EDGEINFER_DECLARE(neon_dot)
EDGEINFER_DECLARE(neon_i8mm)

namespace {

bool has_all_bits(uint64_t word, uint64_t bits) { return (word & bits) == bits; }

std::vector<const KernelSet*> detect_kernel_sets() {
  std::vector<const KernelSet*> sets = {&generic::kernels};
#if defined(__x86_64__)
  // __builtin_cpu_supports is not used, because it returns false for every feature in a cross-built wheel.
  struct CpuidLeaf {
    unsigned a = 0, b = 0, c = 0, d = 0;
    CpuidLeaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
  };
  const CpuidLeaf basic(1, 0), extended(7, 0), extended_subleaf(7, 1);
  if (!has_all_bits(basic.c, bit_OSXSAVE | bit_AVX | bit_FMA) || !has_all_bits(extended.b, bit_AVX2)) return sets;
  unsigned enabled_state, unused;  // XCR0: the register state that the operating system preserves
  asm("xgetbv" : "=a"(enabled_state), "=d"(unused) : "c"(0));
  constexpr unsigned kYmm = 0x6, kZmm = 0xe6, kAvxVnni = 1 << 4;
  if (!has_all_bits(enabled_state, kYmm)) return sets;
  sets.push_back(&avx2::kernels);
  if (extended.a >= 1 && has_all_bits(extended_subleaf.a, kAvxVnni)) sets.push_back(&avx_vnni::kernels);
  if (has_all_bits(enabled_state, kZmm) &&
      has_all_bits(extended.b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL) &&
      has_all_bits(extended.c, bit_AVX512VNNI)) {
    sets.push_back(&avx512_vnni::kernels);
  }
#elif defined(__aarch64__)
  // HWCAP_ASIMDDP and HWCAP2_I8MM, which old C libraries do not define. Linux reports only features common to all
  // cores.
  constexpr uint64_t kDotProduct = 1 << 20, kI8mm = 1 << 13;
  sets.push_back(&neon::kernels);
  if (!has_all_bits(getauxval(AT_HWCAP), kDotProduct)) return sets;
  sets.push_back(&neon_dot::kernels);
  if (has_all_bits(getauxval(AT_HWCAP2), kI8mm)) sets.push_back(&neon_i8mm::kernels);
#endif
  return sets;
}

}  // namespace

const std::vector<const KernelSet*>& get_supported_kernel_sets() {
  static const std::vector<const KernelSet*> sets = detect_kernel_sets();
  return sets;
}

}  // namespace edgeinfer
