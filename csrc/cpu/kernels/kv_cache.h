// Quantizes queries, keys and values for causal attention, and writes the paged KV cache. See HeadLayout.
//
// int16: queries, keys and softmax weights are each scaled to an L2 norm of 32767, and values to a magnitude of 4095.
// By Cauchy-Schwarz a score stays below 2^31, and so does a segment's sum: sqrt(256) * 32767 * 4095.
//
// int8: queries, keys and values go through a Hadamard transform, which spreads an outlier channel over the head, and
// are scaled to a magnitude of 127. Softmax weights keep 16 bits, or one large weight would round the others to 0.
// All kernel sets compute the same integer sums: with a ByteTile, or else by widening the codes to int16.

constexpr float kInt16Norm = 32767, kInt16ValuePeak = 4095, kInt8Peak = 127;
static_assert(kSegmentRows == 256);

template <KVCacheDtype kDtype>
constexpr bool kIsFloat = kDtype == KVCacheDtype::kFloat32;
template <KVCacheDtype kDtype>
constexpr bool kUsesByteKeys = kDtype == KVCacheDtype::kInt8 && kTuning.byte_tile_for_keys;
template <KVCacheDtype kDtype>
constexpr bool kUsesByteValues = kDtype == KVCacheDtype::kInt8 && kTuning.byte_tile_for_values;

// Calls body(std::integral_constant<KVCacheDtype, dtype>).
template <class Body>
EDGEINFER_INLINE void dispatch_kv_cache_dtype(KVCacheDtype dtype, const Body& body) {
  using enum KVCacheDtype;
  if (dtype == kFloat32) return body(std::integral_constant<KVCacheDtype, kFloat32>{});
  if (dtype == kInt16) return body(std::integral_constant<KVCacheDtype, kInt16>{});
  body(std::integral_constant<KVCacheDtype, kInt8>{});
}

// Returns the byte of a word that holds int8 element `index`, from 0 to 3. For widening, elements 0 and 1 take the
// even bytes and elements 2 and 3 the odd bytes, so that shifts alone turn the word into two int16 pairs.
template <bool kUsesByteTile>
constexpr int get_byte_offset(int index) {
  return kUsesByteTile ? index : index % 2 * 2 + index / 2;
}

// Rounds x * factor to int16. `size` is a multiple of 16. With 16 lanes it may read and write one extra vector.
EDGEINFER_INLINE void round_to_int16(const float* x, int size, float factor, void* output) {
  for (int i = 0; i < size; i += 2 * kLanes) {
    const F32 first = fma(load<F32>(x + i), splat(factor), splat(kRoundingBias));
    const F32 second = fma(load<F32>(x + i + kLanes), splat(factor), splat(kRoundingBias));
    store(static_cast<int16_t*>(output) + i, narrow<I16>(first, second));
  }
}

// Applies an orthonormal Hadamard transform, which is its own inverse, to `depth` values in place. The block size is
// the largest of 64, 32 and 16 that divides `depth`. Returns the largest magnitude.
inline float rotate_head(float* x, int depth) {
  float factors[kMaxHeadSize];
  const int block_size = min(depth & -depth, 64);
  std::fill_n(factors, depth, 1 / __builtin_sqrtf(block_size));
  if (block_size == 64) return rotate<64>(x, factors, depth, x);
  if (block_size == 32) return rotate<32>(x, factors, depth, x);
  return rotate<16>(x, factors, depth, x);
}

enum class HeadOperand { kQueryOrKey, kValue };

// Writes one head's vector to `output`, zero-padded to layout.depth(), and returns its scale. Both integer dtypes write
// int16 elements.
template <KVCacheDtype kDtype, HeadOperand kOperand>
EDGEINFER_INLINE float quantize_head(HeadLayout layout, const float* x, void* output) {
  const int depth = layout.depth();
  alignas(kCacheLine) float padded[kMaxHeadSize + kLanes];
  F32 squares = {};
  I32 max_magnitudes = {};
  for (int i = 0; i < depth + kLanes; i += kLanes) {
    const F32 v = i < layout.head_size ? load(x + i, min(kLanes, layout.head_size - i)) : F32{};
    store(padded + i, v);
    squares = fma(v, v, squares);
    max_magnitudes = max(max_magnitudes, get_magnitude_bits(v));
  }
  const auto quantize = [&](float size, float target) {
    round_to_int16(padded, depth, get_scale_factor(target, size), output);
    return size / target;
  };
  if constexpr (kIsFloat<kDtype>) {
    std::memcpy(output, padded, depth * sizeof(float));
    return 1;
  } else if constexpr (kDtype == KVCacheDtype::kInt8) {
    return quantize(rotate_head(padded, depth), kInt8Peak);
  } else if constexpr (kOperand == HeadOperand::kValue) {
    return quantize(reduce_max_magnitude(max_magnitudes), kInt16ValuePeak);
  } else {
    return quantize(__builtin_sqrtf(reduce_sum(squares)), kInt16Norm);
  }
}

// Narrows `count` int16 codes to int8, in the order of get_byte_offset. `count` is a multiple of 16.
template <bool kUsesByteTile>
EDGEINFER_INLINE void narrow_codes(const int16_t* codes, int count, void* output) {
  for (int first = 0; first < count; first += 16) {
    int8_t bytes[16];
    EDGEINFER_UNROLL for (int i = 0; i < 16; ++i) {
      bytes[i / 4 * 4 + get_byte_offset<kUsesByteTile>(i % 4)] = codes[first + i];
    }
    std::memcpy(static_cast<int8_t*>(output) + first, bytes, sizeof bytes);
  }
}

// Writes a query in the form that compute_scores multiplies, and returns its scale.
template <KVCacheDtype kDtype>
EDGEINFER_INLINE float quantize_query(HeadLayout layout, const float* q, void* output) {
  if constexpr (kUsesByteKeys<kDtype>) {
    alignas(kCacheLine) int16_t codes[kMaxHeadSize + kLanes];
    const float scale = quantize_head<kDtype, HeadOperand::kQueryOrKey>(layout, q, codes);
    narrow_codes<true>(codes, layout.depth(), output);
    return scale;
  } else {
    return quantize_head<kDtype, HeadOperand::kQueryOrKey>(layout, q, output);
  }
}

// Writes a key to its column of `table`, and returns its scale.
template <KVCacheDtype kDtype>
EDGEINFER_INLINE float write_key(HeadLayout layout, const float* k, uint32_t* table, int slot) {
  alignas(kCacheLine) uint32_t words[kMaxHeadSize];
  float scale;
  if constexpr (kDtype == KVCacheDtype::kInt8) {
    alignas(kCacheLine) int16_t codes[kMaxHeadSize + kLanes];
    scale = quantize_head<kDtype, HeadOperand::kQueryOrKey>(layout, k, codes);
    narrow_codes<kUsesByteKeys<kDtype>>(codes, layout.depth(), words);
  } else {
    scale = quantize_head<kDtype, HeadOperand::kQueryOrKey>(layout, k, words);
  }
  const int word_count = layout.depth() / get_elements_per_word(kDtype);
  for (int i = 0; i < word_count; ++i) table[i * kPageSize + slot] = words[i];
  return scale;
}

// Writes a value to its row of `table`, and returns its scale. Integers are stored one element at a time, because
// other threads may be writing the other slots of the same words.
template <KVCacheDtype kDtype>
EDGEINFER_INLINE float write_value(HeadLayout layout, const float* v, uint32_t* table, int slot) {
  const int depth = layout.depth();
  uint32_t* row = table + slot / get_elements_per_word(kDtype) * depth;
  if constexpr (kIsFloat<kDtype>) {
    return quantize_head<kDtype, HeadOperand::kValue>(layout, v, row);
  } else {
    alignas(kCacheLine) int16_t codes[kMaxHeadSize + kLanes];
    const float scale = quantize_head<kDtype, HeadOperand::kValue>(layout, v, codes);
    using Element = std::conditional_t<kDtype == KVCacheDtype::kInt8, int8_t, int16_t>;
    const int offset = sizeof(Element) == 1 ? get_byte_offset<kUsesByteValues<kDtype>>(slot % 4) : slot % 2 * 2;
    for (int i = 0; i < depth; ++i) store(reinterpret_cast<char*>(row + i) + offset, static_cast<Element>(codes[i]));
    return scale;
  }
}

void write_kv_cache(HeadLayout layout, const float* k, const float* v, uint32_t* head, int slot) {
  dispatch_kv_cache_dtype(layout.dtype, [&](auto dtype) {
    const float key_scale = write_key<dtype>(layout, k, head, slot);
    const float value_scale = write_value<dtype>(layout, v, head + layout.values(), slot);
    // When the page is reused, stale scores are masked, but stale value scales are only multiplied by 0. So a value
    // scale is always finite, and a NaN or infinite value is recorded as a NaN key scale.
    const bool is_finite = value_scale < kInfinity;
    store(head + layout.key_scales() + slot, is_finite ? key_scale : value_scale * 0);
    store(head + layout.value_scales() + slot, is_finite ? value_scale : 0.0f);
  });
}
