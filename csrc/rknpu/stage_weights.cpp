#include "rknpu/stage_weights.h"

#include <numeric>
#include <random>

namespace edgeinfer::rknpu {
namespace {

// The CPU's view of one matrix within a StageWeights.
class NpuMatrixStorage final : public ExternalStorage {
 public:
  NpuMatrixStorage(std::shared_ptr<const StageWeights> weights, int first_task, bool is_factor, TileMatmul tile_matmul)
      : weights_(std::move(weights)), first_task_(first_task), is_factor_(is_factor), tile_matmul_(tile_matmul) {}

  void get_row(int row, int8_t* values) const override {
    for (int k_slice = 0; k_slice < weights_->partition.k_slice_count(); ++k_slice) {
      const Span slice = weights_->partition.k_slices[k_slice];
      read_weights(get_tiles(row / kPanel, k_slice), slice.size(), row % kPanel, values + slice.begin);
    }
  }

  void sum(int panel, const int8_t* inputs, size_t stride, int row_count, int32_t* sums) const override {
    std::fill_n(sums, row_count * kPanel, 0);
    for (int k_slice = 0; k_slice < weights_->partition.k_slice_count(); ++k_slice) {
      const Span slice = weights_->partition.k_slices[k_slice];
      for (int output = 0; output < kPanel; output += kTileSize) {
        const int8_t* tiles = get_tiles(panel, k_slice) + get_weight_offset(output, slice.size());
        tile_matmul_(tiles, {inputs + slice.begin, stride}, row_count, slice.size(), sums + output);
      }
    }
  }

  const void* address(int panel) const override { return get_tiles(panel, 0); }

 private:
  const int8_t* get_tiles(int panel, int k_slice) const {
    const Partition& partition = weights_->partition;
    const Partition::TaskLocation location = partition.task_locations[first_task_ + panel];
    const DeviceBuffer& shard = *weights_->shards[partition.get_shard_index(location.n_block, k_slice)];
    return shard.data() + get_weight_offset((location.panel + is_factor_) * kPanel, partition.k_slices[k_slice].size());
  }

  const std::shared_ptr<const StageWeights> weights_;
  const int first_task_;
  const bool is_factor_;  // the second matrix of a gated matmul, whose panel follows the first matrix's in each task
  const TileMatmul tile_matmul_;
};

// Calls visit(matrix, first_task, is_factor) for each matrix.
template <class Visitor>
void for_each_matrix(const MatmulAccelerator::Matmuls& matmuls, const Visitor& visit) {
  int first_task = 0;
  for (const MatmulAccelerator::Matmul& matmul : matmuls) {
    visit(*matmul.weight, first_task, false);
    if (matmul.factor) visit(*matmul.factor, first_task, true);
    first_task += matmul.weight->panels();
  }
}

}  // namespace

const int8_t* get_checksum_row() {
  static const auto* row = [] {
    auto* signs = new std::array<int8_t, kMaxDepth>;
    std::ranges::generate(*signs, [random = std::mt19937()]() mutable { return random() & 1 ? 1 : -1; });
    return signs;
  }();
  return row->data();
}

StageWeights::StageWeights(Partition stage_partition, const Domain& domain)
    : partition(std::move(stage_partition)), expected_checksums(partition.output_size()) {
  for (int shard = 0; shard < partition.shard_count(); ++shard) {
    shards.push_back(domain.allocate_buffer(partition.get_shard_shape(shard).b_bytes()));
  }
}

void StageWeights::write_matrices(const MatmulAccelerator::Matmuls& matmuls, Pool& pool) {
  const int8_t* checksum_row = get_checksum_row();
  const size_t input_size = partition.input_size();
  std::vector<int8_t> thread_rows(pool.threads() * input_size);
  for_each_matrix(matmuls, [&](const Matrix& matrix, int first_task, bool is_factor) {
    pool.run(matrix.panels(), [&](int panel, int thread) {
      const Partition::TaskLocation location = partition.task_locations[first_task + panel];
      int8_t* row = &thread_rows[thread * input_size];
      for (int i = 0; i < kPanel; ++i) {
        if (panel * kPanel + i < matrix.n()) {
          matrix.get_row(panel * kPanel + i, row);
        } else {
          std::fill_n(row, input_size, 0);
        }
        const int output = (location.panel + is_factor) * kPanel + i;
        expected_checksums[partition.n_blocks[location.n_block].first_output + output] =
            std::inner_product(row, row + input_size, checksum_row, 0);
        for (int k_slice = 0; k_slice < partition.k_slice_count(); ++k_slice) {
          const Span slice = partition.k_slices[k_slice];
          const DeviceBuffer& shard = *shards[partition.get_shard_index(location.n_block, k_slice)];
          write_weights(row + slice.begin, slice.size(), output, shard.data());
        }
      }
    });
  });
}

void StageWeights::sync_to_device() const {
  for (const std::shared_ptr<const DeviceBuffer>& shard : shards) shard->sync_to_device();
}

void move_to_npu_storage(const MatmulAccelerator::Matmuls& matmuls, const std::shared_ptr<const StageWeights>& weights,
                         TileMatmul tile_matmul) {
  for_each_matrix(matmuls, [&](const Matrix& matrix, int first_task, bool is_factor) {
    if (matrix.external_storage()) return;
    matrix.move_to_external_storage(std::make_unique<NpuMatrixStorage>(weights, first_task, is_factor, tile_matmul));
  });
}

}  // namespace edgeinfer::rknpu
