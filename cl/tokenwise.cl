// Ops that read only their own token. A work-group applies several to one row, so they cost one launch. VECTOR is CHUNK
// here.

#define PARTIAL_COUNT 64  // a sum over a row has this many partial sums, whatever the group's size
#define FOR_EACH_CHUNK(offset, size) for (int offset = LOCAL_ID * CHUNK; offset < (size); offset += GROUP * CHUNK)

// The sum of (x - shift) * y, or of its square without y, over every `step`th chunk from `first`.
INLINE float partial_sum(global const float* x, global const float* y, float shift, bool square, int size, int first,
                         int step) {
  Floats sum = 0;
  for (int offset = first * CHUNK; offset < size; offset += step * CHUNK) {
    const Floats v = LANES < size - offset ? load(x + offset, size - offset) - shift : (Floats)(0);
    sum = fma(v, square ? v : y ? load(y + offset, size - offset) : (Floats)(1), sum);
  }
  return reduce_sum(sum);
}

// partial_sum over all chunks, by the whole work-group. Call sum_partials after a barrier for the result.
INLINE void sum_across_group(global const float* x, global const float* y, float shift, bool square, int size,
                      local Floats* partials) {
  GROUP_FOR(index, PARTIAL_COUNT) {
    ((local float*)partials)[index] = partial_sum(x, y, shift, square, size, index, PARTIAL_COUNT);
  }
}

INLINE float sum_partials(local const Floats* partials) {
  return reduce_sum((partials[0] + partials[1]) + (partials[2] + partials[3]));
}

// As integers, magnitudes keep their order and NaN is the largest of all.
INLINE Ints magnitude(Floats v) { return AS_INTS(v) & 0x7fffffff; }

// Returns target / size, or 0 if size is negligible.
INLINE float get_scale_factor(float target, float size) { return size < 1e-30f ? 0 : target / size; }

INLINE void normalize_segment(TokenwiseParams op, global const float* constants, global const float* x, global float* y,
                              float mean, float squares, int first, int step) {
  const float scale = 1 / sqrt(squares / op.size + op.epsilon);
  for (int offset = first * CHUNK; offset < op.size; offset += step * CHUNK) {
    const int count = op.size - offset;
    Floats v = (load(x + offset, count) - mean) * scale * load(constants + op.gain + offset, count);
    if (op.bias != ABSENT) v += load(constants + op.bias + offset, count);
    store(y + offset, v, count);
  }
}

// Normalizes a row of several segments, with one work-item per segment.
INLINE void normalize_segments(TokenwiseParams op, global const float* constants, global const float* x,
                               global float* y) {
  const int size = op.size;
  GROUP_FOR(index, op.width / size) {
    global const float* segment = x + index * size;
    const float mean = op.parameter ? partial_sum(segment, 0, 0, false, size, 0, 1) / size : 0;
    normalize_segment(op, constants, segment, y + index * size, mean, partial_sum(segment, 0, mean, true, size, 0, 1),
                      0, 1);
  }
}

INLINE void apply_rope(TokenwiseParams op, global const float* x, global const float* cosines,
                       global const float* sines, global float* y) {
  const int pairs = op.parameter, rest = op.size - 2 * pairs;
  const int rotary_chunks = round_up(pairs, CHUNK) / CHUNK, chunks = rotary_chunks + round_up(rest, CHUNK) / CHUNK;
  GROUP_FOR(task, op.width / op.size * chunks) {
    const int head = task / chunks * op.size, chunk = task % chunks;
    if (chunk < rotary_chunks) {
      const int pair = chunk * CHUNK, offset = head + pair, count = pairs - pair;
      const Floats first = load(x + offset, count), second = load(x + offset + pairs, count);
      const Floats c = load(cosines + pair, count), s = load(sines + pair, count);
      store(y + offset, first * c - second * s, count);
      store(y + offset + pairs, second * c + first * s, count);
    } else {
      const int offset = 2 * pairs + (chunk - rotary_chunks) * CHUNK;
      store(y + head + offset, load(x + head + offset, op.size - offset), op.size - offset);
    }
  }
}

#define BUTTERFLY(distance, swizzle) v = fma(v, (LANES & distance) == 0 ? (Floats)(1) : (Floats)(-1), v.swizzle)

// The Hadamard transform of a block of x * factors, padded with zeros, without the 1/8 that makes it a rotation.
INLINE void rotate_block(global const float* x, global const float* factors, int count, Floats* block) {
  UNROLL for (int i = 0; i < 4; ++i) {
    Floats v = load(x + i * CHUNK, count - i * CHUNK) * load(factors + i * CHUNK, CHUNK);
    BUTTERFLY(1, s1032547698badcfe);
    BUTTERFLY(2, s23016745ab89efcd);
    BUTTERFLY(4, s45670123cdef89ab);
    BUTTERFLY(8, s89abcdef01234567);
    block[i] = v;
  }
  const Floats a = block[0] + block[1], b = block[0] - block[1], c = block[2] + block[3], d = block[2] - block[3];
  block[0] = a + c, block[1] = b + d, block[2] = a - c, block[3] = b - d;
}

// Quantizes a block to int8, and leaves the residual in `block`.
INLINE void quantize_block(Floats* block, float abs_max, global uint4* codes) {
  const float factor = get_scale_factor(127, abs_max), step = abs_max / 127;
  UNROLL for (int i = 0; i < 4; ++i) {
    const Floats rounded = fma(block[i], (Floats)(factor), (Floats)(ROUNDING_BIAS));
    const Words bytes = as_uint16(rounded) & 255;
    codes[i] = bytes.s048c | bytes.s159d << 8 | bytes.s26ae << 16 | bytes.s37bf << 24;
    block[i] -= step * (rounded - ROUNDING_BIAS);
  }
}

// Every work-item must call this, because it has a barrier. With op.width == 0 it writes nothing.
INLINE void quantize_row(TokenwiseParams op, global float* arena, global const float* constants, QuantizedInputs inputs,
                         int row, local Floats* partials, local int* shared_abs_max) {
  const int blocks = round_up(op.width, BLOCK) / BLOCK, slot = blocks ? TABLE(int, inputs.row_slots)[row] : 0;
  const bool has_residual = blocks && TABLE(int, inputs.rows)[slot + 1] == RESIDUAL;
  const bool centered = blocks && op.bias != ABSENT;
  global const float *x = get_row(arena, op.x, row), *smoothing_scales = constants + op.gain;
  if (centered) sum_across_group(x, constants + op.bias, 0, false, op.width, partials);
  Floats block[4];
  Ints maxima = 0;
  GROUP_FOR(index, blocks) {
    rotate_block(x + index * BLOCK, smoothing_scales + index * BLOCK, op.width - index * BLOCK, block);
    UNROLL for (int i = 0; i < 4; ++i) maxima = max(maxima, magnitude(block[i]));
  }
  if (LOCAL_ID < blocks) atomic_max(shared_abs_max, reduce_max_int(maxima));
  SYNC();
  // The residual's range is one quantization step, as on the CPU.
  const float abs_max = as_float(*shared_abs_max), residual_max = abs_max / 127;
  GROUP_FOR(index, blocks) {
    if (blocks > GROUP)
      rotate_block(x + index * BLOCK, smoothing_scales + index * BLOCK, op.width - index * BLOCK, block);
    quantize_block(block, abs_max, (global uint4*)get_row(arena, inputs.codes, slot) + 4 * index);
    if (has_residual)
      quantize_block(block, residual_max, (global uint4*)get_row(arena, inputs.codes, slot + 1) + 4 * index);
  }
  if (LOCAL_ID == 0 && blocks) {
    global float2* scales = (global float2*)(arena + inputs.scales) + slot;
    scales[0] = (float2)(abs_max / 127 / 8, centered ? sum_partials(partials) : 0);
    if (has_residual) scales[1] = (float2)(residual_max / 127 / 8, 0);
  }
}

INLINE Floats subtract_center(global const float* x, global const float* center, int offset, int size) {
  return center ? load(x + offset, size - offset) - load(center + offset, size - offset)
                : load(x + offset, size - offset);
}

// A task is one chunk of a key or a value. Each recomputes its head's maximum, which is faster than a barrier.
INLINE void write_cache(TokenwiseParams op, global float* arena, global const float* constants, global KV_TYPE* cache,
                        KVRange range, int row) {
  const int size = op.size, heads = op.width / size, depth = round_up(size, CHUNK), chunks = depth / CHUNK;
  const int page = TABLE(int, range.pages)[range.position / PAGE], page_offset = range.position % PAGE;
  GROUP_FOR(task, 2 * heads * chunks) {
    const int offset = task % chunks * CHUNK, index = task / chunks % heads;
    const bool is_key = task < heads * chunks;
    global const float* x = get_row(arena, is_key ? op.x : op.second, row) + index * size;
    global const float* center = is_key && op.bias != ABSENT ? constants + op.bias + index * size : 0;
    const Floats v = subtract_center(x, center, offset, size);
#if KV_FLOAT32
    const float scale = 1;
    const Floats elements = v;
#else
    Ints maxima = 0;
    for (int i = 0; i < size; i += CHUNK) maxima = max(maxima, magnitude(subtract_center(x, center, i, size)));
    const float abs_max = as_float(reduce_max_int(maxima)), scale = abs_max / 32767;
    const Floats rounded = fma(v, (Floats)(get_scale_factor(32767, abs_max)), (Floats)(ROUNDING_BIAS + KV_ZERO_POINT));
    const ushort16 elements = convert_ushort16(AS_INTS(rounded) & 0xffff);
#endif
    const KVHead head = get_kv_head(cache, page, heads, index, depth);
    if (is_key) {
      KV_TYPE lanes[CHUNK];
      vstore16(elements, 0, lanes);
      UNROLL for (int i = 0; i < CHUNK; ++i) head.keys[(offset + i) * PAGE + page_offset] = lanes[i];
    } else {
      *(global JOIN(KV_TYPE, 16)*)(head.values + page_offset * depth + offset) = elements;
    }
    if (offset == 0) (is_key ? head.key_scales : head.value_scales)[page_offset] = scale;
  }
}

INLINE TokenwiseParams get_op(const TokenwiseJob* job, int index) {
  TokenwiseParams op = job->items[0];
  UNROLL for (int i = 1; i < MAX_TOKENWISE_OPS; ++i) {  // constant indices keep an argument out of slow memory
    if (i == index) op = job->items[i];
  }
  return op;
}

// All barriers are unconditional, because some drivers duplicate the code that follows a conditional one. QUANTIZE can
// only be the last op.
KERNEL tokenwise(global float* arena, global const float* restrict constants, global KV_TYPE* cache, TokenwiseJob job) {
  local Floats sums[PARTIAL_COUNT / CHUNK], squares[PARTIAL_COUNT / CHUNK];
  local int shared_abs_max;
  const int row = job.first_row + get_group_id(0);
  if (LOCAL_ID == 0) shared_abs_max = 0;
  int index = 0;
  do {
    const TokenwiseParams op = get_op(&job, index);
    const int action = row < op.first_row ? ABSENT : op.action;
    global const float *x = get_row(arena, op.x, row), *second = get_row(arena, op.second, row);
    global float* y = get_row(arena, op.y, row);
    const bool is_row_norm = action == NORM && op.size == op.width, centered = is_row_norm && op.parameter;
    if (centered) sum_across_group(x, 0, 0, false, op.size, sums);
    SYNC();
    const float mean = centered ? sum_partials(sums) / op.size : 0;
    if (is_row_norm) sum_across_group(x, 0, mean, true, op.size, squares);
    SYNC();
    if (is_row_norm) {
      normalize_segment(op, constants, x, y, mean, sum_partials(squares), LOCAL_ID, GROUP);
    } else if (action == NORM) {
      normalize_segments(op, constants, x, y);
    } else if (action == ROPE) {
      apply_rope(op, x, second, get_row(arena, op.third, row), y);
    } else if (action == WRITE_CACHE) {
      write_cache(op, arena, constants, cache, TABLE(KVRange, job.kv_ranges)[row], row);
    } else if (action == ADD || action == ACTIVATE) {
      FOR_EACH_CHUNK(offset, op.width) {
        const int count = op.width - offset;
        const Floats v = load(x + offset, count), other = op.second.stride ? load(second + offset, count) : (Floats)(1);
        store(y + offset, action == ADD ? v + other : apply_activation(op.parameter, v) * other, count);
      }
    }
    SYNC();
  } while (++index < job.count);
  TokenwiseParams last = get_op(&job, job.count - 1);
  if (last.action != QUANTIZE || row < last.first_row) last.width = 0;
  quantize_row(last, arena, constants, job.inputs, row, sums, &shared_abs_max);
}
