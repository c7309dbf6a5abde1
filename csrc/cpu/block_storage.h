#pragma once

#include "cpu/kernel_set.h"

namespace edgeinfer {

// The memory of one cache group. A block holds a page or a recurrent state of every op in the group.
// Memory is committed when it is first written, so at most one huge page per allocation is committed but unused.
class BlockStorage {
 public:
  explicit BlockStorage(bool is_paged) : is_paged_(is_paged) {}

  // Adds a region for one op to each block, and returns its offset in words. Call it before any block exists.
  size_t add_region(size_t word_count) { return std::exchange(block_words_, block_words_ + word_count); }

  bool is_paged() const { return is_paged_; }
  size_t block_bytes() const { return block_words_ * sizeof(uint32_t); }
  const std::vector<uint32_t*>& blocks() const { return blocks_; }

  // Maps blocks 0 to count - 1.
  void reserve_blocks(int count) {
    while (std::ssize(blocks_) < count) add_allocation();
  }

  // Maps and commits blocks 0 to count - 1, which must be unused.
  void prefault_blocks(int count) {
    reserve_blocks(count);
    for (int block_id = 0; block_id < count; ++block_id) std::memset(blocks_[block_id], 0, block_bytes());
  }

 private:
  void add_allocation() {
    constexpr size_t kAllocationBytes = 32 << 20;
    const size_t block_count = is_paged_ ? std::clamp<size_t>(kAllocationBytes / block_bytes(), 1, 256) : 1;
    uint32_t* allocation = allocations_.emplace_back(block_count * block_bytes()).data<uint32_t>();
    for (size_t i = 0; i < block_count; ++i) blocks_.push_back(allocation + i * block_words_);
  }

  bool is_paged_;
  size_t block_words_ = 0;
  std::vector<Buffer> allocations_;
  std::vector<uint32_t*> blocks_;
};

}  // namespace edgeinfer
