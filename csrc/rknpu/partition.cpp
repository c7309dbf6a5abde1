#include "rknpu/partition.h"

#include <map>

namespace edgeinfer::rknpu {
namespace {

constexpr int kMaxN = 8192 - kPanel;  // above this the runtime splits n, and reads A twice
constexpr int kMaxExtraRounds = 4;    // the most n-blocks per core that are tried, beyond those that kMaxN requires

// The cost model. Owners of RK3588 boards have measured the NPU's rates; only the ratios between these values matter.
constexpr double kCoreOperationsPerSecond = 1877e9;
constexpr double kCoreBytesPerSecond = 9e9;      // a third of the DRAM's bandwidth
constexpr double kRunSeconds = 60e-6;            // a run's fixed cost, including its bindings and cache syncs
constexpr double kCpuSecondsPerSum = 0.2e-9;     // to read an int32 from DRAM
constexpr double kCpuSecondsPerOutput = 0.3e-9;  // the epilogue, on four cores

// A narrow k saves passes over the weights, but every k-slice adds partial sums that the NPU writes and the CPU reads.
double estimate_run_seconds(MatmulShape shape, const Chip& chip) {
  const int rows_per_pass = chip.input_bytes_per_pass / shape.k / 2 * 2;  // the runtime rounds down to an even count
  const double dram_bytes = ceil_div(shape.m, rows_per_pass) * shape.b_bytes() + shape.a_bytes() + 2 * shape.c_bytes();
  const double operation_count = 2.0 * shape.m * shape.b_bytes();
  return kRunSeconds + std::max(dram_bytes / kCoreBytesPerSecond, operation_count / kCoreOperationsPerSecond);
}

// Simulates the cores, and the CPU that consumes each shard's sums in order while the cores compute later shards.
double estimate_stage_seconds(const Partition& partition, const Chip& chip) {
  std::vector<double> core_seconds(chip.core_count);
  double cpu_seconds = 0;
  for (int shard = 0; shard < partition.shard_count(); ++shard) {
    const MatmulShape shape = partition.get_shard_shape(shard);
    double& completion_seconds = core_seconds[shard % chip.core_count];
    completion_seconds += estimate_run_seconds(shape, chip);
    const bool completes_block = (shard + 1) % partition.k_slice_count() == 0;
    const double seconds_per_sum = kCpuSecondsPerSum + (completes_block ? kCpuSecondsPerOutput : 0);
    cpu_seconds = std::max(cpu_seconds, completion_seconds) + seconds_per_sum * shape.m * shape.n;
  }
  return cpu_seconds;
}

Partition partition_stage(const StageShape& stage, const Chip& chip, PartitionGoal goal) {
  const int task_count = stage.panels_per_task.size();
  const int min_block_count = ceil_div(task_count, kMaxN / kPanel / std::ranges::max(stage.panels_per_task));
  const int max_block_count = std::min(task_count, min_block_count + kMaxExtraRounds * chip.core_count);
  const int single_pass_k = chip.input_bytes_per_pass / kMaxRows / kTileSize * kTileSize;
  const int min_slice_count = ceil_div(stage.input_size, chip.max_k);
  // Slices below single_pass_k save no traffic, but a few more may divide evenly among the cores.
  const int max_slice_count = round_up(ceil_div(stage.input_size, single_pass_k), chip.core_count);

  std::optional<Partition> best;
  std::pair<int, double> best_cost;
  for (int slice_count = min_slice_count; slice_count <= std::min(max_slice_count, stage.input_size / kTileSize);
       ++slice_count) {
    for (int block_count = min_block_count; block_count <= max_block_count; ++block_count) {
      Partition candidate(stage, slice_count, block_count);
      const int shards_per_core = ceil_div(candidate.shard_count(), chip.core_count);
      const std::pair cost = {goal == PartitionGoal::kFewestShards ? shards_per_core : 0,
                              estimate_stage_seconds(candidate, chip)};
      if (best && cost >= best_cost) continue;
      best = std::move(candidate);
      best_cost = cost;
    }
  }
  return *best;
}

}  // namespace

Partition::Partition(const StageShape& stage, int k_slice_count, int n_block_count) {
  for (int k_slice = 0; k_slice < k_slice_count; ++k_slice) {
    const Span tiles = Span{0, stage.input_size / kTileSize}.part(k_slice, k_slice_count);
    k_slices.push_back({tiles.begin * kTileSize, tiles.end * kTileSize});
  }
  const int64_t task_count = stage.panels_per_task.size();
  for (int n_block = 0; n_block < n_block_count; ++n_block) {
    const Span tasks = {static_cast<int>(task_count * n_block / n_block_count),
                        static_cast<int>(task_count * (n_block + 1) / n_block_count)};
    int panel_count = 0;
    for (int task = tasks.begin; task < tasks.end; ++task) {
      task_locations.push_back({.n_block = n_block, .panel = panel_count});
      panel_count += stage.panels_per_task[task];
    }
    n_blocks.push_back({.tasks = tasks, .first_output = n_block ? output_size() : 0, .n = panel_count * kPanel});
  }
}

MatmulShape Partition::get_max_shard_shape() const {
  return {kMaxRows, std::ranges::max(k_slices, {}, &Span::size).size(), std::ranges::max(n_blocks, {}, &NBlock::n).n};
}

std::vector<Partition> partition_stages(const std::vector<StageShape>& stages, const Chip& chip, PartitionGoal goal) {
  std::map<StageShape, Partition> cache;  // layers repeat a few shapes
  std::vector<Partition> partitions;
  for (const StageShape& stage : stages) {
    if (!cache.contains(stage)) cache.emplace(stage, partition_stage(stage, chip, goal));
    partitions.push_back(cache.at(stage));
  }
  return partitions;
}

}  // namespace edgeinfer::rknpu
