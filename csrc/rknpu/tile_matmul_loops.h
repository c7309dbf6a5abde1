// The loops of a TileMatmul. tile_matmul.cpp includes this file once per instruction set, after defining
// accumulate_dot(sum, a, b) for it.

// Inputs per cache block. Their tiles (16 KiB) stay in L1 for all rows, and the first rows prefetch the next block.
constexpr int kBlockInputs = 512;

// Computes register tiles of kRows rows by kOutputs outputs.
template <int kRows, int kOutputs>
void multiply_rows(const int8_t* b, Strided<const int8_t> inputs, int input_count, bool should_prefetch,
                   int32_t* sums) {
  for (int first_output = 0; first_output < kTileSize; first_output += kOutputs) {
    Accumulator accumulators[kRows][kOutputs] = {};
    for (int k = 0; k < input_count; k += kTileSize) {
      const int8_t* weights = b + (k + first_output) * kTileSize;
      EDGEINFER_UNROLL for (int offset = 0; offset < kOutputs * kTileSize; offset += kCacheLine) {
        if (should_prefetch) __builtin_prefetch(weights + kBlockInputs * kTileSize + offset);
      }
      Int8x32 x[kRows];
      EDGEINFER_UNROLL for (int row = 0; row < kRows; ++row) x[row] = Int8x32(inputs[row] + k);
      EDGEINFER_UNROLL for (int output = 0; output < kOutputs; ++output) {
        const Int8x32 w(weights + output * kTileSize);
        EDGEINFER_UNROLL for (int row = 0; row < kRows; ++row) {
          accumulators[row][output] = accumulate_dot(accumulators[row][output], w, x[row]);
        }
        EDGEINFER_UNROLL for (int row = 0; row < kRows; ++row) prevent_reordering(accumulators[row][output]);
      }
    }
    EDGEINFER_UNROLL for (int i = 0; i < kRows * kOutputs; ++i) {
      const int row = i / kOutputs, output = i % kOutputs;
      sums[row * kPanel + first_output + output] += sum_lanes(accumulators[row][output]);
    }
  }
}

void multiply_tiles(const int8_t* b, Strided<const int8_t> inputs, int row_count, int input_count, int32_t* sums) {
  // For 1 to 4 rows. Each has 16 or 12 accumulators, which together with the inputs fill the vector registers.
  constexpr std::array kKernels = {multiply_rows<1, 16>, multiply_rows<2, 8>, multiply_rows<3, 4>, multiply_rows<4, 4>};
  for (int k = 0; k < input_count; k += kBlockInputs) {
    for (int row = 0; row < row_count; row += kKernels.size()) {
      const auto kernel = kKernels[std::min<int>(row_count - row, kKernels.size()) - 1];
      kernel(b + k * kTileSize, inputs.from(row, k), std::min(kBlockInputs, input_count - k), row == 0,
             sums + row * kPanel);
    }
  }
}
