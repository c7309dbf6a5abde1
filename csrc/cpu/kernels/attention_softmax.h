// The softmax of causal attention. Each segment of the context is normalized by its own largest score, and the partial
// results are merged as in FlashAttention. Scores are base-2 logarithms.

// One query's attention over some segments, before the division by weight_sum. See HeadLayout::partial_floats.
struct PartialResult {
  float* values;
  int depth;

  float& max_score() const { return values[depth]; }
  float& weight_sum() const { return values[depth + 1]; }

  void clear() const {
    for (int i = 0; i < depth; i += kLanes) store(values + i, F32{});
    max_score() = -kInfinity;
    weight_sum() = 0;
  }

  void merge_from(PartialResult other) const {
    if (other.weight_sum() == 0) return;
    const float new_max_score = max(max_score(), other.max_score());
    const F32 factor = exp2(splat(max_score() - new_max_score));
    const F32 other_factor = exp2(splat(other.max_score() - new_max_score));
    for (int i = 0; i < depth; i += kLanes) {
      store(values + i, fma(load<F32>(values + i), factor, load<F32>(other.values + i) * other_factor));
    }
    weight_sum() = weight_sum() * factor[0] + other.weight_sum() * other_factor[0];
    max_score() = new_max_score;
  }

  // Writes the normalized result to `y`. It may overwrite `values`.
  void write_output(HeadLayout layout, float* y) const {
    if (layout.dtype == KVCacheDtype::kInt8) rotate_head(values, depth);  // undoes the rotation of the cached values
    const float scale = 1 / weight_sum();
    for_each_vector(layout.head_size, [&](int i, auto count) { store(y + i, load<F32>(values + i) * scale, count); });
  }
};

// The keys of one segment that each of R queries attends to. Indices are relative to the segment's start.
template <int R>
struct SegmentView {
  int begin[R], end[R];
  int first_page, end_page;
  const uint32_t* heads[kSegmentRows / kPageSize];  // the KV head's data in each page; set for those pages only

  // The task's queries are numbered by token, then by head.
  EDGEINFER_INLINE SegmentView(const AttentionTask& task, int first_query, int segment) {
    const int segment_start = segment * kSegmentRows, window = task.op->window;
    int token = first_query / task.heads, head = first_query % task.heads;
    for (int r = 0; r < R; ++r) {
      const int causal_end = task.position + token + 1 - segment_start;
      begin[r] = window ? max(causal_end, window) - window : 0;
      end[r] = min(causal_end, kSegmentRows);
      if (++head == task.heads) {
        head = 0;
        ++token;
      }
    }
    first_page = begin[0] / kPageSize;
    end_page = end[R - 1] > begin[0] ? ceil_div(end[R - 1], kPageSize) : first_page;
    for (int page = first_page; page < end_page; ++page) {
      heads[page] = task.pages[task.page_ids[segment_start / kPageSize + page]] + task.head_offset;
    }
  }
};

using SegmentScores = float[kSegmentRows];

// Applies the soft cap and the mask to the scores in `pages`, and returns the largest score in `visible`, or 0.
EDGEINFER_INLINE float mask_scores(float* scores, Span pages, Span visible, float soft_cap) {
  for (int i = pages.begin; soft_cap && i < pages.end; i += kLanes) {
    store(scores + i, tanh(load<F32>(scores + i) / soft_cap) * soft_cap);
  }
  const auto mask_vector = [&](int i) {
    const I32 indices = get_lane_indices() + i;
    const I32 is_visible = (indices >= visible.begin) & (indices < visible.end);
    store(scores + i, is_visible ? load<F32>(scores + i) : splat(-kInfinity));
  };
  for (int i = pages.begin; i < min(visible.begin, pages.end); i += kLanes) mask_vector(i);
  for (int i = max(pages.begin, visible.end & -kLanes); i < pages.end; i += kLanes) mask_vector(i);
  F32 max_scores = splat(-kInfinity);
  for (int i = pages.begin; i < pages.end; i += 4 * kLanes) {
    const auto load_vector = [&](int v) { return load<F32>(scores + i + v * kLanes); };
    max_scores = max(max(max(load_vector(0), load_vector(1)), max(load_vector(2), load_vector(3))), max_scores);
  }
  return visible.begin < visible.end ? reduce_max(max_scores) : 0;
}

// A softmax weight for a ByteTile is 256 * high + low, with both bytes signed. This norm keeps `high` below 128.
constexpr float kBytePlanesNorm = 32600;

// The two byte planes of one query's weights. Each plane is a row of the ByteTile.
struct BytePlanes {
  int8_t high[kSegmentRows], low[kSegmentRows];
};

// Rounds weights * factor for one page, from index `first`.
EDGEINFER_INLINE void round_to_byte_planes(const float* weights, int first, float factor, BytePlanes& planes) {
  EDGEINFER_UNROLL for (int offset = 0; offset < kPageSize; offset += 4 * kLanes) {
    const int i = first + offset;
    const auto round_vector = [&](int v) {
      return fma(load<F32>(weights + i + v * kLanes), splat(factor), splat(kRoundingBias + 128));
    };
    const I8 left = (I8)narrow<I16>(round_vector(0), round_vector(1));
    const I8 right = (I8)narrow<I16>(round_vector(2), round_vector(3));
    store(planes.high + i, shuffle<2, 1>(left, right, std::make_index_sequence<kVectorBytes>{}));
    store(planes.low + i, (U32)narrow<I8>(left, right) ^ 0x80808080);
  }
}

// Converts each query's scores to the weights of the cached values: floats or int16 in place, or else `planes`. Integer
// weights include the value scales. Writes their scale to `weight_scales`, and the softmax statistics to `partials`.
template <KVCacheDtype kDtype, int R>
__attribute__((noinline)) void compute_softmax(const HeadLayout layout, const SegmentView<R> view, float soft_cap,
                                               SegmentScores* scores, BytePlanes* planes, Rows partials,
                                               float* weight_scales) {
  constexpr int kPageVectors = kPageSize / kLanes;
  constexpr float kNorm = kDtype == KVCacheDtype::kInt8 ? kBytePlanesNorm : kInt16Norm;
  const Span pages = {view.first_page * kPageSize, view.end_page * kPageSize};
  const int scales_offset = layout.value_scales();
  float max_scores[R];
  for (int r = 0; r < R; ++r) max_scores[r] = mask_scores(scores[r], pages, {view.begin[r], view.end[r]}, soft_cap);

  F32 sums[R], squares[R];
  for (int r = 0; r < R; ++r) {
    F32 sum = {}, square = {};
    const F32 max_score = splat(max_scores[r]);
    for (int page = view.first_page; page < view.end_page; ++page) {
      const uint32_t* value_scales = view.heads[page] + scales_offset;
      float* page_scores = scores[r] + page * kPageSize;
      EDGEINFER_PRAGMA(GCC unroll 4) for (int v = 0; v < kPageVectors; ++v) {
        F32 weight = exp2<!kIsFloat<kDtype>>(load<F32>(page_scores + v * kLanes) - max_score);
        sum += weight;
        if constexpr (!kIsFloat<kDtype>) {
          weight *= load<F32>(value_scales + v * kLanes);
          square = fma(weight, weight, square);
        }
        store(page_scores + v * kLanes, weight);
      }
    }
    sums[r] = sum;
    squares[r] = square;
  }

  // A separate loop, so that the high-latency reductions of different queries overlap.
  float factors[R];
  EDGEINFER_UNROLL for (int r = 0; r < R; ++r) {
    const PartialResult partial = {partials[r], layout.depth()};
    partial.max_score() = max_scores[r];
    partial.weight_sum() = reduce_sum(sums[r]);
    weight_scales[r] = kIsFloat<kDtype> ? 1 : __builtin_sqrtf(reduce_sum(squares[r])) * (1 / kNorm);
    factors[r] = get_scale_factor(1, weight_scales[r]);
  }

  for (int r = 0; !kIsFloat<kDtype> && r < R; ++r) {
    for (int i = pages.begin; i < pages.end; i += kPageSize) {
      if constexpr (kUsesByteValues<kDtype>) {
        round_to_byte_planes(scores[r], i, factors[r], planes[r]);
      } else {
        round_to_int16(scores[r] + i, kPageSize, factors[r], scores[r] + i / 2);
      }
    }
  }
}
