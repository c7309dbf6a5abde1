// The resources that a model's stages share within one IOMMU domain.
#pragma once

#include <map>

#include "rknpu/partition.h"
#include "rknpu/runtime.h"

namespace edgeinfer::rknpu {

// A step's rows are split into chunks that fit kMaxRows, and each shard runs once per chunk.
constexpr int kMaxChunks = 4;
// Jobs use the output buffers as a ring, so the NPU can be this many jobs ahead of the CPU.
constexpr int kOutputBufferCount = 18;

// The A and C buffers of every matmul in a domain. A run syncs only the bytes of its own shape, so a buffer that is
// larger than that costs no time.
struct IoBuffers {
  std::vector<std::shared_ptr<const DeviceBuffer>> inputs;  // by k-slice, then by chunk
  std::vector<std::shared_ptr<const DeviceBuffer>> outputs;

  const std::shared_ptr<const DeviceBuffer>& get_input(int k_slice, int chunk) const {
    return inputs[k_slice * kMaxChunks + chunk];
  }
};

// The least IoBuffers that can serve some partitions.
struct IoCapacity {
  int k_slice_count = 0;
  size_t input_bytes = 0;  // per buffer
  size_t output_bytes = 0;

  void include(const Partition& partition);
  void include(const IoCapacity& other);
  int buffer_count() const { return k_slice_count * kMaxChunks + kOutputBufferCount; }
  bool operator==(const IoCapacity&) const = default;
};

// One IOMMU domain of the NPU. Every method requires the runtime's lock.
class Domain {
 public:
  Domain(Runtime& runtime, int index);

  std::shared_ptr<const DeviceBuffer> allocate_buffer(size_t size_bytes) const;
  // Grows the IoBuffers to `capacity`. If that throws, the previous ones remain.
  void reserve_io_buffers(const IoCapacity& capacity);
  const std::shared_ptr<const IoBuffers>& io_buffers() const { return io_buffers_; }

  // Returns a context for each shard, set to its core. Binding a B buffer flushes all of it from the CPU's caches, so
  // each shard normally has its own context. With `share_contexts`, shards of one shape and core use the same one.
  std::vector<std::shared_ptr<Context>> create_contexts(const Partition& partition, int core_count,
                                                        bool share_contexts);

 private:
  Runtime& runtime_;
  const int index_;
  const std::shared_ptr<Context> allocator_;  // owns the buffers, and never runs a matmul
  IoCapacity io_capacity_;
  std::shared_ptr<const IoBuffers> io_buffers_;
  std::map<std::pair<MatmulShape, int>, std::weak_ptr<Context>> shared_contexts_;  // by shape and core
};

}  // namespace edgeinfer::rknpu
