// add_dots(sums, weights, inputs) adds to each lane the dot product of its four signed bytes with those of `inputs`.
// The host selects the instruction, and validates it in a self-test.

#if defined(DOT_ARM)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#elif defined(DOT_ARM_ACCUMULATE)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_accumulate_int8 : enable
#elif defined(DOT_QUALCOMM)
#pragma OPENCL EXTENSION cl_qcom_dot_product8 : enable
#endif

INLINE int add_dot(int sum, uint weights, uint inputs) {
#if defined(DOT_DP4A) || defined(DOT_MMA)
  __asm__("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(weights), "r"(inputs));
  return sum;
#elif defined(DOT_KHRONOS)
  return sum + dot_4x8packed_ss_int(weights, inputs);
#elif defined(DOT_ARM)
  return sum + arm_dot(as_char4(weights), as_char4(inputs));
#elif defined(DOT_ARM_ACCUMULATE)
  return arm_dot_acc(as_char4(weights), as_char4(inputs), sum);
#elif defined(DOT_QUALCOMM)  // its second operand is unsigned
  return qcom_dot8_acc(inputs, weights ^ 0x80808080u, sum - qcom_dot8_acc(inputs, 0x80808080u, 0));
#else
  const int4 products = convert_int4(as_char4(weights)) * convert_int4(as_char4(inputs));
  return sum + products.x + products.y + products.z + products.w;
#endif
}

#if VECTOR == 4

INLINE Ints add_dots(Ints sums, Words weights, uint inputs) {
  return (Ints)(add_dot(sums.x, weights.x, inputs), add_dot(sums.y, weights.y, inputs),
                add_dot(sums.z, weights.z, inputs), add_dot(sums.w, weights.w, inputs));
}

#elif defined(__AVX2__)  // a CPU driver whose compiler is clang: the even bytes as 16-bit pairs, then the odd ones

#ifdef __AVX512BW__
typedef short Pairs __attribute__((vector_size(64)));
#define EACH_HALF(dots, weights) dots(weights)
#define MULTIPLY_PAIRS(a, b) as_int16(__builtin_ia32_pmaddwd512(a, b))
typedef int16 Dots;
typedef uint16 Quads;
#else
typedef short Pairs __attribute__((vector_size(32)));
#define EACH_HALF(dots, weights) (Ints)(dots(weights.lo), dots(weights.hi))
#define MULTIPLY_PAIRS(a, b) as_int8(__builtin_ia32_pmaddwd256(a, b))
typedef int8 Dots;
typedef uint8 Quads;
#endif

INLINE Dots pair_dots(Quads weights, Quads inputs) {
  const Pairs w = __builtin_astype(weights, Pairs), x = __builtin_astype(inputs, Pairs);
  return MULTIPLY_PAIRS(w << 8 >> 8, x << 8 >> 8) + MULTIPLY_PAIRS(w >> 8, x >> 8);
}

INLINE Ints add_dots(Ints sums, Words weights, uint inputs) {
#define DOTS(quads) pair_dots(quads, (Quads)(inputs))
  return sums + EACH_HALF(DOTS, weights);
}

#else

INLINE Ints add_dots(Ints sums, Words weights, uint inputs) {
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sums += (AS_INTS(weights << shift) >> 24) * (as_int(inputs << shift) >> 24);
  }
  return sums;
}

#endif
