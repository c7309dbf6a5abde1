#include "core/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

namespace edgeinfer {

Buffer::Buffer(size_t size_bytes) {
#ifdef __SANITIZE_ADDRESS__
  // AddressSanitizer detects overruns of heap blocks, but not of mappings.
  start_ = operator new(size_bytes, std::align_val_t{kCacheLine});
  mapping_.reset(start_, [](void* block) { operator delete(block, std::align_val_t{kCacheLine}); });
  __builtin_memset(start_, 0, size_bytes);
#else
  constexpr int kHugePageBytes = 2 << 20;  // a multiple of every base page size
  const size_t mapped_bytes = size_bytes + kHugePageBytes;
  void* base = mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  mapping_.reset(base, [mapped_bytes](void* block) { munmap(block, mapped_bytes); });
  start_ = reinterpret_cast<void*>(round_up(reinterpret_cast<uintptr_t>(base), kHugePageBytes));
  madvise(start_, size_bytes, MADV_HUGEPAGE);  // may fail on a kernel without huge pages
#endif
}

Buffer Buffer::slice(size_t offset, size_t size_bytes) const {
  Buffer parent = *this;
  parent.start_ = data() + offset;
  Buffer result;
  result.start_ = parent.start_;
  result.mapping_.reset(result.start_, [parent, size_bytes](void*) { parent.release_pages(size_bytes); });
  return result;
}

void Buffer::release_pages(size_t size_bytes) const {
  const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
  const uintptr_t address = reinterpret_cast<uintptr_t>(start_);
  const uintptr_t begin = round_up(address, page_bytes);
  const uintptr_t end = (address + size_bytes) / page_bytes * page_bytes;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
}

}  // namespace edgeinfer
