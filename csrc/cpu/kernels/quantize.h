// Hadamard rotation and quantization of both matmul operands: inputs at every step, weights at load time.

constexpr int kBlockVectors = kBlock / kLanes;

template <int kDistance = 1>
EDGEINFER_INLINE F32 apply_lane_butterflies(F32 v) {
  if constexpr (kDistance == kLanes) {
    return v;
  } else {
    const F32 signs = (get_lane_indices() & kDistance) == 0 ? splat(1.0f) : splat(-1.0f);
    return apply_lane_butterflies<2 * kDistance>(fma(v, signs, swap_lanes<kDistance>(v)));
  }
}

// Writes to y the Hadamard transform of each zero-padded block of x * factors, and returns its largest magnitude. The
// transform is unnormalized: kRotationScale makes it orthogonal.
constexpr float kRotationScale = 0.125f;
template <int kSize = kBlock>
__attribute__((flatten)) inline float rotate(const float* x, const float* factors, int size, float* y) {
  constexpr int kVectors = kSize / kLanes;
  I32 max_magnitudes = {};
  auto rotate_block = [&](int offset, auto valid_count) {
    F32 v[kVectors];
    prefetch<kSize * sizeof(float) / kCacheLine>(x + offset + kRowPrefetchDistance);
    EDGEINFER_UNROLL for (int i = 0; i < kVectors; ++i) {
      const int from = offset + i * kLanes, count = min<int>(kLanes, valid_count - i * kLanes);
      v[i] = count > 0 ? apply_lane_butterflies(load(x + from, count) * load(factors + from, count)) : F32{};
    }
    EDGEINFER_UNROLL for (int stage = 0; stage < __builtin_ctz(kVectors); ++stage) {
      EDGEINFER_UNROLL for (int i = 0; i < kVectors; ++i) {
        const int partner = i | 1 << stage;
        if (partner == i) continue;
        const F32 first = v[i];
        v[i] = first + v[partner];
        v[partner] = first - v[partner];
      }
    }
    EDGEINFER_UNROLL for (int i = 0; i < kVectors; ++i) {
      max_magnitudes = max(max_magnitudes, get_magnitude_bits(v[i]));
      store(y + offset + i * kLanes, v[i]);
    }
  };
  int offset = 0;
  for (; offset + kSize <= size; offset += kSize) rotate_block(offset, std::integral_constant<int, kSize>{});
  if (offset < size) rotate_block(offset, size - offset);
  return reduce_max_magnitude(max_magnitudes);
}

// Writes codes = round(x * factor) for whole blocks, and returns the sum of the codes.
#ifdef EDGEINFER_NEON_KERNELS
#include "cpu/gemm/neon_quantize.h"
#else
inline int32_t round_to_int8(const float* x, int depth, float factor, int8_t* codes, int32_t* group_starts) {
  constexpr int kGroupVectors = kGroup / kLanes;
  U32 row_sum = {};
  for (int offset = 0; offset < depth; offset += kBlock) {
    U32 v[kBlockVectors], group = {};
    EDGEINFER_UNROLL for (int i = 0; i < kBlockVectors; ++i) {
      v[i] = (U32)fma(load<F32>(x + offset + i * kLanes), splat(factor), splat(kRoundingBias));
      group += v[i];
      if ((i + 1) % kGroupVectors) continue;
      group -= (U32)splat(kRoundingBias) * kGroupVectors;
      if (group_starts) *group_starts++ = get_group_start(reduce_sum(group));
      row_sum += group;
      group = U32{};
    }
    EDGEINFER_UNROLL for (int i = 0; i < kBlockVectors; i += 4) {
      store(codes + offset + i * kLanes, narrow<I8>(narrow<I16>(v[i], v[i + 1]), narrow<I16>(v[i + 2], v[i + 3])));
    }
  }
  return reduce_sum(row_sum);
}
#endif

void quantize_input(const InputTransform& input_transform, const float* x, const QuantizedInputs& quantized, int first,
                    int count, bool for_int4, float* scratch) {
  const int k = input_transform.smoothing_scales.size(), depth = round_up(k, kBlock);
  F32 center_dot = {};
  for_each_vector(input_transform.center.size(), [&](int i, auto lane_count) {
    center_dot = fma(load(x + i, lane_count), load(input_transform.center.data() + i, lane_count), center_dot);
  });
  float peak = rotate(x, input_transform.smoothing_scales.data(), k, scratch);
  for (int row = first;; ++row) {
    const float step = peak / 127;
    int32_t* starts = for_int4 && kLayout.xor_mask_i4 ? quantized.group_starts[row] : nullptr;
    const int32_t sum = round_to_int8(scratch, depth, get_scale_factor(127, peak), quantized.codes[row], starts);
    quantized.info[row] = {step * kRotationScale, sum, reduce_sum(center_dot), 0, 0};
    if (row + 1 == first + count) return;
    for (int i = 0; i < depth; ++i) scratch[i] -= step * quantized.codes[row][i];
    peak = step;  // twice the residual's bound: codes that fill the int8 range would yield many outliers
  }
}

// Loads `count` weights of a row, starting at column `offset`. The other lanes are zero.
template <Format kFormat>
EDGEINFER_INLINE F32 read_weights(const WeightRows& weights, size_t row, int offset, int count) {
  const char* from = static_cast<const char*>(weights.data) + get_stored_bytes(kFormat, row * weights.k + offset);
  if (count == kLanes) return load_weights<kFormat>(from);
  F32 bits = {};
  std::memcpy(&bits, from, get_stored_bytes(kFormat, count));
  return load_weights<kFormat>(&bits);
}

// Reads row `index` as float32, and subtracts `center` unless it is empty.
inline void read_row(const WeightRows& weights, int index, const std::vector<float>& center, float* row) {
  dispatch_float_format(weights.format, [=](auto format) {
    for_each_vector(weights.k, [=](int i, auto lane_count) {
      store(row + i, read_weights<format>(weights, index, i, lane_count));
    });
  });
  for_each_vector(center.size(), [&](int i, auto lane_count) {
    store(row + i, load<F32>(row + i) - load(center.data() + i, lane_count));
  });
}

void measure_columns(const WeightRows& weights, float* sums, float* squares) {
  constexpr int kRows = 8;  // rows accumulated in registers
  dispatch_float_format(weights.format, [=](auto format) {
    for (int first = 0; first < weights.rows; first += kRows) {
      for_each_vector(weights.k, [=, end = min(first + kRows, weights.rows)](int i, auto lane_count) {
        F32 sum = load(sums + i, lane_count), square = load(squares + i, lane_count);
        for (int row = first; row < end; ++row) {
          const F32 v = read_weights<format>(weights, row, i, lane_count);
          sum += v;
          square = fma(v, v, square);
        }
        store(sums + i, sum, lane_count);
        store(squares + i, square, lane_count);
      });
    }
  });
}

// Returns kRoundingBias plus the nearest 4-bit code, so the code is in the low bits.
EDGEINFER_INLINE F32 round_to_int4_code(F32 x, F32 factor) {
  return min(max(fma(x, factor, splat(kRoundingBias)), splat(kRoundingBias - 8)), splat(kRoundingBias + 7));
}

// Quantizes each group with the scale that minimizes its squared error. Each lane evaluates one candidate scale.
inline void round_to_int4(const float* x, int depth, float step, uint8_t* codes, uint8_t* groups) {
  constexpr int kScales = std::tuple_size_v<GroupScales>, kVectors = kScales / kLanes;
  const float inverse = get_scale_factor(1, step);
  float steps[kScales], factors[kScales];
  for (int i = 0; i < kScales; ++i) {
    steps[i] = -step * kGroupScales[i];
    factors[i] = inverse / kGroupScales[i];
  }
  for (int group = 0; group < depth / kGroup; ++group, x += kGroup, codes += kGroup / 2) {
    I32 best = I32{} + std::numeric_limits<int32_t>::max();
    EDGEINFER_UNROLL for (int v = 0; v < kVectors; ++v) {
      const F32 factor = load<F32>(factors + v * kLanes), negative_step = load<F32>(steps + v * kLanes);
      F32 squares[2] = {};
      EDGEINFER_UNROLL for (int i = 0; i < kGroup; ++i) {
        const F32 error = fma(round_to_int4_code(splat(x[i]), factor) - kRoundingBias, negative_step, splat(x[i]));
        squares[i % 2] = fma(error, error, squares[i % 2]);
      }
      // The scale index replaces the low bits of the error, so one minimum yields both.
      best = min(best, (get_magnitude_bits(squares[0] + squares[1]) & -kScales) | (get_lane_indices() + v * kLanes));
    }
    const int index = -reduce_max(-best) % kScales;
    groups[group / 2] = group % 2 ? groups[group / 2] | index << 4 : index;
    F32 v[kBlockVectors] = {};
    uint32_t quads[kBlock / 4];
    EDGEINFER_UNROLL for (int i = 0; i < kGroup / kLanes; ++i) {
      v[i] = round_to_int4_code(load<F32>(x + i * kLanes), splat(factors[index]));
    }
    EDGEINFER_UNROLL for (int i = 0; i < kGroup / kLanes; i += 4) {
      store(quads + i * kLanes / 4, narrow<I8>(narrow<I16>(v[i], v[i + 1]), narrow<I16>(v[i + 2], v[i + 3])) & 15);
    }
    EDGEINFER_UNROLL for (int i = 0; i < kGroup / 8; ++i) store(codes + 4 * i, quads[2 * i] | quads[2 * i + 1] << 4);
  }
}

void quantize_weights(const WeightRows& weights, const InputTransform& input_transform, Format format, uint8_t* codes,
                      float* scales, uint8_t* groups, float* scratch) {
  const int k = weights.k, depth = round_up(k, kBlock);
  float *row = scratch, *factors = scratch + depth;
  for (int i = 0; i < k; ++i) factors[i] = kRotationScale / input_transform.smoothing_scales[i];
  for (int r = 0; r < weights.rows; ++r, codes += get_stored_bytes(format, depth)) {
    read_row(weights, r, input_transform.center, row);
    const float peak = rotate(row, factors, k, row);
    if (format == Format::kInt4) {
      scales[r] = peak / 128;  // the grid ends at 120: slight clipping reduces the error of the other weights
      round_to_int4(row, depth, scales[r], codes, groups + static_cast<size_t>(r) * (depth / kBlock));
    } else {
      scales[r] = peak / 127;
      round_to_int8(row, depth, get_scale_factor(127, peak), reinterpret_cast<int8_t*>(codes), nullptr);
    }
  }
}

void dequantize(const int8_t* codes, float scale, const InputTransform& input_transform, float* weights,
                float* scratch) {
  const int k = input_transform.smoothing_scales.size(), depth = round_up(k, kBlock);
  float *row = scratch, *factors = scratch + depth;
  for (int i = 0; i < depth; ++i) {
    row[i] = codes[i];
    factors[i] = scale * kRotationScale;
  }
  rotate(row, factors, depth, row);  // the transform is its own inverse
  for (int i = 0; i < k; ++i)
    weights[i] =
        row[i] * input_transform.smoothing_scales[i] + (input_transform.center.empty() ? 0 : input_transform.center[i]);
}
