// Vector math built on vectors.h. Every function propagates NaN, so that a numerical fault reaches the logits.

constexpr float kLog2E = 1.44269504f;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
// Adding this constant (1.5 * 2^23) to a small float leaves the nearest integer in the low mantissa bits.
constexpr float kRoundingBias = 12582912.0f;

// Calls body(std::integral_constant<int, count>) for a count from 1 to kMaxCount.
template <int kMaxCount, class Body>
EDGEINFER_INLINE void dispatch_constant(int count, const Body& body) {
  if constexpr (kMaxCount > 1) {
    if (count < kMaxCount) return dispatch_constant<kMaxCount - 1>(count, body);
  }
  body(std::integral_constant<int, kMaxCount>{});
}

// Partial loads and stores: lanes from `count` on read as zero and are not written. An instruction set may overload
// both for an int count.
template <class Count>
EDGEINFER_INLINE F32 load(const float* from, Count count) {
  if (count == kLanes) return load<F32>(from);
  F32 v = {};
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}

template <class Count>
EDGEINFER_INLINE void store(float* to, F32 v, Count count) {
  if (count == kLanes) return store(to, v);
  const F32 copy = v;
  std::memcpy(to, &copy, count * sizeof(float));
}

// Calls body(index, count) for each vector of `size` values. `count` is a compile-time constant except in the tail.
template <class Body>
EDGEINFER_INLINE void for_each_vector(int size, const Body& body) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, std::integral_constant<int, kLanes>{});
  if (i < size) body(i, size - i);
}

// Prefetches rows written by an earlier stage, which may be in another core's cache or in DRAM.
template <bool kForWrite>
EDGEINFER_INLINE void prefetch_rows(Rows rows, int count, int width) {
  for (int row = 0; row < count; ++row) {
    for (int i = 0; i < width; i += kCacheLine / sizeof(float)) __builtin_prefetch(rows[row] + i, kForWrite);
  }
}

constexpr int kRowPrefetchDistance = 1024;  // in floats, for the first pass over such a row

// Lane i of the result is lane (i * kStride ^ kXorMask) of the concatenation of a and b.
template <int kStride, int kXorMask, class V, size_t... kIndex>
EDGEINFER_INLINE V shuffle(V a, V b, std::index_sequence<kIndex...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kIndex * kStride ^ kXorMask)...);
#else
  return __builtin_shuffle(a, b, V{(kIndex * kStride ^ kXorMask)...});
#endif
}

template <int kDistance, class V>
EDGEINFER_INLINE V swap_lanes(V v) {
  return (V)shuffle<1, kDistance>((I32)v, (I32)v, std::make_index_sequence<kLanes>{});
}

// Truncates each lane of a, then of b, to its low half.
template <class Narrow, class V>
EDGEINFER_INLINE Narrow narrow(V a, V b) {
  return shuffle<2, 0>((Narrow)a, (Narrow)b, std::make_index_sequence<sizeof(Narrow) / sizeof(Narrow{}[0])>{});
}

template <size_t... kIndex>
EDGEINFER_INLINE I32 get_lane_indices(std::index_sequence<kIndex...>) {
  return I32{kIndex...};
}
EDGEINFER_INLINE I32 get_lane_indices() { return get_lane_indices(std::make_index_sequence<kLanes>{}); }

// Returns b or NaN if either operand is NaN. An instruction set may overload these for floats.
template <class V>
EDGEINFER_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
EDGEINFER_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <int kDistance = kLanes / 2, class V>
EDGEINFER_INLINE auto reduce_sum(V v) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    return reduce_sum<kDistance / 2>(v + swap_lanes<kDistance>(v));
  }
}

template <int kDistance = kLanes / 2, class V>
EDGEINFER_INLINE auto reduce_max(V v) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    return reduce_max<kDistance / 2>(max(v, swap_lanes<kDistance>(v)));
  }
}

EDGEINFER_INLINE F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }

// Returns the bits of |v|. Compared as integers they have the order of the magnitudes, with NaN above infinity.
EDGEINFER_INLINE I32 get_magnitude_bits(F32 v) { return (I32)v & 0x7fffffff; }
EDGEINFER_INLINE float reduce_max_magnitude(I32 magnitudes) {
  return __builtin_bit_cast(float, reduce_max(magnitudes));
}

// Returns target / size, or 0 if `size` is negligible.
EDGEINFER_INLINE float get_scale_factor(float target, float size) { return size < 1e-30f ? 0 : target / size; }

constexpr float kMinExponent = -127, kMaxSigmoidExponent = 100;
// Like kRoundingBias, but the low bits also include the exponent bias of float32.
constexpr float kExponentRoundingBias = kRoundingBias + 127;
// A minimax fit of (2^f - 1) / f, highest degree first.
constexpr float kExp2Coefficients[] = {0.0013264727f, 0.0096715129f, 0.055507336f, 0.24022242f, 0.69314698f};

// Returns 2^x for x < 128, with a relative error of 2e-7, or 1e-4 if kLowPrecision. Exactly 0 for x <= -127.
template <bool kLowPrecision = false>
EDGEINFER_INLINE F32 exp2(F32 x) {
  x = max(splat(kMinExponent), x);
  const F32 rounded = x + kExponentRoundingBias;
  const F32 f = x - (rounded - kExponentRoundingBias);
  F32 p;  // approximates (2^f - 1) / f
  if constexpr (kLowPrecision) {
    p = fma(fma(splat(0.05500893f), f, splat(0.24221097f)), f, splat(0.69328293f));
  } else {
    p = fma(fma(splat(kExp2Coefficients[0]), f, splat(kExp2Coefficients[1])), f, splat(kExp2Coefficients[2]));
    p = fma(fma(p, f, splat(kExp2Coefficients[3])), f, splat(kExp2Coefficients[4]));
  }
  return fma(p, f, splat(1.0f)) * (F32)((U32)rounded << 23);
}

// Returns x * sigmoid(y).
EDGEINFER_INLINE F32 multiply_by_sigmoid(F32 x, F32 y) {
  return x / (1.0f + exp2(min(splat(kMaxSigmoidExponent), y * -kLog2E)));
}

EDGEINFER_INLINE F32 tanh(F32 x) { return multiply_by_sigmoid(splat(2.0f), x + x) - 1.0f; }

// Returns x times the normal CDF of x. The tail probability beyond |x| is approximated by 2^polynomial, to within 1e-8.
EDGEINFER_INLINE F32 gelu(F32 x) {
  constexpr float kCoefficients[] = {3.93790071e-5f, -1.86185338e-4f, -1.36926533e-4f, 7.06341014e-3f,
                                     -0.0524961732f, -0.459208198f,   -1.15110521f,    -1.0f};
  const F32 size = min(splat(16.0f), (F32)get_magnitude_bits(x));
  F32 p = splat(-2.83504554e-6f);
  EDGEINFER_UNROLL for (float coefficient : kCoefficients) p = fma(p, size, splat(coefficient));
  return fma(-size, exp2(p), max(F32{}, x));
}

EDGEINFER_INLINE F32 apply_activation(Function function, F32 x) {
  constexpr float kGeluSlope = 1.59576912f;  // 2 * sqrt(2 / pi)
  if (function == Function::kSigmoid) return multiply_by_sigmoid(splat(1.0f), x);
  if (function == Function::kGelu) return gelu(x);
  const F32 slope = function == Function::kGeluTanh ? fma(x * x, splat(kGeluSlope * 0.044715f), splat(kGeluSlope))
                                                    : splat(function == Function::kSilu ? 1.0f : 1.702f);
  return multiply_by_sigmoid(x, x * slope);
}

// Loads kLanes weights of a float format as float32.
template <Format kFormat>
EDGEINFER_INLINE F32 load_weights(const void* from) {
  if constexpr (kFormat == Format::kFloat32) {
    return load<F32>(from);
  } else {
    const U32 bits = load_widened_u16(from);
    if constexpr (kFormat == Format::kBFloat16) return (F32)(bits << 16);
    const U32 unsigned_bits = (bits & 0x7fff) << 13;
    const U32 value = unsigned_bits >= 0x0f800000 ? unsigned_bits | 0x7f800000 : (U32)((F32)unsigned_bits * 0x1p112f);
    return (F32)(value | (bits & 0x8000) << 16);
  }
}

template <class Body>
EDGEINFER_INLINE void dispatch_float_format(Format format, const Body& body) {
  if (format == Format::kFloat32) return body(std::integral_constant<Format, Format::kFloat32>{});
  if (format == Format::kFloat16) return body(std::integral_constant<Format, Format::kFloat16>{});
  body(std::integral_constant<Format, Format::kBFloat16>{});
}

// Adds a[r][step] * b(step, v) to sums[r][v] for each step, in order.
template <class Sum, int R, int V, class Operand>
EDGEINFER_INLINE void accumulate_products(Sum (&sums)[R][V], Strided<const uint32_t> a, int steps, const Operand& b) {
  for (size_t step = 0; step < static_cast<size_t>(steps); ++step) {
    U32 column[V];
    EDGEINFER_UNROLL for (int v = 0; v < V; ++v) column[v] = b(step, v);
    EDGEINFER_UNROLL for (int r = 0; r < R; ++r) {
      const U32 word = broadcast(a[r] + step);
      EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
        if constexpr (std::is_same_v<Sum, F32>) {
          sums[r][v] = fma((F32)word, (F32)column[v], sums[r][v]);
        } else {
          sums[r][v] = dot(sums[r][v], word, column[v]);
        }
      }
    }
  }
}
