// Attention over the paged cache. A work-group iterates over the pages for a tile of one K/V head's queries, so each
// page is read once per tile: two small matmuls, with an online softmax between them. The host defines
//   QUERIES  that a work-item multiplies by VECTOR positions, or by VECTOR columns of the values

INLINE Floats load_kv(global const KV_TYPE* elements) {
#if KV_FLOAT32
  return *(global const Floats*)elements;
#else  // faster on a GPU than an integer-to-float conversion
  return AS_FLOATS(VEC(convert_uint)(*(global const VEC(ushort)*)elements) | 0x4b000000u) -
         (8388608.0f + KV_ZERO_POINT);
#endif
}

// sums[q] = the sum of left[q][i] * right[i] over [begin, end), in order. `left` must be 0 in the padding to a multiple
// of 4.
INLINE void multiply_kv(Floats* sums, local const float* left, int left_stride, global const KV_TYPE* right,
                           int right_stride, int begin, int end) {
  UNROLL for (int q = 0; q < QUERIES; ++q) sums[q] = 0;
  _Pragma("unroll 4") for (int i = begin & ~3; i < end; i += 4) {
    Floats elements[4];
    UNROLL for (int j = 0; j < 4; ++j) {
      // A reused page may contain NaN past `end`.
      elements[j] = !KV_FLOAT32 || i + j < end ? load_kv(right + (i + j) * right_stride) : (Floats)(0);
    }
    UNROLL for (int q = 0; q < QUERIES; ++q) {
      local const float* offset = left + q * left_stride + i;
#if GROUP == 1
      const float factors[4] = {offset[0], offset[1], offset[2], offset[3]};
#else
      const float4 four = *(local const float4*)offset;
      const float factors[4] = {four.x, four.y, four.z, four.w};
#endif
      UNROLL for (int j = 0; j < 4; ++j) sums[q] = fma((Floats)(factors[j]), elements[j], sums[q]);
    }
  }
}

// Local rows are aligned to four floats.
INLINE float16 load_local16(local const float* from) {
  local const float4* quads = (local const float4*)from;
  return (float16)(quads[0], quads[1], quads[2], quads[3]);
}

INLINE void store_local16(local float* to, float16 v) {
  local float4* quads = (local float4*)to;
  quads[0] = v.lo.lo, quads[1] = v.lo.hi, quads[2] = v.hi.lo, quads[3] = v.hi.hi;
}

#if VECTOR == 4
#define LOAD_LOCAL(from) (*(local const float4*)(from))
#define STORE_LOCAL(to, v) (*(local float4*)(to) = (v))
#else
#define LOAD_LOCAL(from) vload16(0, from)
#define STORE_LOCAL(to, v) vstore16(v, 0, to)
#endif

// Replaces a query's scores for positions [begin, end) of a page by softmax weights times value scales.
INLINE Softmax update_softmax(Softmax running, local float* scores, global const float* value_scales, int begin,
                              int end) {
  const int16 lanes = (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  float16 maxima = -INFINITY, sum = 0;
  for (int offset = 0; offset < PAGE; offset += 16) {
    const float16 v = load_local16(scores + offset);
    maxima = ((lanes >= begin - offset) & (lanes < end - offset) & (v > maxima)) ? v : maxima;
  }
  const float max_score = reduce_max(maxima);
  for (int offset = 0; offset < PAGE; offset += 16) {
    const int16 visible = (lanes >= begin - offset) & (lanes < end - offset);
    const float16 weights = visible ? exp2_float16(load_local16(scores + offset) - max_score) : (float16)(0);
    sum += weights;
    store_local16(scores + offset, visible ? weights * *(global const float16*)(value_scales + offset) : (float16)(0));
  }
  if (max(begin, 0) < min(end, PAGE)) return merge_softmax(running, max_score, reduce_sum(sum));
  running.old_scale = 1, running.new_scale = 0;
  return running;
}

KERNEL attention(global float* arena, global KV_TYPE* cache, local float4* shared, AttentionJob job) {
  const QueryTile tile = TABLE(QueryTile, job.tiles)[get_group_id(0)];
  const int kv_head = get_group_id(1), depth = round_up(job.head_size, CHUNK), vectors = depth / VECTOR;
  const int padded = round_up(tile.count, QUERIES);
  local float* queries = (local float*)shared;
  local float* results = queries + job.tile_queries * depth;
  local float* weights = results + job.tile_queries * depth;
  local Softmax* softmaxes = (local Softmax*)(weights + job.tile_queries * WEIGHTS_STRIDE);
#define ROW(query) ((tile.first + min(query, tile.count - 1)) / job.group)
#define HEAD(query) (kv_head * job.group + (tile.first + min(query, tile.count - 1)) % job.group)

  // Within a tile, `begin` and `end` do not decrease from row to row.
  const KVRange first = get_kv_range(arena, &job, ROW(0));
  const int end = get_kv_range(arena, &job, ROW(tile.count)).end;
  const int first_page = first.begin / PAGE + get_group_id(2);
  const int end_page = min(round_up(end, PAGE) / PAGE, job.segments ? first_page + 1 : INT_MAX);

  GROUP_FOR(task, padded * vectors) {
    const int query = task / vectors, offset = task % vectors * VECTOR;
    global const float* q = get_row(arena, job.q, ROW(query)) + HEAD(query) * job.head_size;
    STORE_LOCAL(queries + task * VECTOR, load(q + offset, job.head_size - offset));
    STORE_LOCAL(results + task * VECTOR, (Floats)(0));
  }
  GROUP_FOR(query, padded) softmaxes[query] = make_empty_softmax();

  for (int page = first_page; page < end_page; ++page) {
    const KVHead head = get_kv_head(cache, TABLE(int, first.pages)[page], job.heads, kv_head, depth);
    const int start = page * PAGE, page_begin = max(first.begin - start, 0), page_end = min(end - start, PAGE);
#if GROUP > 1
    GROUP_FOR(line, (int)((2 * PAGE * depth * sizeof(KV_TYPE) + 2 * PAGE * sizeof(float)) / 128)) {
      PREFETCH((global const char*)head.keys + 128 * line);
    }
#endif
    Floats sums[QUERIES];
    SYNC();
    GROUP_FOR(task, padded / QUERIES * (PAGE / VECTOR)) {
      const int query = task / (PAGE / VECTOR) * QUERIES, offset = task % (PAGE / VECTOR) * VECTOR;
      if (offset >= page_end) continue;
      multiply_kv(sums, queries + query * depth, depth, head.keys + offset, PAGE, 0, depth);
      const Floats scales = *(global const Floats*)(head.key_scales + offset) * job.scale;
      UNROLL for (int q = 0; q < QUERIES; ++q) {
        Floats scores = sums[q] * scales;
        if (job.soft_cap) scores = (multiply_sigmoid((Floats)(2), scores * (2 / job.soft_cap)) - 1.0f) * job.soft_cap;
        STORE_LOCAL(weights + (query + q) * WEIGHTS_STRIDE + offset, scores * LOG2_E);
      }
    }
    SYNC();
    GROUP_FOR(query, padded) {
      const KVRange range = get_kv_range(arena, &job, ROW(query));
      softmaxes[query] = update_softmax(softmaxes[query], weights + query * WEIGHTS_STRIDE, head.value_scales,
                               range.begin - start, range.end - start);
    }
    SYNC();
    GROUP_FOR(task, padded / QUERIES * vectors) {
      const int query = task / vectors * QUERIES, offset = task % vectors * VECTOR;
      multiply_kv(sums, weights + query * WEIGHTS_STRIDE, WEIGHTS_STRIDE, head.values + offset, depth, page_begin,
                  page_end);
      UNROLL for (int q = 0; q < QUERIES; ++q) {
        local float* result = results + (query + q) * depth + offset;
        STORE_LOCAL(result, merge_values(softmaxes[query + q], LOAD_LOCAL(result), sums[q]));
      }
    }
  }
  SYNC();

  GROUP_FOR(task, tile.count * vectors) {
    const int query = task / vectors, offset = task % vectors * VECTOR, row = ROW(query);
    const Floats values = LOAD_LOCAL(results + task * VECTOR);
    const Softmax softmax = softmaxes[query];
    if (!job.segments) {
      store_result(arena, &job, row, HEAD(query), offset, values, softmax);
      continue;
    }
    const int segment = first_page - get_kv_range(arena, &job, row).begin / PAGE;
    if (segment < 0 || first_page >= end_page) continue;
    global float* partial = get_partial(arena, &job, row, HEAD(query), segment);
    *(global Floats*)(partial + CHUNK + offset) = values;
    if (offset == 0) partial[0] = softmax.max_score, partial[1] = softmax.exp_sum;
  }
}
