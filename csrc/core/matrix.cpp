#include "core/matrix.h"

#include <algorithm>
#include <cstring>

namespace edgeinfer {
namespace {

constexpr int kQuadBytes = 4;  // a quad is the 4 bytes that one lane of a dot-product instruction reads
constexpr int kInt4BlockBytes = kBlock / 2 + 1;
constexpr int kMaxInputLimit = UINT16_MAX - 1;  // so that a saturated uint16 sum exceeds every limit

// Copies word j of source row i, XORed with `xor_mask`, to word j * target_stride + i of `target`.
template <class Word>
void transpose(const uint8_t* source, size_t source_stride_bytes, int row_count, int word_count, uint8_t* target,
               int target_stride, Word xor_mask = 0) {
  for (int word = 0; word < word_count; ++word) {
    for (int row = 0; row < row_count; ++row) {
      Word value;
      std::memcpy(&value, source + row * source_stride_bytes + word * sizeof value, sizeof value);
      value ^= xor_mask;
      std::memcpy(target + (static_cast<size_t>(word) * target_stride + row) * sizeof value, &value, sizeof value);
    }
  }
}

// Equivalent to transpose<uint32_t>, in 4x4 tiles. It dominates the load time of a packed model.
void transpose_quads(const uint8_t* source, size_t source_stride_bytes, int row_count, int quad_count, uint8_t* target,
                     int target_stride, uint8_t xor_mask) {
  using Quads = uint32_t __attribute__((vector_size(16)));
  const uint32_t word_mask = xor_mask * 0x01010101u;
  const int vector_row_count = row_count / 4 * 4;
  for (int quad = 0; quad < quad_count; quad += 4) {
    for (int row = 0; row < vector_row_count; row += 4) {
      Quads in[4];
      for (int i = 0; i < 4; ++i) std::memcpy(&in[i], source + (row + i) * source_stride_bytes + quad * kQuadBytes, 16);
      for (int i = 0; i < 4; ++i) {
        const Quads out = Quads{in[0][i], in[1][i], in[2][i], in[3][i]} ^ word_mask;
        std::memcpy(target + (static_cast<size_t>(quad + i) * target_stride + row) * kQuadBytes, &out, 16);
      }
    }
  }
  transpose(source + vector_row_count * source_stride_bytes, source_stride_bytes, row_count - vector_row_count,
            quad_count, target + vector_row_count * kQuadBytes, target_stride, word_mask);
}

// Extracts the high (0) or low (1) 4-bit plane of int8 weights, in the file order of int4 codes.
void extract_plane(const uint8_t* weights, size_t count, int plane, uint8_t* codes) {
  for (size_t i = 0; i < count; i += 8) {
    uint32_t first, second;
    std::memcpy(&first, weights + i, 4);
    std::memcpy(&second, weights + i + 4, 4);
    const uint32_t high = (first >> 4 & 0x0f0f0f0f) | (second & 0xf0f0f0f0);
    const uint32_t low = ((first & 0x0f0f0f0f) | (second << 4 & 0xf0f0f0f0)) ^ 0x88888888;
    std::memcpy(codes + i / 2, plane == 0 ? &high : &low, 4);
  }
}

}  // namespace

Matrix::Matrix(Shape shape, WeightLayout layout, Buffer buffer)
    : shape_(shape), layout_(layout), buffer_(std::move(buffer)), data_(buffer_.data()) {
  if (!is_quantized(shape.format)) return;
  scales_.resize(panels() * kPanel);
  input_transform_.smoothing_scales.resize(shape.k, 1);
  if (layout.extracts_outliers && shape.format != Format::kInt4)
    input_limits_.resize(depth() / kInt16Run * 2, kMaxInputLimit);
}

size_t Matrix::get_size_bytes(Shape shape) {
  require(shape.n >= 1 && shape.n <= kMaxSize, "n=", shape.n, " is outside [1, ", kMaxSize, "]");
  require(shape.k >= 1 && shape.k <= kMaxDepth, "k=", shape.k, " is outside [1, ", kMaxDepth, "]");
  return round_up(shape.n, kPanel) * get_plane_row_bytes(shape) * (shape.format == Format::kInt8Planes ? 2 : 1);
}

std::vector<std::shared_ptr<Matrix>> Matrix::allocate(const std::vector<Shape>& shapes, WeightLayout layout) {
  size_t total_bytes = 0;
  for (const Shape& shape : shapes) total_bytes += get_size_bytes(shape);
  const Buffer buffer(total_bytes);
  std::vector<std::shared_ptr<Matrix>> matrices;
  size_t offset = 0;
  for (const Shape& shape : shapes) {
    matrices.emplace_back(new Matrix(shape, layout, buffer.slice(offset, get_size_bytes(shape))));
    offset += get_size_bytes(shape);
  }
  return matrices;
}

std::shared_ptr<const Matrix> Matrix::clone_metadata() const {
  std::shared_ptr<Matrix> clone(new Matrix(shape_, layout_, Buffer()));
  clone->input_transform_ = input_transform_;
  return clone;
}

void Matrix::set_input_transform(InputTransform input_transform) {
  require(is_quantized(format()), "an input transform requires a quantized matrix");
  require(std::ssize(input_transform.smoothing_scales) == k(), "smoothing_scales must have k=", k(), " values");
  require(input_transform.center.empty() || std::ssize(input_transform.center) == k(),
          "center must be empty or have k=", k(), " values");
  input_transform_ = std::move(input_transform);
}

void Matrix::set_rows(int first_row, int total_row_count, const uint8_t* codes, const float* scales,
                      const uint8_t* groups) {
  require(first_row >= 0 && total_row_count >= 0 && total_row_count <= n() - first_row, total_row_count,
          " rows from first_row=", first_row, " do not fit n=", n());
  require(!external_storage_, "a matrix in external storage is read-only");
  if (is_quantized(format())) std::copy_n(scales, total_row_count, scales_.begin() + first_row);
  // The quads of 16 aligned rows fill one cache line, and belong to one strip.
  constexpr int kRowsPerIteration = 16;
  std::vector<uint8_t> plane_codes(format() == Format::kInt8Planes ? kRowsPerIteration * depth() / 2 : 0);
  for (int index = 0, row_count; index < total_row_count; index += row_count) {
    const int row = first_row + index;
    const int strip_offset = row % layout_.strip;
    const int panel_offset = row % kPanel;
    const uint8_t* source = codes + index * row_bytes();
    row_count = std::min(total_row_count - index, kRowsPerIteration - row % kRowsPerIteration);
    if (!input_limits_.empty()) update_input_limits(source, row_count);
    switch (format()) {
      case Format::kFloat32:
        transpose<uint32_t>(source, row_bytes(), row_count, k(), data(row - panel_offset) + 4 * panel_offset, kPanel);
        break;
      case Format::kFloat16:
      case Format::kBFloat16:
        transpose<uint16_t>(source, row_bytes(), row_count, k(), data(row - panel_offset) + 2 * panel_offset, kPanel);
        break;
      case Format::kInt8:
        transpose_quads(source, row_bytes(), row_count, depth() / kQuadBytes,
                        data(row - strip_offset) + kQuadBytes * strip_offset, layout_.strip, layout_.xor_mask_i8);
        break;
      case Format::kInt4:
        pack_int4_rows(row, row_count, 0, source, groups + static_cast<size_t>(index) * (depth() / kBlock));
        break;
      case Format::kInt8Planes:
        for (int plane = 0; plane < 2; ++plane) {
          extract_plane(source, row_count * row_bytes(), plane, plane_codes.data());
          pack_int4_rows(row, row_count, plane, plane_codes.data(), nullptr);
        }
    }
  }
}

void Matrix::update_input_limits(const uint8_t* weights, int row_count) {
  using Pairs = int16_t __attribute__((vector_size(kInt16Run)));
  using Sums = uint16_t __attribute__((vector_size(kInt16Run)));
  using Quads = uint32_t __attribute__((vector_size(kInt16Run)));
  // Squared norms are rounded up to multiples of kNormUnit and stored in that unit, so that they fit int16.
  constexpr int kNormUnit = 8;
  const size_t stride = row_bytes();
  std::vector<uint16_t> limits(input_limits_.size());
  for (size_t run = 0; run < limits.size() / 2; ++run, weights += kInt16Run) {
    Pairs max_squared_norms = Pairs{} + 1;
    for (int row = 0; row < row_count; ++row) {
      Sums bytes;
      std::memcpy(&bytes, weights + row * stride, kInt16Run);
      const Pairs first = (Pairs)(bytes << 8) >> 8, second = (Pairs)bytes >> 8;
      Quads sums = (Quads)(((Sums)(first * first) + (Sums)(second * second) + (kNormUnit - 1)) / kNormUnit);
      sums += Quads{sums[2], sums[3], sums[0], sums[1]};
      sums += Quads{sums[1], sums[0], sums[3], sums[2]};
      max_squared_norms = max_squared_norms > (Pairs)sums ? max_squared_norms : (Pairs)sums;
    }
    for (int half = 0; half < 2; ++half) {
      limits[2 * run + half] = std::min(INT16_MAX * INT16_MAX / (max_squared_norms[half] * kNormUnit), kMaxInputLimit);
    }
  }
  const std::scoped_lock lock(limits_mutex_);
  std::ranges::transform(limits, input_limits_, input_limits_.begin(), std::ranges::min);
}

void Matrix::pack_int4_rows(int row, int row_count, int plane, const uint8_t* codes, const uint8_t* groups) {
  const int strip = layout_.strip, strip_offset = row % strip, blocks = depth() / kBlock;
  uint8_t* target = data(row - strip_offset, plane);
  for (int block = 0; block < blocks; ++block, target += strip * kInt4BlockBytes) {
    if (groups) transpose<uint8_t>(groups + block, blocks, row_count, 1, target + strip_offset, strip);
    transpose_quads(codes + block * kBlock / 2, depth() / 2, row_count, kBlock / 2 / kQuadBytes,
                    target + strip + kQuadBytes * strip_offset, strip, layout_.xor_mask_i4);
  }
}

void Matrix::get_row(int row, int8_t* weights) const {
  require(is_quantized(format()) && row >= 0 && row < n(), "row=", row,
          " is out of range, or the matrix is not quantized");
  if (external_storage_) return external_storage_->get_row(row, weights);
  if (format() == Format::kInt8) {
    const int strip_offset = row % layout_.strip;
    const uint8_t* source = data(row - strip_offset) + kQuadBytes * strip_offset;
    transpose<uint32_t>(source, kQuadBytes * layout_.strip, depth() / kQuadBytes, 1,
                        reinterpret_cast<uint8_t*>(weights), 0, layout_.xor_mask_i8 * 0x01010101u);
  } else if (format() == Format::kInt4) {
    std::fill_n(weights, depth(), 0);
    accumulate_int4_row(row, 0, kGroupScales, weights);
  } else {
    std::fill_n(weights, depth(), kPlanesOffset);
    for (int plane = 0; plane < 2; ++plane) accumulate_int4_row(row, plane, kPlaneScales[plane], weights);
  }
}

void Matrix::move_to_external_storage(std::unique_ptr<const ExternalStorage> storage) const {
  require(format() == Format::kInt8 && !external_storage_,
          "external storage requires an int8 matrix that does not use it yet");
  external_storage_ = std::move(storage);
  buffer_.release_pages(get_size_bytes(shape_));
}

void Matrix::restore_own_storage() const {
  if (!external_storage_) return;
  const int strip = layout_.strip;
  std::vector<int8_t> strip_rows(strip * row_bytes());
  for (int first_row = 0; first_row < n(); first_row += strip) {
    const int row_count = std::min(strip, n() - first_row);
    for (int i = 0; i < row_count; ++i) external_storage_->get_row(first_row + i, &strip_rows[i * row_bytes()]);
    transpose_quads(reinterpret_cast<uint8_t*>(strip_rows.data()), row_bytes(), row_count, depth() / kQuadBytes,
                    data(first_row), strip, layout_.xor_mask_i8);
  }
  external_storage_.reset();
}

void Matrix::accumulate_int4_row(int row, int plane, const GroupScales& scales, int8_t* weights) const {
  const int strip = layout_.strip, strip_offset = row % strip;
  const uint8_t* source = data(row - strip_offset, plane);
  for (int block = 0; block < depth() / kBlock; ++block, source += strip * kInt4BlockBytes) {
    for (int i = 0; i < kBlock; ++i) {
      const uint8_t packed_byte =
          source[strip + (i / 8 * strip + strip_offset) * kQuadBytes + i % kQuadBytes] ^ layout_.xor_mask_i4;
      const int code = static_cast<int8_t>(i % 8 < 4 ? packed_byte << 4 : packed_byte) >> 4;
      *weights++ += code * scales[source[strip_offset] >> (i / kGroup * 4) & 15];
    }
  }
}

}  // namespace edgeinfer
