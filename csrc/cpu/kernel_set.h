// The interface between the CPU executor and the kernels of one instruction set. Kernels only compute: the caller owns
// threads and memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <span>
#include <utility>

#include "core/batch.h"
#include "core/executor.h"
#include "core/program.h"

namespace edgeinfer {

template <class T>
struct Strided {
  T* data = nullptr;
  size_t stride = 0;  // in elements

  T* operator[](size_t row) const { return data + row * stride; }
  Strided from(size_t row, size_t column = 0) const { return {data ? (*this)[row] + column : nullptr, stride}; }
  explicit operator bool() const { return data; }
};
using Rows = Strided<float>;

// ---- Matmul

// The smoothed, rotated and quantized inputs of a matmul. A token has one quantized row, or two at position 0: that
// token is an attention sink with very large values, so a second row holds its rounding residual.
struct QuantizedInputs {
  struct Info {
    float scale;
    int32_t sum;       // of the codes
    float center_dot;  // dot product of the input with InputTransform::center
    int32_t outlier_count, outlier_sum;
  };
  struct Outlier {
    uint32_t quad;   // input index / 4
    uint32_t codes;  // four input codes, all zero except the outlier
  };
  Strided<int8_t> codes;
  Strided<int32_t> group_starts;  // initial group sums, for 4-bit tiles with unsigned codes
  // With WeightLayout::extracts_outliers: the codes with outliers zeroed, and the initial sum of each run.
  Strided<int8_t> inliers;
  Strided<int32_t> run_starts;
  Strided<Outlier> outliers;  // [outlier][row], in order of runs
  Info* info;

  // A single row is memory-bound, so outlier extraction would only add time.
  static bool should_extract_outliers(int row_count) { return row_count > 1; }

  // A quantized row's four arrays are contiguous, so a tile needs one pointer for all of them. The stride is the
  // smallest odd number of cache lines, so that a tile's rows map to different cache sets.
  static size_t get_row_bytes(size_t depth, bool has_outliers) {
    return round_up(depth + depth / kGroup * 4 + has_outliers * (depth + depth / kInt16Run * 4), kCacheLine) |
           kCacheLine;
  }
  void set_layout(size_t depth, bool has_outliers) {
    codes.stride = get_row_bytes(depth, has_outliers);
    inliers = codes.from(0, depth);
    group_starts = {reinterpret_cast<int32_t*>(codes.data + (1 + has_outliers) * depth), codes.stride / 4};
    run_starts = group_starts.from(0, depth / kGroup);
  }
};

// The K block size of a matmul with several row tiles. One block of weights stays in cache across the tiles.
constexpr int kDepthBlock = 2048;

// y = function(x * weight + bias) * factor + addend, for one panel of the weight. Pointers start at the first row,
// and at the panel's first column. Integer sums are exact.
struct PanelMatmul {
  const Matrix* weight;
  int panel, rows;
  Rows x;                         // for a float matrix
  const QuantizedInputs* inputs;  // for a quantized matrix
  const int* input_row_offsets;   // token r has the quantized rows [input_row_offsets[r], input_row_offsets[r + 1])
  const float* bias;
  std::optional<Function> function;
  Rows factor, addend, y;
  bool high_plane_only;       // for kInt8Planes: use only the high plane
  int32_t* sums;              // scratch, [quantized rows][kPanel]
  uint8_t* unpacked_weights;  // scratch, kPanel * kDepthBlock
};

// ---- Attention

// The context is divided into segments of this many positions. Their partial results are merged in order, so the
// result is the same whether one task or several compute them.
constexpr int kSegmentRows = 4 * kPageSize;
constexpr int kMaxQueries = 96;  // in one task

constexpr int get_elements_per_word(KVCacheDtype dtype) {
  return dtype == KVCacheDtype::kFloat32 ? 1 : dtype == KVCacheDtype::kInt16 ? 2 : 4;
}

// One KV head's part of a page, in 32-bit words of n = get_elements_per_word(dtype) elements. Integers have a scale per
// position. int16 is more precise than float16, cannot overflow, and multiplies twice as fast as float32.
//   keys [depth / n][kPageSize], key scales [kPageSize], value scales [kPageSize], values [kPageSize / n][depth]
struct HeadLayout {
  int head_size;
  KVCacheDtype dtype;

  int depth() const { return round_up(head_size, 16); }
  int table_words() const { return kPageSize * depth() / get_elements_per_word(dtype); }
  int key_scales() const { return table_words(); }
  int value_scales() const { return table_words() + kPageSize; }
  int values() const { return table_words() + 2 * kPageSize; }
  int words() const { return values() + table_words(); }
  // The size of one query's partial result: its weighted values, its largest score and its sum of weights.
  int partial_floats() const { return depth() + 16; }
};

// The half-open range [begin, end).
struct Span {
  int begin, end;

  int size() const { return end - begin; }
  Span part(int index, int count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
  bool operator==(const Span&) const = default;
};

// Consecutive positions of one sequence, for query heads that share a K/V head.
struct AttentionTask {
  const Attention* op;
  HeadLayout layout;
  Rows q, y;  // start at the first token and the first head
  int rows, heads, position;
  uint32_t* const* pages;      // the address of every page
  const int32_t* page_ids;     // the sequence's block table; entries before every query's window are NO_BLOCK
  size_t head_offset;          // within a page
  const float* key_smoothing;  // if set, the factors of this KV head's cached keys, by which queries are divided
  int first_segment, segments;
  float* partials;  // if set, receives [segments][rows * heads] partial results, and merge_partials writes y
  float* scratch;   // 3 * kMaxQueries * partial_floats()
};

// ---- Attention over a span

constexpr int kSpanKeys = 96;  // keys per block, so that a block's scores stay in the L1 cache

// A thread's scratch memory, in 32-bit words. A word holds one float if `uses_float`, and otherwise four int8 codes.
struct SpanLayout {
  int head_size;
  bool uses_float;

  int depth() const { return round_up(head_size, kGroup); }
  int words(int count) const { return uses_float ? count : count / 4; }
  // For a panel of queries: the queries, the softmax weights, the output totals, and the sums of one matmul.
  size_t work_words() const { return kPanel * (words(depth() + kSpanKeys) + depth() + std::max(depth(), kSpanKeys)); }
  // keys [kSpanKeys][depth], values [depth][kSpanKeys], two floats for each key, and three for each channel
  size_t block_words() const { return 2 * words(kSpanKeys * depth()) + 2 * kSpanKeys + 3 * depth(); }
  size_t scratch_words(int keys) const { return work_words() + ceil_div(keys, kSpanKeys) * block_words(); }
};

// One head of queries that all attend to the same keys. A query's result does not depend on the other queries.
struct SpanTask {
  SpanLayout layout;
  float scale;
  Rows q, k, v, y;  // at the head, and at the first query or key
  int queries, keys;
  uint32_t* scratch;
};

// ---- The delta rule

constexpr int kDeltaTokens = 32;  // in one task

// One op's region of a recurrent state, in floats. The initial state is all zeros.
//   convolution history [taps - 1][width], then for each value head a scale and a [key_size][value_size] matrix
struct DeltaLayout {
  static constexpr int kColumnMultiple = 64;  // state columns are padded to whole strips of any kernel set
  static constexpr int kLine = kCacheLine / sizeof(float);

  DeltaLayout(const Program& program, const DeltaRule& op)
      : width(program.width(op.x)),
        taps(op.conv_weights.size() / width),
        value_heads(op.decay_rates.size()),
        key_heads((width - value_heads * op.value_size) / (2 * op.key_size)),
        key_size(op.key_size),
        columns(round_up(op.value_size, kColumnMultiple)) {}

  size_t scale(size_t head) const { return round_up((taps - 1) * width, kLine) + head * (kLine + key_size * columns); }
  size_t table(size_t head) const { return scale(head) + kLine; }
  size_t floats() const { return scale(value_heads); }
  size_t scratch_stride() const { return std::max(round_up(key_size, kLine), columns); }
  size_t scratch_floats() const { return 3 * kDeltaTokens * scratch_stride(); }

  int width, taps, value_heads, key_heads, key_size, columns;
};

// Consecutive tokens of one sequence, for the value heads that share a key head.
struct DeltaTask {
  const DeltaRule* op;
  DeltaLayout layout;
  Rows x, step, write, y;  // start at the step's first token
  const int* rows;         // `count` token indices within the step
  int count, key_head;
  float* state;
  float* scratch;
};

// ---- Weight quantization

struct WeightRows {
  Format format;  // a float format
  const void* data;
  int rows, k;
};

struct KernelSet {
  const char* name;
  WeightLayout layout;

  void (*norm)(const Norm& op, const float* x, int width, float* y);
  void (*rope)(const float* x, int width, int head_size, const float* cos, const float* sin, int pairs, float* y);
  void (*activate)(Function function, const float* x, const float* factor, int width, float* y);
  void (*add)(const float* x, const float* other, int width, float* y);
  bool (*all_finite)(const float* x, int width);

  // Writes `count` quantized rows, starting at index `first`. `scratch` holds the matrix's depth() floats.
  void (*quantize_input)(const InputTransform& input_transform, const float* x, const QuantizedInputs& quantized,
                         int first, int count, bool for_int4, float* scratch);
  void (*extract_outliers)(const std::vector<uint16_t>& limits, const QuantizedInputs& quantized,
                           int row);  // null unless extracts_outliers
  void (*multiply)(const PanelMatmul& product);
  void (*apply_epilogue)(const PanelMatmul& product);  // the epilogue only; `sums` holds the exact sums
  // Returns the maximum of y[i] + scales[i] * spread.
  float (*compute_upper_bound)(const float* y, const float* scales, int count, float spread);

  void (*write_kv_cache)(HeadLayout layout, const float* k, const float* v, uint32_t* head, int row);
  void (*attend)(const AttentionTask& task);
  void (*merge_partials)(const AttentionTask& task);
  void (*attend_span)(const SpanTask& task);
  void (*delta_rule)(const DeltaTask& task);

  // Adds each column's sum and sum of squares to arrays of k floats.
  void (*measure_columns)(const WeightRows& weights, float* sums, float* squares);
  // Writes the arguments of Matrix::set_rows. `scratch` holds twice the padded k floats.
  void (*quantize_weights)(const WeightRows& weights, const InputTransform& input_transform, Format format,
                           uint8_t* codes, float* scales, uint8_t* groups, float* scratch);
  // Reconstructs one row of float weights from its codes. `scratch` is as for quantize_weights.
  void (*dequantize)(const int8_t* codes, float scale, const InputTransform& input_transform, float* weights,
                     float* scratch);

  uint64_t (*probe_memory)(const uint8_t* from, size_t bytes);
  uint64_t (*probe_arithmetic)();
};

// Returns the kernel sets that this processor supports, fastest last.
const std::vector<const KernelSet*>& get_supported_kernel_sets();

}  // namespace edgeinfer

// Each .cpp file in gemm/ compiles the headers in kernels/ for one instruction set, in its own namespace. It includes
// all other headers before EDGEINFER_BEGIN_TARGET, so that their inline functions remain baseline code that the linker
// may share.
#define EDGEINFER_PRAGMA(text) _Pragma(#text)
#define EDGEINFER_UNROLL EDGEINFER_PRAGMA(GCC unroll 32)
#define EDGEINFER_INLINE inline __attribute__((always_inline))
#ifdef __clang__
#define EDGEINFER_BEGIN_TARGET(features) \
  EDGEINFER_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define EDGEINFER_END_TARGET EDGEINFER_PRAGMA(clang attribute pop)
#else
#define EDGEINFER_BEGIN_TARGET(features) EDGEINFER_PRAGMA(GCC push_options) EDGEINFER_PRAGMA(GCC target(features))
#define EDGEINFER_END_TARGET EDGEINFER_PRAGMA(GCC pop_options)
#endif
