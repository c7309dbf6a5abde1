// Matrix multiplication, with bias, activation, gate and residual in their epilogue. The host defines
//   QUANTIZED  whether the weights are int8 and int4, or floats
//   ROWS       the slots, or rows, that a work-item multiplies by VECTOR outputs, in registers
//   SPLIT      1: a work-group computes one strip, split along the inputs, so that few rows saturate the memory bus
//              0: a work-group computes a tile of TILE_STRIPS strips by many rows, and needs no local memory
//
// A matrix is a series of strips of STRIP outputs, in which adjacent work-items read adjacent words:
//   float  [depth][STRIP]
//   int8   [STRIP] scales, [depth / 4][STRIP][4 bytes]
//   int4   [STRIP] scales, [depth / 8][STRIP][4 bytes] where byte i holds inputs i (low nibble) and i + 4, each plus
//          8, then [depth / 64][STRIP] bytes that index two groups' scales

// The warp-level mma instruction interleaves the rows of four work-items in pairs.
#if defined(DOT_MMA) && QUANTIZED && !SPLIT
#define WARP_TILE 1
#define ROW_OFFSET(r) ((r) / 2 * 8 + (r) % 2)
#else
#define WARP_TILE 0
#define ROW_OFFSET(r) (r)
#endif

#if QUANTIZED

typedef Ints Sums;
#define SLICES (SPLIT ? GROUP / STRIP_ITEMS : 1)  // integer addition is associative
#define INPUT_GROUP 32                       // inputs that share a 4-bit weight's scale

// Four 4-bit codes times their scale, as int8. Each byte is its weight + 128 until the last step, so none carries.
INLINE Words expand_int4(Words codes, Words scale) {
  return ((codes & 0x0f0f0f0fu) * scale + (128 - 8 * scale) * 0x01010101u) ^ 0x80808080u;
}

INLINE Words load_group_scale(global const uint* strip, int column, int depth, int group) {
  global const uchar* indices = (global const uchar*)(strip + STRIP + depth / 8 * STRIP) + group / 2 * STRIP + column;
  const Words index = VEC(convert_uint)(*(global const VEC(uchar)*)indices) >> (group % 2 * 4);
  const Words size = (Words)(0xfdba9876u) >> (index & 7) * 4 & 15;
  return (index & 8) == 0 ? size : -size;
}

// The weights for eight inputs.
INLINE void load_octet(global const uint* strip, int column, bool is_int4, Words scale, int octet, Words* weights) {
  global const Words* lines = (global const Words*)(strip + STRIP + column);
  if (is_int4) {
    const Words codes = lines[octet * STRIP_ITEMS];
    weights[0] = expand_int4(codes, scale), weights[1] = expand_int4(codes >> 4, scale);
  } else {
    weights[0] = lines[2 * octet * STRIP_ITEMS], weights[1] = lines[(2 * octet + 1) * STRIP_ITEMS];
  }
}

#if WARP_TILE

// Two outputs by two rows for this work-item, and 16 by 8 by 32 inputs for its warp.
#define MMA(sums, weights, first, second, inputs)                                                                      \
  {                                                                                                                    \
    int a = sums[0].first, b = sums[1].first, c = sums[0].second, d = sums[1].second;                                  \
    __asm__ volatile(                                                                                                  \
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "                      \
        "{%0,%1,%2,%3};"                                                                                               \
        : "+r"(a), "+r"(b), "+r"(c), "+r"(d)                                                                           \
        : "r"(weights[0].first), "r"(weights[0].second), "r"(weights[1].first), "r"(weights[1].second), "r"(inputs.x), \
          "r"(inputs.y));                                                                                              \
    sums[0].first = a, sums[1].first = b, sums[0].second = c, sums[1].second = d;                                      \
  }

// Each of four work-items loads 16 inputs of a block, for their common outputs and for one row in eight.
INLINE void add_groups(Sums* sums, global const uint* strip, int column, bool is_int4, int depth,
                       global const float* codes, uint stride, int begin, int end) {
  const int quarter = LOCAL_ID % 4;
  __asm__ volatile("bar.warp.sync 0xffffffff;");  // the epilogue may have diverged
  codes += (LOCAL_ID % 32 / 4 - 2 * quarter) * (int)stride;
  _Pragma("unroll 2") for (int block = begin / 2; block < end / 2; ++block) {
    const Words scale = is_int4 ? load_group_scale(strip, column, depth, 2 * block + quarter / 2) : (Words)(0);
    Words first[2], second[2];
    load_octet(strip, column, is_int4, scale, 8 * block + 2 * quarter, first);
    load_octet(strip, column, is_int4, scale, 8 * block + 2 * quarter + 1, second);
    UNROLL for (int r = 0; r < ROWS; r += 2) {
      const uint4 inputs = ((global const uint4*)(codes + ROW_OFFSET(r) * stride))[4 * block + quarter];
      MMA((sums + r), first, x, y, inputs.lo);
      MMA((sums + r), first, z, w, inputs.lo);
      MMA((sums + r), second, x, y, inputs.hi);
      MMA((sums + r), second, z, w, inputs.hi);
    }
  }
}

#else

INLINE void add_groups(Sums* sums, global const uint* strip, int column, bool is_int4, int depth,
                       global const float* codes, uint stride, int begin, int end) {
  for (int group = begin; group < end; ++group) {
    const Words scale = is_int4 ? load_group_scale(strip, column, depth, group) : (Words)(0);
    Words weights[8];
    UNROLL for (int i = 0; i < 4; ++i) load_octet(strip, column, is_int4, scale, 4 * group + i, weights + 2 * i);
#if GROUP == 1
    const int lines = is_int4 ? 4 : 8;
    UNROLL for (int i = 0; i < lines; ++i) PREFETCH(strip + (group * lines + i + 64) * STRIP);
#endif
    UNROLL for (int r = 0; r < ROWS; ++r) {
      global const uint* words = (global const uint*)(codes + r * stride) + 8 * group;
      uint inputs[8];
#if GROUP == 1
      UNROLL for (int i = 0; i < 8; ++i) inputs[i] = words[i];
#else
      vstore8(*(global const uint8*)words, 0, inputs);
#endif
      UNROLL for (int i = 0; i < 8; ++i) sums[r] = add_dots(sums[r], weights[i], inputs[i]);
    }
  }
}

#endif

// Slots past the step's last are padding, whose sums are discarded.
INLINE void add_slice(Sums* sums, global float* arena, const MatmulJob* job, int format, global const uint* strip,
                      int column, int slot, int slice) {
  const View codes = job->inputs.codes;
  const int groups = job->depth / INPUT_GROUP, begin = slice * groups / SLICES, end = (slice + 1) * groups / SLICES;
  if (format == INT4) {
    add_groups(sums, strip, column, true, job->depth, get_row(arena, codes, slot), codes.stride, begin, end);
  } else {
    add_groups(sums, strip, column, false, job->depth, get_row(arena, codes, slot), codes.stride, begin, end);
  }
}

// Scales a slot's sums into `products`, and returns its row, or a negative value. `next` holds the next slot's sums.
INLINE int dequantize_sums(Floats* products, Sums sums, Sums next, global float* arena, const MatmulJob* job,
                       global const uint* strip, int column, int slot) {
  global const int* rows = TABLE(int, job->inputs.rows) + slot;
  global const float2* scales = TABLE(float2, job->inputs.scales) + slot;
  Floats sum = VEC(convert_float)(sums) * scales[0].x;
  if (rows[1] == RESIDUAL) sum += VEC(convert_float)(next) * scales[1].x;
  *products = fma(sum, *(global const Floats*)(strip + column), (Floats)(scales[0].y));
  return rows[0];
}

#else

typedef Floats Sums;
#define SLICES FLOAT_SLICES

INLINE void add_inputs(Sums* sums, global const uint* strip, int column, int format, global const float** x, int begin,
                       int end) {
  _Pragma("unroll 4") for (int k = begin; k < end; ++k) {
    const int offset = k * STRIP + column;
    Floats weights;
    if (format == FLOAT32) {
      weights = *(global const Floats*)(strip + offset);
    } else if (format == FLOAT16) {
      weights = VEC(vloada_half)(0, (global const half*)((global const ushort*)strip + offset));
    } else {
      weights = AS_FLOATS(VEC(convert_uint)(*(global const VEC(ushort)*)((global const ushort*)strip + offset)) << 16);
    }
    UNROLL for (int r = 0; r < ROWS; ++r) sums[r] = fma((Floats)(x[r][k]), weights, sums[r]);
  }
}

INLINE void add_slice(Sums* sums, global float* arena, const MatmulJob* job, int format, global const uint* strip,
                      int column, int row, int slice) {
  const int begin = slice * job->depth / SLICES, end = (slice + 1) * job->depth / SLICES;
  global const float* x[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) x[r] = get_row(arena, job->x, min(row + r, job->end_slot - 1));
  if (format == BFLOAT16) {
    add_inputs(sums, strip, column, BFLOAT16, x, begin, end);
  } else if (format == FLOAT16) {
    add_inputs(sums, strip, column, FLOAT16, x, begin, end);
  } else {
    add_inputs(sums, strip, column, FLOAT32, x, begin, end);
  }
}

INLINE int dequantize_sums(Floats* products, Sums sums, Sums next, global float* arena, const MatmulJob* job,
                       global const uint* strip, int column, int row) {
  *products = sums;
  return row < job->end_slot ? row : ABSENT;
}

#endif

INLINE void run_epilogue(global float* arena, global const float* constants, MatmulParams params, bool is_gate, int row,
                         int output, Floats v) {
  const int count = params.outputs - output;
  if (row < params.first_row || count <= 0) return;
  global float* y = get_row(arena, params.y, row) + output;
  if (params.bias != ABSENT) v += load(constants + params.bias + output, count);
  if (params.function != ABSENT) v = apply_activation(params.function, v);
  if (is_gate) v *= load(y, count);
  if (params.addend.stride) v += load(get_row(arena, params.addend, row) + output, count);
  store(y, v, count);
}

// Row tiles vary fastest in the grid, so that concurrent work-groups read the same weights.
KERNEL matmul(global float* arena, global const float* restrict constants, global const uint* restrict weights0,
                global const uint* restrict weights1, global const uint* restrict weights2,
                global const uint* restrict weights3, MatmulJob job) {
#if SPLIT
  local Sums partials[SLICES][ROWS][STRIP_ITEMS];
  const int item_column = LOCAL_ID % STRIP_ITEMS, slot = job.first_slot + get_group_id(0) * ROWS;
#elif WARP_TILE
  const int warp = LOCAL_ID / 32, column_warps = TILE_STRIPS / 2,
            item_column = warp % column_warps * 8 + LOCAL_ID % 32 / 4;
  const int warp_tile = get_group_id(0) * (GROUP / 32 / column_warps) + warp / column_warps;
  if (job.first_slot + warp_tile * 4 * ROWS >= job.end_slot) return;
  const int slot = job.first_slot + warp_tile * 4 * ROWS + LOCAL_ID % 4 * 2;
#else
  const int item_column = LOCAL_ID % (TILE_STRIPS * STRIP_ITEMS);
  const int slot = job.first_slot + get_global_id(0) / (TILE_STRIPS * STRIP_ITEMS) * ROWS;
  if (slot >= job.end_slot) return;
#endif
  const int index = get_group_id(1) * TILE_STRIPS + item_column / STRIP_ITEMS,
            column = item_column % STRIP_ITEMS * VECTOR;

  MatmulParams params = job.matmuls[0];
  global const uint* weights = weights0;
  int strip_index = index;
#define SELECT_MATMUL(i)                     \
  if (index >= job.matmuls[i - 1].end_strip) \
    params = job.matmuls[i], weights = weights##i, strip_index = index - job.matmuls[i - 1].end_strip
  SELECT_MATMUL(1);
  SELECT_MATMUL(2);
  SELECT_MATMUL(3);

  for (int is_gate = 0; is_gate <= job.gated; ++is_gate) {
    if (is_gate) params = job.matmuls[1], weights = weights1;
    global const uint* strip = weights + (size_t)strip_index * params.strip_words;
    Floats products;
#if SPLIT
    for (int slice = LOCAL_ID / STRIP_ITEMS; slice < SLICES; slice += GROUP / STRIP_ITEMS) {
      Sums sums[ROWS];
      UNROLL for (int r = 0; r < ROWS; ++r) sums[r] = 0;
      add_slice(sums, arena, &job, params.format, strip, column, slot, slice);
      UNROLL for (int r = 0; r < ROWS; ++r) partials[slice][r][item_column] = sums[r];
    }
    SYNC();
    for (int r = LOCAL_ID / STRIP_ITEMS; r < ROWS; r += GROUP / STRIP_ITEMS) {
      Sums total = 0, next = 0;
      _Pragma("unroll 16") for (int slice = 0; slice < SLICES; ++slice) {
        total += partials[slice][r][item_column];
        if (QUANTIZED & (ROWS > 1)) next += partials[slice][r | 1][item_column];
      }
      const int row = dequantize_sums(&products, total, next, arena, &job, strip, column, slot + r);
      run_epilogue(arena, constants, params, is_gate, row, strip_index * STRIP + column, products);
    }
    SYNC();
#else
    Sums totals[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) totals[r] = 0;
    for (int slice = 0; slice < SLICES; ++slice) {
      Sums sums[ROWS];
      UNROLL for (int r = 0; r < ROWS; ++r) sums[r] = 0;
      add_slice(sums, arena, &job, params.format, strip, column, slot, slice);
      UNROLL for (int r = 0; r < ROWS; ++r) totals[r] += sums[r];
    }
    // The totals shift through the registers, so that the epilogue is compiled once.
    _Pragma("unroll 1") for (int r = 0; r < ROWS; ++r) {
      const int row =
          dequantize_sums(&products, totals[0], totals[ROWS > 1], arena, &job, strip, column, slot + ROW_OFFSET(r));
      run_epilogue(arena, constants, params, is_gate, row, strip_index * STRIP + column, products);
      UNROLL for (int i = 1; i < ROWS; ++i) totals[i - 1] = totals[i];
    }
#endif
  }
}
