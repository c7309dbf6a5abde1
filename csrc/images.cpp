// One pass of a separable resampling filter, in Pillow's fixed-point arithmetic, which vision models were trained with.
#include <algorithm>
#include <cstring>

#include "bindings.h"
#include "core/common.h"
#include "gil.h"

namespace edgeinfer {
namespace {

constexpr int kFractionBits = 22;
constexpr int kChannelCount = 3;
constexpr int kStripRows = 32;
constexpr int kBlockBytes = kStripRows * kChannelCount;  // bytes filtered per vectorized loop

// output[i] is the sum over t of weights[i][t] * input[starts[i] + t].
struct Filter {
  const int32_t *starts, *weights;
  size_t output_count, tap_count;
};

// Computes `count` contiguous bytes (at most kBlockBytes) of one output. The inputs of successive taps are `stride`
// apart.
[[gnu::always_inline]] inline void apply_taps(const Filter& filter, size_t output_index, const uint8_t* inputs,
                                              size_t stride, size_t count, uint8_t* result) {
  uint32_t sums[kBlockBytes];  // unsigned, so that overflow is defined for any weights
  std::fill_n(sums, kBlockBytes, 1u << (kFractionBits - 1));
  inputs += filter.starts[output_index] * stride;
  for (size_t tap = 0; tap < filter.tap_count; ++tap, inputs += stride) {
    const uint32_t weight = filter.weights[output_index * filter.tap_count + tap];
    for (size_t i = 0; i < count; ++i) sums[i] += weight * inputs[i];
  }
  for (size_t i = 0; i < count; ++i) result[i] = std::clamp(static_cast<int32_t>(sums[i]) >> kFractionBits, 0, 255);
}

[[gnu::always_inline]] inline void filter_vertically(const Filter& filter, const uint8_t* pixels, size_t width,
                                                     uint8_t* result) {
  const size_t row_bytes = width * kChannelCount;
  for (size_t y = 0; y < filter.output_count; ++y, result += row_bytes) {
    size_t offset = 0;
    for (; offset + kBlockBytes <= row_bytes; offset += kBlockBytes)
      apply_taps(filter, y, pixels + offset, row_bytes, kBlockBytes, result + offset);
    apply_taps(filter, y, pixels + offset, row_bytes, row_bytes - offset, result + offset);
  }
}

// Transposes each strip of kStripRows rows, so that the vertical kernel applies.
[[gnu::always_inline]] inline void filter_horizontally(const Filter& filter, const uint8_t* pixels, size_t height,
                                                       size_t width, uint8_t* result) {
  std::vector<uint8_t> strip(width * kBlockBytes);
  uint8_t column[kBlockBytes];
  for (size_t top = 0; top < height; top += kStripRows) {
    const size_t row_count = std::min<size_t>(kStripRows, height - top);
    for (size_t y = 0; y < row_count; ++y) {
      const uint8_t* row = pixels + (top + y) * width * kChannelCount;
      uint8_t* transposed = strip.data() + y * kChannelCount;
      for (size_t x = 0; x < width; ++x)
        std::memcpy(transposed + x * kBlockBytes, row + x * kChannelCount, kChannelCount);
    }
    for (size_t x = 0; x < filter.output_count; ++x) {
      apply_taps(filter, x, strip.data(), kBlockBytes, kBlockBytes, column);
      const size_t row_bytes = filter.output_count * kChannelCount;
      uint8_t* destination = result + top * row_bytes + x * kChannelCount;
      for (size_t y = 0; y < row_count; ++y)
        std::memcpy(destination + y * row_bytes, column + y * kChannelCount, kChannelCount);
    }
  }
}

struct FilterPass {
  Filter filter;
  const uint8_t* pixels;
  size_t height, width;
  bool is_horizontal;
  uint8_t* result;

  [[gnu::always_inline]] void run() const {
    is_horizontal ? filter_horizontally(filter, pixels, height, width, result)
                  : filter_vertically(filter, pixels, width, result);
  }
};

#ifdef __x86_64__
// Baseline x86-64 (SSE2) has no packed 32-bit multiply.
[[gnu::target("avx2")]] void run_with_avx2(const FilterPass& pass) { pass.run(); }
#endif

void dispatch_pass(const FilterPass& pass) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return run_with_avx2(pass);
#endif
  pass.run();
}

Array<uint8_t> filter_pixels(const Array<uint8_t>& pixels, int axis, const Array<int32_t>& starts,
                             const Array<int32_t>& weights) {
  require(pixels.ndim() == 3 && pixels.shape(2) == kChannelCount && (axis == 0 || axis == 1),
          "pixels must have the shape (height, width, 3), and axis must be 0 or 1");
  require(starts.ndim() == 1 && weights.ndim() == 2 && weights.shape(0) == starts.size(),
          "starts must have the shape (output_count,), and weights (output_count, tap_count)");
  const std::vector<int32_t> starts_copy = to_vector(starts);  // a private copy, which cannot change after validation
  const Filter filter = {starts_copy.data(), weights.data(), size_t(starts.size()), size_t(weights.shape(1))};
  for (size_t i = 0; i < filter.output_count; ++i) {
    require(filter.starts[i] >= 0 && filter.starts[i] + weights.shape(1) <= pixels.shape(axis),
            "starts puts a tap outside pixels");
  }
  std::vector<py::ssize_t> shape(pixels.shape(), pixels.shape() + 3);
  shape[axis] = filter.output_count;
  Array<uint8_t> result(shape);
  const FilterPass pass = {filter,    pixels.data(),        size_t(pixels.shape(0)), size_t(pixels.shape(1)),
                           axis == 1, result.mutable_data()};
  {
    const WithoutGil released;
    dispatch_pass(pass);
  }
  return result;
}

}  // namespace

void bind_images(py::module_& module) { module.def("filter_pixels", filter_pixels); }

}  // namespace edgeinfer
