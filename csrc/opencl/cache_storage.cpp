#include "opencl/cache_storage.h"

#include <algorithm>

namespace edgeinfer::opencl {

void CacheStorage::reserve(const std::shared_ptr<Context>& context, Queue& queue, int count) {
  if (count > capacity_ && bytes_) {
    // Over-allocate by 25% if memory allows, to amortize the copies of a growing sequence.
    const Device& device = context->device();
    size_t max_count =
        capacity_ + (device.memory_bytes - std::min(context->used_bytes(), device.memory_bytes)) / 2 / bytes_;
    for (const auto& [op, layer] : layers_) max_count = std::min(max_count, device.max_buffer_bytes / layer.bytes);
    const int capacity = std::max<size_t>(count, std::min<size_t>(max_count, count + count / 4));
    for (auto& [op, layer] : layers_) {
      if (layer.memory.bytes() >= capacity * layer.bytes) continue;
      Memory larger(context, capacity * layer.bytes, purpose_);
      const Queue::Scope scope(queue);
      queue.clear(larger);  // so that saved blocks are deterministic, and contain no other process's data
      if (count_) queue.copy(layer.memory, larger, count_ * layer.bytes);
      queue.wait();
      layer.memory = std::move(larger);
    }
    capacity_ = capacity;
  }
  count_ = std::max(count_, count);
}

void CacheStorage::read(Queue& queue, int index, uint8_t* data) const {
  for (const auto& [op, layer] : layers_) {
    queue.read(layer.memory, index * layer.bytes, layer.bytes, data);
    data += layer.bytes;
  }
  queue.wait();
}

void CacheStorage::write(Queue& queue, int index, const uint8_t* data) const {
  for (const auto& [op, layer] : layers_) {
    queue.write(layer.memory, index * layer.bytes, layer.bytes, data);
    data += layer.bytes;
  }
  queue.wait();
}

}  // namespace edgeinfer::opencl
