// Computes one panel of a matmul: blocks it along K, and runs the tiles and the epilogue.

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/unpack.h"

constexpr int kTileStrips = kLayout.stream_count();
constexpr int kInt8Rows = kLayout.extracts_outliers ? kTuning.inlier_rows : kTuning.i8_rows;
// Up to this many tiles are still memory-bound. They are interleaved over short K blocks, which keeps the weight stream
// busy.
constexpr int kMaxInterleavedTiles = 4;

template <Format kFormat>
void multiply_float(const PanelMatmul& task) {
  constexpr int V = kTuning.float_vectors;
  constexpr size_t kBytes = get_stored_bytes(kFormat, 1);
  for (int row = 0; row < task.rows; row += kTuning.float_rows) {
    const int rows = min(task.rows - row, kTuning.float_rows);
    const Strided<const uint32_t> x = {reinterpret_cast<const uint32_t*>(task.x[row]), task.x.stride};
    for (int column = 0; column < kPanel; column += V * kLanes) {
      const uint8_t* weights = task.weight->data(task.panel * kPanel) + column * kBytes;
      dispatch_constant<kTuning.float_rows>(rows, [&](auto constant) {
        constexpr int R = constant;
        F32 sums[R][V] = {};
        accumulate_products(sums, x, task.weight->k(), [&](int step, int v) {
          return (U32)load_weights<kFormat>(weights + (step * kPanel + v * kLanes) * kBytes);
        });
        EDGEINFER_UNROLL for (int i = 0; i < R * V; ++i) {
          store(task.sums + i / V * kPanel + column + i % V * kLanes, sums[i / V][i % V]);
        }
      });
    }
    for (int r = 0; r < rows; ++r)
      Epilogue(task).finish(row + r, [&](int i) { return load<F32>(task.sums + r * kPanel + i); });
  }
}

// Runs the tile for `rows` rows. A small tile prefetches as many bytes as it reads; full tiles divide the prefetching
// among themselves.
template <bool kNibbles, bool kExtractsOutliers = kLayout.extracts_outliers>
EDGEINFER_INLINE void run_tile(const Tile& tile, int rows) {
  constexpr int kMaxRows = kNibbles ? kTuning.i4_rows : kExtractsOutliers ? kTuning.inlier_rows : kTuning.i8_rows;
  constexpr int kPrefetchLines = kStrip * kGroup / kCacheLine / (kNibbles ? 2 : 1) + kNibbles;
  constexpr int kSharedPrefetchLines = ceil_div(kPrefetchLines, 4);
  auto run = [&](auto R, auto lines) {
    if constexpr (kNibbles) {
      multiply_tile_i4<R, lines>(tile);
    } else if constexpr (kExtractsOutliers) {
      multiply_tile_inliers<R, lines>(tile);
    } else {
      multiply_tile_i8<R, lines>(tile);
    }
  };
  if (rows == kMaxRows && tile.prefetch_step <= kSharedPrefetchLines * kCacheLine) {
    run(std::integral_constant<int, kMaxRows>{}, std::integral_constant<int, kSharedPrefetchLines>{});
  } else {
    dispatch_constant<kMaxRows>(rows, [&](auto R) { run(R, std::integral_constant<int, kPrefetchLines>{}); });
  }
}

inline void multiply_quantized(const PanelMatmul& task) {
  const Matrix& matrix = *task.weight;
  const int first_input_row = task.input_row_offsets[0];
  const int input_row_count = task.input_row_offsets[task.rows] - first_input_row;
  const int depth = matrix.depth();
  const bool is_4bit = matrix.format() != Format::kInt8;
  const bool has_planes = matrix.format() == Format::kInt8Planes;
  const bool merges_planes = has_planes && !task.high_plane_only && input_row_count > kTuning.i4_rows;
  const bool unpacks =
      merges_planes || (matrix.format() == Format::kInt4 && input_row_count >= kTuning.unpack_min_rows);
  const bool uses_i4_tile = is_4bit && !unpacks;
  const int plane_count = has_planes && !task.high_plane_only && !merges_planes ? 2 : 1;
  const bool uses_inlier_layout = kLayout.extracts_outliers && !uses_i4_tile;
  const bool has_outliers = uses_inlier_layout && QuantizedInputs::should_extract_outliers(input_row_count);
  const bool is_single_row = uses_inlier_layout && !has_outliers;
  const int zero_point = is_single_row ? 0 : !uses_i4_tile ? kLayout.xor_mask_i8 : has_planes ? -kPlanesOffset : 0;
  const int tile_count =
      uses_i4_tile ? ceil_div(input_row_count, kTuning.i4_rows) : ceil_div(input_row_count, kInt8Rows);
  const int block_bytes = kStrip * (is_4bit ? kBlock / 2 + 1 : kBlock);
  const int max_block_depth =
      tile_count <= kMaxInterleavedTiles ? min(tile_count * kTuning.interleave_depth, kDepthBlock) : kDepthBlock;
  const int block_depth =
      tile_count == 1 && !unpacks ? depth : round_up(ceil_div(depth, ceil_div(depth, max_block_depth)), kBlock);
  // Each tile prefetches part of the next K block. When planes are merged, odd tiles prefetch the second plane.
  const int prefetch_streams = merges_planes ? 2 : 1;
  const int prefetch_step = ceil_div(block_bytes, 2 * max(1, tile_count / prefetch_streams));
  const int tile_rows = ceil_div(input_row_count, tile_count);
  const size_t stride = matrix.strip_stride();
  const size_t plane_bytes = merges_planes ? matrix.data(0, 1) - matrix.data(0) : 0;

  prefetch<kPanel * sizeof(float) / kCacheLine>(matrix.scales() + task.panel * kPanel);
  if (task.bias) prefetch<kPanel * sizeof(float) / kCacheLine>(task.bias);
  prefetch<1>(task.inputs->info + first_input_row);
  const EpilogueKernel run_epilogue = select_epilogue(task, zero_point);
  int finished_rows = 0;
  for (int plane = 0; plane < plane_count; ++plane) {
    const GroupScales& table = has_planes ? kPlaneScales[plane] : kGroupScales;
    for (int k = 0; k < depth; k += block_depth) {
      const int blocks = min(block_depth, depth - k) / kBlock;
      const bool is_last_block = k + block_depth >= depth;
      const uint8_t* weights = matrix.data(task.panel * kPanel, plane) + k / kBlock * block_bytes;
      const uint8_t* prefetch_address = tile_count == 1 ? weights + kTuning.prefetch_distance
                                        : is_last_block ? matrix.data((task.panel + 1) * kPanel, plane)
                                                        : weights + blocks * block_bytes;
      for (int strip = 0; unpacks && strip < kPanel / kStrip; ++strip) {
        const uint8_t* from = weights + strip * stride;
        uint8_t* to = task.unpacked_weights + strip * kStrip * block_depth;
        merges_planes ? unpack_planes(from, from + plane_bytes, blocks, to) : unpack_int4(from, blocks, table, to);
      }
      for (int input_row = 0, index = 0; input_row < input_row_count; input_row += tile_rows, ++index) {
        const size_t prefetch_offset =
            index % prefetch_streams * plane_bytes + index / prefetch_streams * 2 * blocks * prefetch_step;
        const int rows = min(tile_rows, input_row_count - input_row);
        if (is_last_block && finished_rows < task.rows) {
          const int upcoming_rows = min(rows, task.rows - finished_rows);
          prefetch_rows<true>(task.y.from(finished_rows), upcoming_rows, kPanel);
          if (task.addend) prefetch_rows<false>(task.addend.from(finished_rows), upcoming_rows, kPanel);
        }
        Tile tile = {
            .inputs = (has_outliers ? task.inputs->inliers : task.inputs->codes).from(first_input_row + input_row, k),
            .group_starts = has_outliers ? task.inputs->run_starts.from(first_input_row + input_row, k / kInt16Run)
                                         : task.inputs->group_starts.from(first_input_row + input_row, k / kGroup),
            .weights = unpacks ? task.unpacked_weights : weights,
            .groups = 2 * blocks,
            .scales = &table,
            .sums = task.sums + input_row * kPanel,
            .accumulate = k > 0 || plane > 0,
            .prefetch_address = prefetch_address + prefetch_offset,
            .prefetch_step = prefetch_step,
            .strip_stride = unpacks ? kStrip * block_depth : stride,
            .prefetch_stride = stride,
            .outliers = {task.inputs->outliers.from(0, first_input_row + input_row),
                         task.inputs->info + first_input_row + input_row, k},
            .is_only_tile = tile_count == 1,
        };
        for (int strip = 0; strip < kPanel / kStrip; strip += kTileStrips) {
          if (strip > 0) {
            tile.weights += kTileStrips * tile.strip_stride;
            tile.sums += kTileStrips * kStrip;
            tile.prefetch_address += kTileStrips * stride;
          }
          if constexpr (kLayout.extracts_outliers) {
            if (is_single_row) {
              multiply_single_row(tile);
              continue;
            }
          }
          uses_i4_tile ? run_tile<true>(tile, rows) : run_tile<false>(tile, rows);
        }
        // Running the epilogue after each tile overlaps its stores with the next tile.
        if (!is_last_block || plane + 1 < plane_count) continue;
        const int begin = finished_rows;
        while (finished_rows < task.rows &&
               task.input_row_offsets[finished_rows + 1] <= first_input_row + input_row + rows)
          ++finished_rows;
        run_epilogue(task, begin, finished_rows, zero_point, has_outliers);
      }
    }
  }
}

void multiply(const PanelMatmul& task) {
  if (is_quantized(task.weight->format())) return multiply_quantized(task);
  dispatch_float_format(task.weight->format(), [&](auto format) { multiply_float<format>(task); });
}
