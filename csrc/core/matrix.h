// Weight matrices: number formats and packed memory layouts. docs/formats.md describes the quantization.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <vector>

#include "core/buffer.h"

namespace edgeinfer {

constexpr int kBlock = 64;     // inputs per Hadamard rotation; k is padded to a multiple
constexpr int kGroup = 32;     // inputs per integer scale of an int4 matrix
constexpr int kInt16Run = 16;  // inputs whose int8 products the AVX2 kernel accumulates in int16
constexpr int kPanel = 64;     // outputs per matmul task; n is padded to a multiple
// The maximum k. 127 * 128 * kMaxDepth is below 2^31, so a dot product fits int32.
constexpr int kMaxDepth = 1 << 17;

// An int4 weight is a code in [-8, 7] times its group's entry in this table, and always fits int8. A negative scale
// mirrors the asymmetric code range.
using GroupScales = std::array<int8_t, 16>;
constexpr GroupScales kGroupScales = {6, 7, 8, 9, 10, 11, 13, 15, -6, -7, -8, -9, -10, -11, -13, -15};

enum class Format {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kInt4,
  // int8 stored as two 4-bit planes: weight = 16 * high + low + 8. The high plane alone approximates the matmul.
  kInt8Planes,
};

constexpr bool is_quantized(Format format) { return format >= Format::kInt8; }

// Returns the size of `count` weights in the unpacked row format that files use.
constexpr size_t get_stored_bytes(Format format, size_t count) {
  switch (format) {
    case Format::kFloat32:
      return 4 * count;
    case Format::kFloat16:
    case Format::kBFloat16:
      return 2 * count;
    case Format::kInt4:
      return count / 2;
    default:
      return count;
  }
}

// The packing that a kernel set requires.
struct WeightLayout {
  int strip;            // outputs that are interleaved in memory: 16 or 64
  uint8_t xor_mask_i8;  // applied to each byte; 0x80 (int8) and 0x88 (int4) make the codes unsigned
  uint8_t xor_mask_i4;
  bool multi_stream = false;       // strip i of each panel directly follows strip i of the previous panel
  bool extracts_outliers = false;  // the int8 kernel requires inputs within Matrix::input_limits()
  bool operator==(const WeightLayout&) const = default;

  constexpr int line_bytes() const { return 4 * strip; }  // four int8 inputs of a strip, or eight int4 inputs
  constexpr int stream_count() const { return multi_stream ? kPanel / strip : 1; }
};

// The preprocessing of a quantized matrix's input, before the Hadamard rotation.
struct InputTransform {
  std::vector<float> smoothing_scales;  // multiply the input elementwise, as in SmoothQuant
  std::vector<float> center;            // empty, or the row that was subtracted from every weight row
  bool operator==(const InputTransform&) const = default;
};

// External storage of an int8 matrix: an accelerator's own layout, in memory that the CPU can read.
class ExternalStorage {
 public:
  virtual ~ExternalStorage() = default;
  virtual void get_row(int row, int8_t* weights) const = 0;
  // Multiplies `row_count` rows of `codes` by one panel. Writes the exact accumulators as [row_count][kPanel].
  virtual void sum(int panel, const int8_t* codes, size_t stride, int row_count, int32_t* sums) const = 0;
  // Returns the address of a panel, for prefetching.
  virtual const void* address(int panel) const = 0;
};

// A packed matrix of n outputs by k inputs.
//
// A quantized matrix is a sequence of strips, each of which a kernel reads sequentially:
//   int8  [k / 4][strip][4 bytes]
//   int4  per block of 64 inputs, [strip] bytes with the scale indices of its two groups (low nibble first), then
//         [8][strip][4 bytes], where byte i holds inputs i (low nibble) and i + 4 out of eight
// With WeightLayout::multi_stream, strip 0 of all panels comes first, then strip 1 of all panels, and so on.
// A float matrix is a sequence of panels, [k][kPanel].
class Matrix {
 public:
  struct Shape {
    Format format;
    int n, k;
  };

  // Allocates the matrices contiguously in one buffer, so that small ones also get huge pages. Each matrix releases its
  // own pages when it is destroyed.
  static std::vector<std::shared_ptr<Matrix>> allocate(const std::vector<Shape>& shapes, WeightLayout layout);
  static size_t get_size_bytes(Shape shape);
  // Returns the shape and input transform without the weights, for a program whose weights are on a device.
  std::shared_ptr<const Matrix> clone_metadata() const;

  // Packs rows from the file format. Per row, `codes` has row_bytes() bytes, `scales` one float, and `groups` (int4
  // only) one byte per block. Threads may set disjoint rows concurrently.
  void set_rows(int first_row, int total_row_count, const uint8_t* codes, const float* scales, const uint8_t* groups);
  void set_input_transform(InputTransform input_transform);
  // Unpacks the depth() integer weights of one row of a quantized matrix.
  void get_row(int row, int8_t* weights) const;

  // Two limits per kInt16Run inputs: one for the first two inputs of every four, and one for the last two. Each is the
  // largest squared norm of those inputs for which the dot product with any row is guaranteed to fit int16.
  // Empty unless WeightLayout::extracts_outliers is set.
  const std::vector<uint16_t>& input_limits() const { return input_limits_; }

  // Switches an int8 matrix to external storage and releases its own memory, after which data() must not be read.
  // This and restore_own_storage() preserve the weights, but must not run concurrently with a batch that uses them.
  void move_to_external_storage(std::unique_ptr<const ExternalStorage> storage) const;
  void restore_own_storage() const;
  const ExternalStorage* external_storage() const { return external_storage_.get(); }

  Format format() const { return shape_.format; }
  int n() const { return shape_.n; }
  int k() const { return shape_.k; }
  int depth() const { return depth(shape_); }
  int panels() const { return ceil_div(n(), kPanel); }
  size_t row_bytes() const { return get_stored_bytes(format(), depth()); }
  const WeightLayout& layout() const { return layout_; }
  const InputTransform& input_transform() const { return input_transform_; }
  const float* scales() const { return scales_.data(); }

  // Returns the address of the strip or panel that starts at row `output`.
  uint8_t* data(int output, int plane = 0) const {
    const size_t plane_start = static_cast<size_t>(plane) * panels() * kPanel;
    if (stream_count() == 1) return data_ + (plane_start + output) * get_plane_row_bytes(shape_);
    const int stored_row = output % kPanel * panels() + output / kPanel * layout_.strip;
    return data_ + (plane_start + stored_row) * get_plane_row_bytes(shape_);
  }
  // The number of sequential memory streams that a pass over the panels reads, and the distance between them.
  int stream_count() const { return is_quantized(format()) ? layout_.stream_count() : 1; }
  size_t strip_stride() const { return data(layout_.strip) - data(0); }

 private:
  Matrix(Shape shape, WeightLayout layout, Buffer buffer);
  static int depth(Shape shape) { return is_quantized(shape.format) ? round_up(shape.k, kBlock) : shape.k; }
  static size_t get_plane_row_bytes(Shape shape) {
    const bool is_4bit = shape.format == Format::kInt4 || shape.format == Format::kInt8Planes;
    return is_4bit ? depth(shape) / kBlock * (kBlock / 2 + 1) : get_stored_bytes(shape.format, depth(shape));
  }
  void update_input_limits(const uint8_t* weights, int row_count);
  void pack_int4_rows(int row, int row_count, int plane, const uint8_t* codes, const uint8_t* groups);
  void accumulate_int4_row(int row, int plane, const GroupScales& scales, int8_t* weights) const;

  Shape shape_;
  WeightLayout layout_;
  Buffer buffer_;
  uint8_t* data_;
  mutable std::unique_ptr<const ExternalStorage> external_storage_;
  std::vector<float> scales_;
  InputTransform input_transform_;
  std::vector<uint16_t> input_limits_;
  std::mutex limits_mutex_;
};

// The planes of kInt8Planes are stored as int4 matrices whose scale indices are all 0.
constexpr GroupScales kPlaneScales[2] = {{16}, {1}};
constexpr int kPlanesOffset = 8;

}  // namespace edgeinfer
