// Bidirectional attention of an encoder, for queries that all attend to the same keys. A panel of queries takes the
// role of a weight matrix's output columns, one query per lane. Both matmuls then run on the int8 GEMM tile, and the
// softmax needs no reduction across lanes:
//
//   scores [key][query] = keys [key][channel] * queries
//   totals [channel][query] = values [channel][key] * weights
//
// These steps make int8 precise enough. Keys are centered on their mean, which does not change the softmax, and get the
// same Hadamard transform as the queries. Each block of keys has its own largest softmax weight and its own mean value,
// so a key whose weight rounds to 0 still contributes that mean. With kUsesFloat, nothing is quantized.

constexpr int kPanelVectors = kPanel / kLanes;
constexpr float kWeightPeak = 255;
// The zero point of the panel's bytes, which multiply_tile_i8 reads as its weight operand.
constexpr uint8_t kPanelZeroPoint = kLayout.extracts_outliers ? 0 : kLayout.xor_mask_i8;
static_assert(kTuning.float_vectors == kStripVectors && kSpanKeys % kGroup == 0);

// Returns the index of word `step` of `query`, in a panel with `step_count` words per query.
EDGEINFER_INLINE int get_panel_index(int query, int step, int step_count) {
  return (query / kStrip * step_count + step) * kStrip + query % kStrip;
}

// Packs four integers from 0 to 255 into each word. Each is given as a float to which kRoundingBias has been added.
EDGEINFER_INLINE U32 pack_bytes(const F32 (&v)[4]) {
  return (((U32)v[0] | (U32)v[1] << 8) & 0xffff) | (U32)v[2] << 16 | (U32)v[3] << 24;
}

// sums [row_count][kPanel] = a [row_count][depth] * panel, for the strips that contain the first `query_count` queries.
template <bool kUsesFloat>
void multiply_panel(Strided<uint32_t> a, int row_count, int depth, const uint32_t* panel, int step_count,
                    int query_count, float* sums) {
  constexpr int kMaxTileRows = kUsesFloat ? kTuning.float_rows : kTuning.i8_rows;
  for (int row = 0; row < row_count; row += kMaxTileRows) {
    for (int query = 0; query < query_count; query += kStrip) {
      const uint32_t* strip = panel + query * step_count;
      float* output = sums + row * kPanel + query;
      if constexpr (kUsesFloat) {
        dispatch_constant<kMaxTileRows>(row_count - row, [&](auto R) {
          F32 tile[R][kStripVectors] = {};
          accumulate_products(tile, {a[row], a.stride}, depth,
                              [=](size_t step, int v) { return load<U32>(strip + step * kStrip + v * kLanes); });
          for (int r = 0; r < R; ++r) std::memcpy(output + r * kPanel, tile[r], sizeof tile[r]);
        });
      } else {
        const Tile tile = {
            .inputs = {reinterpret_cast<int8_t*>(a[row]), 4 * a.stride},
            .group_starts = {},
            .weights = reinterpret_cast<const uint8_t*>(strip),
            .groups = ceil_div(depth, kGroup),
            .scales = nullptr,
            .sums = reinterpret_cast<int32_t*>(output),
            .accumulate = false,
            .prefetch_address = reinterpret_cast<const uint8_t*>(a[row + kMaxTileRows]),
            .prefetch_step = 2 * kCacheLine,
        };
        run_tile<false, false>(tile, min(kMaxTileRows, row_count - row));
      }
    }
  }
}

template <bool kUsesFloat>
EDGEINFER_INLINE F32 load_sums(const float* from) {
  return kUsesFloat ? load<F32>(from) : to_float(load<I32>(from));
}

// Converts a query or a key to `words`: floats, or int8 codes after a Hadamard transform.
template <bool kUsesFloat>
struct HeadQuantizer {
  alignas(kCacheLine) float center[kMaxHeadSize] = {}, rotated[kMaxHeadSize] = {}, ones[kMaxHeadSize];
  alignas(kCacheLine) uint32_t words[kMaxHeadSize];
  const int head_size;
  float scale = 1;
  int32_t code_sum = 0;

  explicit HeadQuantizer(int size) : head_size(size) { std::fill_n(ones, kMaxHeadSize, 1.0f); }

  EDGEINFER_INLINE void quantize(const float* x) {
    void* output = kUsesFloat ? static_cast<void*>(words) : rotated;
    for (int i = 0; i < round_up(head_size, kGroup); i += kLanes) {
      const F32 v = i < head_size ? load(x + i, min(kLanes, head_size - i)) - load<F32>(center + i) : F32{};
      store(static_cast<float*>(output) + i, v);
    }
    if constexpr (kUsesFloat) return;
    const float peak = rotate<kGroup>(rotated, ones, round_up(head_size, kGroup), rotated);
    code_sum =
        round_to_int8(rotated, head_size, get_scale_factor(127, peak), reinterpret_cast<int8_t*>(words), nullptr);
    scale = peak * (1 / (127 * __builtin_sqrtf(kGroup)));
  }
};

// Pointers into one packed block of keys and values; see SpanLayout. An integer sum dequantizes to sum * scale +
// offset.
struct SpanBlock {
  Strided<uint32_t> keys, values;
  float *key_scales, *key_offsets, *value_scales, *value_offsets, *value_means;

  EDGEINFER_INLINE SpanBlock(const SpanTask& task, int first_key) {
    const SpanLayout layout = task.layout;
    keys = {task.scratch + layout.work_words() + first_key / kSpanKeys * layout.block_words(),
            static_cast<size_t>(layout.words(layout.depth()))};
    values = {keys[kSpanKeys], static_cast<size_t>(layout.words(kSpanKeys))};
    key_scales = reinterpret_cast<float*>(values[layout.depth()]);
    key_offsets = key_scales + kSpanKeys;
    value_scales = key_offsets + kSpanKeys;
    value_offsets = value_scales + layout.depth();
    value_means = value_offsets + layout.depth();
  }
};

// The row stride of a head is too large for the hardware prefetcher.
constexpr int kKeyPrefetchDistance = 16;

template <bool kUsesFloat>
void pack_keys(const SpanTask& task) {
  const int head_size = task.layout.head_size;
  HeadQuantizer<kUsesFloat> quantizer(head_size);
  for (int key = 0; !kUsesFloat && key < task.keys; ++key) {
    prefetch_rows<false>(task.k.from(key + kKeyPrefetchDistance), 1, head_size);
    const F32 inverse_count = splat(1.0f / task.keys);
    for_each_vector(head_size, [&](int i, auto count) {
      store(quantizer.center + i, fma(load(task.k[key] + i, count), inverse_count, load<F32>(quantizer.center + i)));
    });
  }
  for (int first = 0; first < task.keys; first += kSpanKeys) {
    const SpanBlock block(task, first);
    for (int key = 0; key < min(kSpanKeys, task.keys - first); ++key) {
      prefetch_rows<false>(task.k.from(first + key + kKeyPrefetchDistance), 1, head_size);
      quantizer.quantize(task.k[first + key]);
      for (size_t i = 0; i < block.keys.stride; i += kGroup / 4) {
        std::memcpy(block.keys[key] + i, quantizer.words + i, kGroup);
      }
      block.key_scales[key] = quantizer.scale;
      block.key_offsets[key] = quantizer.scale * (-kPanelZeroPoint * quantizer.code_sum);
    }
  }
}

// Transposes and quantizes `count` channels of a block's values, starting at `channel`.
template <bool kUsesFloat>
EDGEINFER_INLINE void pack_values(Rows v, int key_count, int channel, int count, const SpanBlock& block) {
  auto load_value = [&](int key) { return load(v[key] + channel, count); };
  auto scatter = [&](int step, U32 words) {
    EDGEINFER_UNROLL for (int i = 0; i < kLanes; ++i) block.values[channel + i][step] = words[i];
  };
  F32 mean = {}, scale = splat(1.0f), offset = {};
  if constexpr (kUsesFloat) {
    for (int key = 0; key < key_count; ++key) scatter(key, (U32)load_value(key));
  } else {
    F32 low = load_value(0), high = low;
    for (int key = 0; key < key_count; ++key) {
      const F32 value = load_value(key);
      mean += value;
      low = min(low, value);
      high = max(high, value);
    }
    mean /= static_cast<float>(key_count);
    const F32 peak = max(max(high - mean, mean - low), splat(1e-30f));
    const F32 factor = 127 / peak;
    for (int key = 0; key < round_up(key_count, kGroup); key += 4) {
      F32 codes[4];
      EDGEINFER_UNROLL for (int i = 0; i < 4; ++i) {
        codes[i] = fma(key + i < key_count ? load_value(key + i) - mean : F32{}, factor, splat(kRoundingBias + 128));
        offset += codes[i] - (kRoundingBias + 128);
      }
      scatter(key / 4, pack_bytes(codes) ^ 0x80808080);
    }
    // Softmax weights are unsigned. A tile with signed operands gets weight - 128, which `offset` compensates for.
    scale = peak * (1 / (127 * kWeightPeak));
    offset *= scale * (128.0f - kPanelZeroPoint);
  }
  store(block.value_scales + channel, scale);
  store(block.value_offsets + channel, offset);
  store(block.value_means + channel, mean);
}

// The online softmax of a panel of queries over the blocks of keys. Scores are base-2 logarithms.
template <bool kUsesFloat>
struct PanelSoftmax {
  static constexpr int V = 4;  // vectors per call

  F32 query_scales[kPanelVectors];
  // Over the blocks so far. The weights are relative to max_score.
  F32 max_score[kPanelVectors], weight_sum[kPanelVectors];
  // These rescale the earlier totals and the current block's result to the new max_score.
  F32 total_factor[kPanelVectors], block_factor[kPanelVectors];
  F32 block_weight_sum[kPanelVectors];

  // Converts a block's Q * K sums to softmax weights in `words`, for V vectors of queries starting at `first`.
  __attribute__((noinline)) void compute_weights(const SpanBlock& block, int key_count, int first, float* sums,
                                                 uint32_t* words) {
    constexpr int kKeysPerWord = kUsesFloat ? 1 : 4;
    sums += first * kLanes;
    F32 block_max[V], sum[V] = {}, scale[V];
    EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
      block_max[v] = splat(-kInfinity);
      scale[v] = query_scales[first + v];
    }
    const float *key_scales = block.key_scales, *key_offsets = block.key_offsets;
    for (int key = 0; key < key_count; ++key) {
      const F32 key_scale = splat(key_scales[key]), offset = splat(key_offsets[key]);
      EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
        float* address = sums + key * kPanel + v * kLanes;
        const F32 score = fma(load_sums<kUsesFloat>(address), key_scale, offset) * scale[v];
        block_max[v] = max(block_max[v], score);
        store(address, score);
      }
    }
    for (int key = key_count; key % kKeysPerWord; ++key) std::fill_n(sums + key * kPanel, V * kLanes, -kInfinity);
    for (int key = 0; key < key_count; key += kKeysPerWord) {
      EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
        F32 weights[4];
        EDGEINFER_UNROLL for (int i = 0; i < kKeysPerWord; ++i) {
          weights[i] = exp2<!kUsesFloat>(load<F32>(sums + (key + i) * kPanel + v * kLanes) - block_max[v]);
          sum[v] += weights[i];
          if (!kUsesFloat) weights[i] = fma(weights[i], splat(kWeightPeak), splat(kRoundingBias));
        }
        uint32_t* output = words + get_panel_index((first + v) * kLanes, key / kKeysPerWord, kSpanKeys / kKeysPerWord);
        if constexpr (kUsesFloat) {
          store(output, weights[0]);
        } else {
          store(output, pack_bytes(weights) ^ (0x80u ^ kPanelZeroPoint) * 0x01010101);
        }
      }
    }
    EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
      const int index = first + v;
      const F32 new_max = max(max_score[index], block_max[v]);
      total_factor[index] = exp2(max_score[index] - new_max);
      block_factor[index] = exp2(block_max[v] - new_max);
      block_weight_sum[index] = sum[v];
      max_score[index] = new_max;
      weight_sum[index] = fma(weight_sum[index], total_factor[index], sum[v] * block_factor[index]);
    }
  }

  // Adds a block's weighted values to the totals.
  __attribute__((noinline)) void accumulate_block(const SpanBlock& block, int head_size, int first, const float* sums,
                                                  float* totals) {
    F32 total_scale[V], block_scale[V], sum[V];
    EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
      total_scale[v] = total_factor[first + v];
      block_scale[v] = block_factor[first + v];
      sum[v] = block_weight_sum[first + v];
    }
    const float *value_scales = block.value_scales, *offsets = block.value_offsets, *means = block.value_means;
    for (int channel = 0; channel < head_size; ++channel) {
      const F32 scale = splat(value_scales[channel]), offset = splat(offsets[channel]), mean = splat(means[channel]);
      EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
        const int index = channel * kPanel + (first + v) * kLanes;
        const F32 weighted = fma(load_sums<kUsesFloat>(sums + index), scale, fma(sum[v], mean, offset));
        store(totals + index, fma(load<F32>(totals + index), total_scale[v], weighted * block_scale[v]));
      }
    }
  }
};

template <bool kUsesFloat>
void attend_panel(const SpanTask& task, HeadQuantizer<kUsesFloat>& quantizer, int first_query) {
  const Rows q = task.q.from(first_query), y = task.y.from(first_query);
  const int query_count = min(kPanel, task.queries - first_query);
  const int remaining_query_count = task.queries - first_query - kPanel;
  const SpanLayout layout = task.layout;
  const int head_size = layout.head_size, step_count = layout.words(layout.depth()),
            weight_step_count = layout.words(kSpanKeys);
  uint32_t* const panel = task.scratch;
  uint32_t* const weights = panel + kPanel * step_count;
  float* const totals = reinterpret_cast<float*>(weights + kPanel * weight_step_count);
  float* const sums = totals + kPanel * layout.depth();
  using Softmax = PanelSoftmax<kUsesFloat>;
  const int vector_count = round_up(query_count, Softmax::V * kLanes) / kLanes;

  // Unused lanes keep stale words and have a query scale of 0. Lanes are independent, so they affect no result.
  Softmax softmax = {};
  for (int query = 0; query < query_count; ++query) {
    quantizer.quantize(q[query]);
    softmax.query_scales[query / kLanes][query % kLanes] = quantizer.scale * task.scale * kLog2E;
    for (int step = 0; step < step_count; ++step) {
      panel[get_panel_index(query, step, step_count)] =
          quantizer.words[step] ^ (kUsesFloat ? 0 : kPanelZeroPoint * 0x01010101u);
    }
  }
  std::fill_n(softmax.max_score, kPanelVectors, splat(-kInfinity));
  std::fill_n(totals, kPanel * head_size, 0.0f);

  for (int first = 0; first < task.keys; first += kSpanKeys) {
    const SpanBlock block(task, first);
    const int key_count = min(kSpanKeys, task.keys - first);
    multiply_panel<kUsesFloat>(block.keys, key_count, head_size, panel, step_count, query_count, sums);
    for (int v = 0; v < vector_count; v += Softmax::V) softmax.compute_weights(block, key_count, v, sums, weights);
    // Each block prefetches a part of the next panel's queries and of this panel's output rows.
    const int row = first * kPanel / task.keys;
    const int row_count = (first + key_count) * kPanel / task.keys - row;
    prefetch_rows<false>(q.from(kPanel + row), min(row_count, remaining_query_count - row), head_size);
    prefetch_rows<true>(y.from(row), min(row_count, query_count - row), head_size);
    multiply_panel<kUsesFloat>(block.values, head_size, key_count, weights, weight_step_count, query_count, sums);
    for (int v = 0; v < vector_count; v += Softmax::V) softmax.accumulate_block(block, head_size, v, sums, totals);
  }

  for (int query = 0; query < query_count; ++query) {
    const float factor = 1 / softmax.weight_sum[query / kLanes][query % kLanes];
    float* output = y[query];
    for (int channel = 0; channel < head_size; ++channel) output[channel] = totals[channel * kPanel + query] * factor;
  }
}

template <bool kUsesFloat>
void attend_panels(const SpanTask& task) {
  const int head_size = task.layout.head_size;
  prefetch_rows<false>(task.q, min(kPanel, task.queries), head_size);
  pack_keys<kUsesFloat>(task);
  for (int first = 0; first < task.keys; first += kSpanKeys) {
    const int key_count = min(kSpanKeys, task.keys - first);
    prefetch_rows<false>(task.v.from(first), key_count, head_size);
    for_each_vector(head_size, [&](int channel, auto count) {
      pack_values<kUsesFloat>(task.v.from(first), key_count, channel, count, SpanBlock(task, first));
    });
  }
  HeadQuantizer<kUsesFloat> quantizer(head_size);
  for (int first = 0; first < task.queries; first += kPanel) attend_panel(task, quantizer, first);
}

void attend_span(const SpanTask& task) {
  task.layout.uses_float ? attend_panels<true>(task) : attend_panels<false>(task);
}
