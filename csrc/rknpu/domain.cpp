#include "rknpu/domain.h"

namespace edgeinfer::rknpu {

void IoCapacity::include(const Partition& partition) {
  const MatmulShape shape = partition.get_max_shard_shape();
  include({partition.k_slice_count(), shape.a_bytes(), shape.c_bytes()});
}

void IoCapacity::include(const IoCapacity& other) {
  k_slice_count = std::max(k_slice_count, other.k_slice_count);
  input_bytes = std::max(input_bytes, other.input_bytes);
  output_bytes = std::max(output_bytes, other.output_bytes);
}

Domain::Domain(Runtime& runtime, int index)
    : runtime_(runtime),
      index_(index),
      allocator_(std::make_shared<Context>(runtime, index, kTileSize, kTileSize, std::span(kRowBuckets).first(1))) {}

std::shared_ptr<const DeviceBuffer> Domain::allocate_buffer(size_t size_bytes) const {
  return std::make_shared<DeviceBuffer>(allocator_, size_bytes);
}

void Domain::reserve_io_buffers(const IoCapacity& capacity) {
  IoCapacity grown = io_capacity_;
  grown.include(capacity);
  if (grown == io_capacity_) return;
  auto allocate_zeroed = [&](int count, size_t size_bytes) {
    std::vector<std::shared_ptr<const DeviceBuffer>> buffers(count);
    for (std::shared_ptr<const DeviceBuffer>& buffer : buffers) {
      buffer = allocate_buffer(size_bytes);
      // The sync leaves no dirty cache line that could later be written back over the NPU's results.
      std::memset(buffer->data(), 0, size_bytes);
      buffer->sync_to_device();
    }
    return buffers;
  };
  IoBuffers buffers;
  buffers.inputs = allocate_zeroed(grown.k_slice_count * kMaxChunks, grown.input_bytes);
  buffers.outputs = allocate_zeroed(kOutputBufferCount, grown.output_bytes);
  io_buffers_ = std::make_shared<IoBuffers>(std::move(buffers));
  io_capacity_ = grown;
}

std::vector<std::shared_ptr<Context>> Domain::create_contexts(const Partition& partition, int core_count,
                                                              bool share_contexts) {
  std::vector<std::shared_ptr<Context>> contexts;
  for (int shard = 0; shard < partition.shard_count(); ++shard) {
    const MatmulShape shape = partition.get_shard_shape(shard);
    const int core = shard % core_count;
    std::shared_ptr<Context> context = share_contexts ? shared_contexts_[{shape, core}].lock() : nullptr;
    if (!context) {
      context = std::make_shared<Context>(runtime_, index_, shape.k, shape.n, kRowBuckets);
      context->set_core(core);
      if (share_contexts) shared_contexts_[{shape, core}] = context;
    }
    contexts.push_back(std::move(context));
  }
  return contexts;
}

}  // namespace edgeinfer::rknpu
