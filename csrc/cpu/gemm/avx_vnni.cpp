#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/kernel_set.h"

EDGEINFER_BEGIN_TARGET("prfchw,avx2,fma,avxvnni")
namespace edgeinfer::avx_vnni {

constexpr int kLanes = 8;
#include "cpu/kernels/vectors.h"

constexpr char kName[] = "avx_vnni";
constexpr WeightLayout kLayout = {.strip = 16, .xor_mask_i8 = 0x80, .xor_mask_i4 = 0x88};
constexpr Tuning kTuning = {.i8_rows = 6,
                            .i4_rows = 6,
                            .unpack_min_rows = 19,
                            .float_rows = 6,
                            .float_vectors = 2,
                            .pair_rows = 6,
                            .pair_vectors = 2};

#define EDGEINFER_VNNI "%{vex%} "
#define EDGEINFER_REGISTER "x"
#include "cpu/gemm/ymm.h"

#include "cpu/gemm/vnni.h"
#include "cpu/kernels/kernel_table.h"

}  // namespace edgeinfer::avx_vnni
EDGEINFER_END_TARGET
#endif
