#pragma once

#include "opencl/params.h"
#include "opencl/queue.h"

namespace edgeinfer::opencl {

// One cache group's blocks on the device. Each layer has its own buffer, which holds its part of every block, so
// growing the cache duplicates only one layer at a time.
class CacheStorage {
 public:
  explicit CacheStorage(const char* purpose) : purpose_(purpose) {}

  void add(Value op, size_t bytes) { layers_[op].bytes = bytes, bytes_ += bytes; }
  size_t bytes() const { return bytes_; }
  const Memory& memory(Value op) const { return layers_.at(op).memory; }

  void reserve(const std::shared_ptr<Context>& context, Queue& queue, int count);
  void read(Queue& queue, int index, uint8_t* data) const;
  void write(Queue& queue, int index, const uint8_t* data) const;

 private:
  struct LayerBuffer {
    size_t bytes = 0;
    Memory memory;
  };

  const char* purpose_;
  std::map<Value, LayerBuffer> layers_;
  size_t bytes_ = 0;
  int count_ = 0, capacity_ = 0;
};

}  // namespace edgeinfer::opencl
