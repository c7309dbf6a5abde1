// The NPU's native layouts for the int8 matmul C = A * B. Row-major A and C would take fewer passes over the
// weights, but an RK3588 was measured at 554 GOPS with them and 1877 with these, for 128 x 1024 x 8192.
//   A  [k / 16][m][16]           inputs; m is the context's row count, even if fewer rows are in use
//   B  [n / 32][k / 32][32][32]  weights; a tile is 32 outputs by 32 inputs
//   C  [n / 4][m][4]             int32 sums
#pragma once

#include <compare>

#include "cpu/kernel_set.h"

namespace edgeinfer::rknpu {

// The innermost dimensions of A, B and C.
constexpr int kInputGroupSize = 16;
constexpr int kTileSize = 32;
constexpr int kSumGroupSize = 4;

struct MatmulShape {
  int m, k, n;

  size_t a_bytes() const { return static_cast<size_t>(m) * k; }
  size_t b_bytes() const { return static_cast<size_t>(k) * n; }
  size_t c_bytes() const { return sizeof(int32_t) * m * n; }
  std::string to_string() const { return std::to_string(m) + " x " + std::to_string(k) + " x " + std::to_string(n); }
  auto operator<=>(const MatmulShape&) const = default;
};

// Writes the first `count` inputs of one row of A. `count` is a multiple of kTileSize.
inline void write_inputs(const int8_t* inputs, int count, int row, int m, int8_t* a) {
  for (int i = 0; i < count; i += kInputGroupSize) {
    std::memcpy(a + i * m + row * kInputGroupSize, inputs + i, kInputGroupSize);
  }
}

// Returns the offset in B of an output's first 32 weights. Each further 32 are one tile later.
inline size_t get_weight_offset(int output, int k) {
  return static_cast<size_t>(output / kTileSize) * kTileSize * k + output % kTileSize * kTileSize;
}

inline void write_weights(const int8_t* weights, int k, int output, int8_t* b) {
  b += get_weight_offset(output, k);
  for (int i = 0; i < k; i += kTileSize) std::memcpy(b + i * kTileSize, weights + i, kTileSize);
}

inline void read_weights(const int8_t* b, int k, int output, int8_t* weights) {
  b += get_weight_offset(output, k);
  for (int i = 0; i < k; i += kTileSize) std::memcpy(weights + i, b + i * kTileSize, kTileSize);
}

// Adds `rows` of one panel of the C matrices in `sources`, and stores the result in `sums`, [rows][kPanel].
void read_sums(std::span<const int32_t* const> sources, int m, int panel, Span rows, int32_t* sums);
// Adds one whole panel of them, and stores the result in that panel of `c`, which may be the first source.
void accumulate_sums(std::span<const int32_t* const> sources, int m, int panel, int32_t* c);

// A CPU matmul kernel for weights in the NPU's layout, so that one copy of the weights serves both processors. It
// multiplies `input_count` inputs per row, each in [-127, 127], by the 32 outputs whose tiles start at `b`, and adds
// the results to `sums`, [row_count][kPanel].
using TileMatmul = void (*)(const int8_t* b, Strided<const int8_t> inputs, int row_count, int input_count,
                            int32_t* sums);
TileMatmul select_tile_matmul(const KernelSet& kernels);

}  // namespace edgeinfer::rknpu
