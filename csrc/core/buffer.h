#pragma once

#include <memory>

#include "core/common.h"

namespace edgeinfer {

// Zero-initialized anonymous memory, committed on first access. It uses transparent huge pages where available.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size_bytes);  // throws std::bad_alloc

  // Returns a sub-buffer that keeps the whole mapping alive. Its pages are released when its last copy is destroyed.
  Buffer slice(size_t offset, size_t size_bytes) const;
  // Releases the pages that lie entirely within the first `size_bytes`. Their contents become undefined.
  void release_pages(size_t size_bytes) const;

  template <class T = uint8_t>
  T* data() const {
    return static_cast<T*>(start_);
  }

 private:
  std::shared_ptr<void> mapping_;
  void* start_ = nullptr;
};

}  // namespace edgeinfer
