// The weights of one linear stage, in NPU buffers.
#pragma once

#include "cpu/matmul_accelerator.h"
#include "rknpu/domain.h"

namespace edgeinfer::rknpu {

// Returns the checksum row: pseudorandom values of 1 and -1, whose matmul results are computed at load time. A multiple
// of it is appended to the inputs of every matmul and verified, because the library can report success and return
// zeros, and a missed cache sync returns the results of an earlier matmul.
const int8_t* get_checksum_row();

struct StageWeights {
  // Allocates the shards. This and `sync_to_device` require the runtime's lock.
  StageWeights(Partition partition, const Domain& domain);
  // Converts the matrices to the NPU's layout, and computes the expected checksums.
  void write_matrices(const MatmulAccelerator::Matmuls& matmuls, Pool& pool);
  void sync_to_device() const;

  const Partition partition;
  std::vector<std::shared_ptr<const DeviceBuffer>> shards;
  std::vector<int32_t> expected_checksums;  // by output
};

// Frees the matrices' host memory. The CPU then reads them from `weights`, with `tile_matmul`.
void move_to_npu_storage(const MatmulAccelerator::Matmuls& matmuls, const std::shared_ptr<const StageWeights>& weights,
                         TileMatmul tile_matmul);

}  // namespace edgeinfer::rknpu
