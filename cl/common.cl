// The prelude of every kernel, after params.h. The host defines
//   GROUP    work-items in a group: a power of two, and 1 on a CPU
//   VECTOR   floats per work-item vector: 4, or 16 on a CPU
// No result depends on GROUP, on the rest of the step, or on which variant of a kernel ran. So each fused multiply-add
// is written out, and the order of a float sum follows from the model's sizes alone.
#pragma OPENCL FP_CONTRACT OFF

// vec_type_hint stops a CPU driver from vectorizing again across work-items, which can take minutes.
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1), vec_type_hint(VEC(float)))) void
#if GROUP > 1 && defined(POCL_DEVICE_ADDRESS_BITS) && (defined(__x86_64__) || defined(__aarch64__))
// GPU work-group sizes run on a CPU only in tests, where noinline halves the build time. The functions are not static,
// because PoCL would then share their local memory between work-groups.
#define INLINE __attribute__((noinline))
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#endif
#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define VEC(name) JOIN(name, VECTOR)

#define LOCAL_ID ((int)get_local_id(0))
// Distributes `count` tasks over the work-group.
#define GROUP_FOR(task, count) for (int task = LOCAL_ID; task < (count); task += GROUP)
#if GROUP > 1
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#else
#define SYNC()
#endif

#ifdef NVIDIA
#define PREFETCH(address) __asm__ volatile("prefetch.global.L1 [%0];" ::"l"(address))
#elif defined(__x86_64__) || defined(__aarch64__)
#define PREFETCH(address) __builtin_prefetch((const void*)(size_t)(address))
#else
#define PREFETCH(address)
#endif

typedef VEC(float) Floats;
typedef VEC(int) Ints;
typedef VEC(uint) Words;
#define AS_FLOATS VEC(as_float)
#define AS_INTS VEC(as_int)
#if VECTOR == 4
#define LANES ((Ints)(0, 1, 2, 3))
#else
#define LANES ((Ints)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))
#endif
#define STRIP_ITEMS (STRIP / VECTOR)  // work-items per strip

#define LOG2_E 1.44269504f
// Adding this to a small float leaves the nearest integer in the low bits.
#define ROUNDING_BIAS 12582912.0f

INLINE int round_up(int value, int multiple) { return (value + multiple - 1) / multiple * multiple; }

INLINE global float* get_row(global float* arena, View view, int row) {
  return arena + (uint)(view.offset + (uint)row * view.stride);
}

#define TABLE(Type, offset) ((global const Type*)(arena + (offset)))

// Partial vectors use these two functions. Inlining them would multiply the kernels' size and build time.
__attribute__((noinline)) Floats load_lanes(global const float* from, int count) {
  float lanes[VECTOR];
  UNROLL for (int i = 0; i < VECTOR; ++i) lanes[i] = i < count ? from[i] : 0;
  return VEC(vload)(0, lanes);
}

__attribute__((noinline)) void store_lanes(global float* to, Floats v, int count) {
  float lanes[VECTOR];
  VEC(vstore)(v, 0, lanes);
  UNROLL for (int i = 0; i < VECTOR; ++i) {
    if (i < count) to[i] = lanes[i];
  }
}

// A GPU's four-float loads and stores need a 16-byte aligned address.
#define IS_FULL_VECTOR(address, count) ((count) >= VECTOR && (GROUP == 1 || (size_t)(address) % 16 == 0))

// Lanes from `count` on read as zero, and are not written.
INLINE Floats load(global const float* from, int count) {
  if (!IS_FULL_VECTOR(from, count)) return load_lanes(from, count);
#if GROUP == 1
  return vload16(0, from);
#elif VECTOR == 4
  return *(global const float4*)from;
#else
  global const float4* quads = (global const float4*)from;
  return (Floats)(quads[0], quads[1], quads[2], quads[3]);
#endif
}

INLINE void store(global float* to, Floats v, int count) {
  if (!IS_FULL_VECTOR(to, count)) {
    store_lanes(to, v, count);
    return;
  }
#if GROUP == 1
  vstore16(v, 0, to);
#elif VECTOR == 4
  *(global float4*)to = v;
#else
  global float4* quads = (global float4*)to;
  quads[0] = v.lo.lo, quads[1] = v.lo.hi, quads[2] = v.hi.lo, quads[3] = v.hi.hi;
#endif
}

// Defines a reduction of a vector's lanes, as a fixed tree.
#define DEFINE_REDUCTION(name, Type, combine) \
  INLINE Type name(JOIN(Type, 16) v) {        \
    JOIN(Type, 8) a = combine(v.lo, v.hi);    \
    JOIN(Type, 4) b = combine(a.lo, a.hi);    \
    JOIN(Type, 2) c = combine(b.lo, b.hi);    \
    return combine(c.x, c.y);                 \
  }
#define ADD_VALUES(a, b) ((a) + (b))
#define MAX_VALUE(a, b) ((a) > (b) ? (a) : (b))
DEFINE_REDUCTION(reduce_sum, float, ADD_VALUES)
DEFINE_REDUCTION(reduce_max, float, MAX_VALUE)
DEFINE_REDUCTION(reduce_max_int, int, MAX_VALUE)

// 2^x for x <= 127, with a relative error below 2e-7, and exactly 0 for x <= -127. NaN propagates. The drivers' exp2
// results differ from one another, and some are not vectorized.
#define DEFINE_EXP2(name, Type, as_floats, as_words)                                             \
  INLINE Type name(Type x) {                                                                     \
    x = x < -127.0f ? (Type)(-127.0f) : x;                                                       \
    const Type rounded = x + (ROUNDING_BIAS + 127), f = x - (rounded - (ROUNDING_BIAS + 127));   \
    Type p = fma(fma((Type)(0.0013264727f), f, (Type)(0.0096715129f)), f, (Type)(0.055507336f)); \
    p = fma(fma(p, f, (Type)(0.24022242f)), f, (Type)(0.69314698f));                             \
    return fma(p, f, (Type)(1.0f)) * as_floats(as_words(rounded) << 23);                         \
  }
DEFINE_EXP2(exp2_scalar, float, as_float, as_uint)
DEFINE_EXP2(exp2_vector, Floats, AS_FLOATS, VEC(as_uint))
DEFINE_EXP2(exp2_float16, float16, as_float16, as_uint16)

// x * sigmoid(y)
INLINE Floats multiply_sigmoid(Floats x, Floats y) {
  const Floats exponent = y * -LOG2_E;
  return x / (1.0f + exp2_vector(exponent > 100.0f ? (Floats)(100.0f) : exponent));
}

// The standard normal CDF, within 1e-7 (Abramowitz and Stegun 26.2.17).
INLINE Floats normal_cdf(Floats x) {
  const Floats t = 1.0f / (1.0f + 0.2316419f * fabs(x));
  const Floats series =
      t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  const Floats tail = exp2_vector(x * x * (-LOG2_E / 2)) * series * 0.39894228f;
  return x < 0.0f ? tail : 1.0f - tail;
}

INLINE Floats apply_activation(int function, Floats x) {
  if (function == GELU) return x * normal_cdf(x);
  const float slope = 1.59576912f;  // 2 * sqrt(2 / pi)
  Floats y = x;
  if (function == GELU_TANH) y = x * fma(x * x, (Floats)(slope * 0.044715f), (Floats)(slope));
  if (function == QUICK_GELU) y = x * 1.702f;
  return multiply_sigmoid(function == SIGMOID ? (Floats)(1.0f) : x, y);
}

// One K/V head of one page: keys [depth][PAGE], values [PAGE][depth], key scales [PAGE], value scales [PAGE]. Unless
// KV_FLOAT32, an element is a 16-bit integer plus KV_ZERO_POINT.
#ifdef KV_FLOAT32
#if KV_FLOAT32
#define KV_TYPE float
#else
#define KV_TYPE ushort
#endif
#define KV_ZERO_POINT 32768

typedef struct {
  global KV_TYPE *keys, *values;
  global float *key_scales, *value_scales;
} KVHead;

INLINE KVHead get_kv_head(global KV_TYPE* cache, int page, int heads, int head, int depth) {
  KVHead h;
  h.keys = cache + ((size_t)page * heads + head) * (2 * PAGE * (depth + sizeof(float) / sizeof(KV_TYPE)));
  h.values = h.keys + PAGE * depth;
  h.key_scales = (global float*)(h.values + PAGE * depth);
  h.value_scales = h.key_scales + PAGE;
  return h;
}
#endif
