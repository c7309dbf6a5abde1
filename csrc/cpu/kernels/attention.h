// Causal attention over the paged KV cache. For each segment of the context, a tile of queries computes Q * K, a
// softmax, and P * V. kv_cache.h describes the integer arithmetic.

#include "cpu/kernels/kv_cache.h"

#include "cpu/kernels/attention_softmax.h"

// A register tile of R rows by V vectors with the interface of ByteTile, for rows of floats or int16 pairs. Each step
// multiplies one word of a cache table, which for int8 is widened to two int16 pairs.
template <KVCacheDtype kDtype, int R, int V>
struct WordTile {
  static constexpr int kStepElements = get_elements_per_word(kDtype);
  static constexpr int kElementBytes = kIsFloat<kDtype> ? 4 : 2;  // in a row

  std::conditional_t<kIsFloat<kDtype>, F32, PairSum> sums[R][V] = {};

  template <class Table>
  EDGEINFER_INLINE void accumulate(Strided<const int8_t> rows, int step_count, const Table& load_table) {
    const Strided<const uint32_t> words = {reinterpret_cast<const uint32_t*>(rows.data), rows.stride / 4};
    if constexpr (kDtype == KVCacheDtype::kInt8) {
      for (size_t step = 0; step < static_cast<size_t>(step_count); ++step) {
        accumulate_products(sums, words.from(0, 2 * step), 1,
                            [&](size_t, int v) { return (U32)((I16)((U16)load_table(step, v) << 8) >> 8); });
        accumulate_products(sums, words.from(0, 2 * step + 1), 1,
                            [&](size_t, int v) { return (U32)((I16)load_table(step, v) >> 8); });
      }
    } else {
      accumulate_products(sums, words, step_count, load_table);
    }
  }

  EDGEINFER_INLINE auto get_sum(int r, int v) const {
    if constexpr (kIsFloat<kDtype>) {
      return sums[r][v];
    } else {
      return (I32)reduce_pairs(sums[r][v]);
    }
  }
};

// The same for rows of int8. A kernel set defines it if it sets Tuning::byte_tile_for_keys or byte_tile_for_values.
template <int R, int V>
struct ByteTile;

EDGEINFER_INLINE F32 to_float(F32 v) { return v; }

// Returns a function that loads vector v of row `row` of a cache table. The first tile of a segment reads it from
// memory, so it prefetches the same offsets of `next_table`, which is read next.
template <bool kPrefetches>
EDGEINFER_INLINE auto create_table_loader(const uint32_t* table, size_t stride, const uint32_t* next_table) {
  return [=](size_t row, int v) __attribute__((always_inline)) {
    if (kPrefetches && v * kVectorBytes % kCacheLine == 0) prefetch<1>(next_table + row * stride + v * kLanes);
    return load<U32>(table + row * stride + v * kLanes);
  };
}

// Q * K for R queries and one segment.
template <KVCacheDtype kDtype, bool kPrefetches, int V, int R>
__attribute__((noinline)) void compute_scores(const HeadLayout layout, const SegmentView<R>& view,
                                              Strided<const int8_t> queries, const float* query_scales,
                                              SegmentScores* scores) {
  using KeyTile = std::conditional_t<kUsesByteKeys<kDtype>, ByteTile<R, V>, WordTile<kDtype, R, V>>;
  const int step_count = layout.depth() / KeyTile::kStepElements;
  const int scales_offset = layout.key_scales(), end = view.end[R - 1];
  for (int page = view.first_page; page < view.end_page; ++page) {
    const uint32_t* keys = view.heads[page];
    const uint32_t* next_table =
        page + 1 < view.end_page ? view.heads[page + 1] : view.heads[view.first_page] + layout.values();
    if (kPrefetches) prefetch<2 * kPageSize * sizeof(float) / kCacheLine>(keys + scales_offset);
    for (int column = 0; column < min(kPageSize, end - page * kPageSize); column += V * kLanes) {
      KeyTile tile;
      tile.accumulate(queries, step_count,
                      create_table_loader<kPrefetches>(keys + column, kPageSize, next_table + column));
      float* output = scores[0] + page * kPageSize + column;
      EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
        const F32 key_scales = load<F32>(keys + scales_offset + column + v * kLanes);
        EDGEINFER_UNROLL for (int r = 0; r < R; ++r) {
          store(output + r * kSegmentRows + v * kLanes, to_float(tile.get_sum(r, v)) * key_scales * query_scales[r]);
        }
      }
    }
  }
}

// P * V for R queries and one segment: V vectors of channels from `column`. `weights` is from compute_softmax.
template <KVCacheDtype kDtype, bool kPrefetches, int V, int R>
__attribute__((noinline)) void accumulate_values(const HeadLayout layout, const SegmentView<R>& view, int column,
                                                 const void* weights, const float* weight_scales, Rows partials) {
  constexpr bool kHasPlanes = kUsesByteValues<kDtype>;
  using ValueTile = std::conditional_t<kHasPlanes, ByteTile<2 * R, V>, WordTile<kDtype, R, V>>;
  constexpr int kStep = ValueTile::kStepElements;
  const Strided<const int8_t> rows = {static_cast<const int8_t*>(weights),
                                      kHasPlanes ? sizeof(BytePlanes::high) : sizeof(SegmentScores)};
  const int depth = layout.depth(), values_offset = layout.values() + column;
  ValueTile tile;
  for (int page = view.first_page; page < view.end_page; ++page) {
    // Rounding to whole steps includes slots that no query attends to. Their weights are 0.
    const int page_start = page * kPageSize;
    const int first_slot = max(0, view.begin[0] - page_start) & -kStep;
    const int step_count = ceil_div(min(kPageSize, view.end[R - 1] - page_start) - first_slot, kStep);
    const int offset = values_offset + first_slot / get_elements_per_word(kDtype) * depth;
    const uint32_t* next_head = view.heads[min(page + 1, view.end_page - 1)];
    tile.accumulate(rows.from(0, (page_start + first_slot) * ValueTile::kElementBytes), step_count,
                    create_table_loader<kPrefetches>(view.heads[page] + offset, depth, next_head + offset));
  }
  EDGEINFER_UNROLL for (int i = 0; i < R * V; ++i) {
    const int r = i / V, v = i % V;
    F32 sum;
    if constexpr (kHasPlanes) {
      sum = to_float(tile.get_sum(2 * r, v) * 256 + tile.get_sum(2 * r + 1, v));
    } else {
      sum = to_float(tile.get_sum(r, v));
    }
    store(partials[r] + column + v * kLanes, sum * weight_scales[r]);
  }
}

// Writes the partial results of R queries for one segment.
template <KVCacheDtype kDtype, bool kPrefetches, int R>
void attend_tile(const AttentionTask& task, int first_query, int segment, Strided<const int8_t> queries,
                 const float* query_scales, Rows partials) {
  constexpr int V = kIsFloat<kDtype> ? kTuning.float_vectors : kTuning.pair_vectors;
  const SegmentView<R> view(task, first_query, segment);
  alignas(kCacheLine) SegmentScores scores[R];
  alignas(kCacheLine) BytePlanes planes[R];
  float weight_scales[R];
  compute_scores<kDtype, kPrefetches, V>(task.layout, view, queries, query_scales, scores);
  compute_softmax<kDtype>(task.layout, view, task.op->soft_cap * kLog2E, scores, planes, partials, weight_scales);
  const void* weights = kUsesByteValues<kDtype> ? static_cast<void*>(planes) : scores;
  int column = 0;
  for (; column + V * kLanes <= task.layout.depth(); column += V * kLanes) {
    accumulate_values<kDtype, kPrefetches, V>(task.layout, view, column, weights, weight_scales, partials);
  }
  if constexpr (V * kLanes > 16) {  // the depth is a multiple of 16
    for (; column < task.layout.depth(); column += kLanes) {
      accumulate_values<kDtype, true, 1>(task.layout, view, column, weights, weight_scales, partials);
    }
  }
}

// Returns the head of `rows` that belongs to query number `query` of the task.
inline float* get_query_head(Rows rows, const AttentionTask& task, int query) {
  return rows[query / task.heads] + query % task.heads * task.layout.head_size;
}

template <KVCacheDtype kDtype>
void attend_segments(const AttentionTask& task) {
  constexpr int kMaxTileRows = kIsFloat<kDtype> ? kTuning.float_rows : kTuning.pair_rows;
  const HeadLayout layout = task.layout;
  const int query_count = task.rows * task.heads, depth = layout.depth(), width = task.heads * layout.head_size;
  const int tile_rows = ceil_div(query_count, ceil_div(query_count, kMaxTileRows));
  const Rows totals = {task.scratch, static_cast<size_t>(layout.partial_floats())};
  const Rows quantized_queries = totals.from(query_count);
  const Rows tile_partials = quantized_queries.from(query_count);
  const bool writes_output = !task.partials;

  prefetch_rows<false>(task.q, task.rows, width);
  float query_scales[kMaxQueries];
  for (int i = 0; i < query_count; ++i) {
    const float* query = get_query_head(task.q, task, i);
    float smoothed_query[kMaxHeadSize];
    if (kDtype == KVCacheDtype::kInt8 && task.key_smoothing) {
      for (int j = 0; j < layout.head_size; ++j) smoothed_query[j] = query[j] / task.key_smoothing[j];
      query = smoothed_query;
    }
    query_scales[i] = quantize_query<kDtype>(layout, query, quantized_queries[i]);
    query_scales[i] *= task.op->scale * kLog2E;
    PartialResult{totals[i], depth}.clear();
  }

  for (int index = 0; index < task.segments; ++index) {
    const int segment = task.first_segment + index;
    if (writes_output && index + 1 == task.segments) prefetch_rows<true>(task.y, task.rows, width);
    for (int first = 0; first < query_count; first += tile_rows) {
      const int row_count = min(tile_rows, query_count - first);
      const Strided<const int8_t> queries = {reinterpret_cast<int8_t*>(quantized_queries[first]),
                                             quantized_queries.stride * sizeof(float)};
      const Rows partials =
          writes_output ? tile_partials : Rows{task.partials, totals.stride}.from(index * query_count + first);
      if (first > 0 && row_count == kMaxTileRows) {
        attend_tile<kDtype, false, kMaxTileRows>(task, first, segment, queries, query_scales + first, partials);
      } else {
        dispatch_constant<kMaxTileRows>(row_count, [&](auto R) {
          attend_tile<kDtype, true, R>(task, first, segment, queries, query_scales + first, partials);
        });
      }
      for (int r = 0; writes_output && r < row_count; ++r) {
        PartialResult{totals[first + r], depth}.merge_from({tile_partials[r], depth});
      }
    }
  }

  for (int i = 0; writes_output && i < query_count; ++i) {
    PartialResult{totals[i], depth}.write_output(layout, get_query_head(task.y, task, i));
  }
}

void attend(const AttentionTask& task) {
  dispatch_kv_cache_dtype(task.layout.dtype, [&](auto dtype) { attend_segments<dtype>(task); });
}

void merge_partials(const AttentionTask& task) {
  const int query_count = task.rows * task.heads, depth = task.layout.depth();
  const Rows partials = {task.partials, static_cast<size_t>(task.layout.partial_floats())};
  const PartialResult result = {task.scratch, depth};
  for (int i = 0; i < query_count; ++i) {
    result.clear();
    for (int segment = 0; segment < task.segments; ++segment) {
      result.merge_from({partials[segment * query_count + i], depth});
    }
    result.write_output(task.layout, get_query_head(task.y, task, i));
  }
}
