// Partitions a linear stage's weights into shards. Each shard is one matmul on the NPU, with its own buffer.
#pragma once

#include "rknpu/layout.h"

namespace edgeinfer::rknpu {

struct Chip {
  const char* name;
  int core_count;
  int max_k;  // above this the runtime would split B itself, in an undocumented layout
  // The runtime splits the rows of A into groups of at most this size, and streams all of B for each group.
  int input_bytes_per_pass;
};
// In descending order of core count.
inline constexpr Chip kChips[] = {{"rk3588", 3, 8192, 128 << 10}, {"rk3576", 2, 4096, 320 << 10}};

// The values of m that a context supports. Each costs a file descriptor and creation time per shard, so there are few.
// The largest holds 128 tokens, the residual rows of new sequences, and the checksum row. A larger m would gain
// nothing, because the runtime would stream the weights again.
inline constexpr std::array kRowBuckets = {48, 88, 132};
constexpr int kMaxRows = kRowBuckets.back();

// A task is the CPU executor's unit of work: one panel of a matrix's outputs, or that panel of two gated matrices.
struct StageShape {
  int input_size;
  std::vector<int> panels_per_task;  // 1, or 2 for a gated matmul

  auto operator<=>(const StageShape&) const = default;
};

// The stage's panels are concatenated along n and split into n-blocks of whole tasks. Its inputs are split into
// k-slices. A shard is one k-slice of one n-block. Shards are numbered by n-block, then by k-slice, and are assigned to
// the cores round-robin.
struct Partition {
  struct NBlock {
    Span tasks;
    int first_output;  // among the stage's concatenated outputs
    int n;
  };
  struct TaskLocation {
    int n_block;
    int panel;  // within the n-block
  };

  // Splits both dimensions evenly, without padding. There must be at least one task per n-block.
  Partition(const StageShape& stage, int k_slice_count, int n_block_count);

  int k_slice_count() const { return k_slices.size(); }
  int shard_count() const { return n_blocks.size() * k_slices.size(); }
  int input_size() const { return k_slices.back().end; }
  int output_size() const { return n_blocks.back().first_output + n_blocks.back().n; }
  int get_shard_index(int n_block, int k_slice) const { return n_block * k_slice_count() + k_slice; }
  MatmulShape get_shard_shape(int shard, int m = kMaxRows) const {
    return {m, k_slices[shard % k_slice_count()].size(), n_blocks[shard / k_slice_count()].n};
  }
  // Returns the largest k and n of any shard.
  MatmulShape get_max_shard_shape() const;

  std::vector<Span> k_slices;
  std::vector<NBlock> n_blocks;
  std::vector<TaskLocation> task_locations;
};

enum class PartitionGoal { kShortestTime, kFewestShards };

// Returns each stage's best partition, by a cost model of a matmul of kMaxRows rows.
std::vector<Partition> partition_stages(const std::vector<StageShape>& stages, const Chip& chip, PartitionGoal goal);

}  // namespace edgeinfer::rknpu
