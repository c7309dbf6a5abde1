#pragma once

#include "core/plan.h"
#include "core/pool.h"

namespace edgeinfer {

// Prefetches the weights and op metadata of upcoming stages.
//
// A decode step streams the whole model through the CPU caches, which evicts every op's struct, gain and smoothing
// scales. Without prefetching, these dependent cache misses cost several percent of a small model's step.
class Prefetcher {
 public:
  Prefetcher(const Program& program, const Plan& plan, const Pool& pool);

  // Call at the start of every stage. At a linear stage, it prefetches the metadata up to the next linear stage, and
  // gives each thread the address of its first weights there. The last linear stage wraps around to the next batch.
  void prefetch_next_stages(size_t stage, Pool& pool) const;

 private:
  struct MemoryRange {
    const char* start;
    size_t size_bytes;
  };

  template <class T>
  void add_range(const T* start, size_t count = 1) {
    if (count) ranges_.push_back({reinterpret_cast<const char*>(start), count * sizeof(T)});
  }
  template <class T>
  void add_range(const std::vector<T>& values) {
    add_range(values.data(), values.size());
  }
  void add_op(const Program& program, const Plan& plan, Value value);
  void add_stage(const Program& program, const Plan& plan, const Stage& stage);

  std::vector<MemoryRange> ranges_;
  std::vector<int> linear_indices_;            // by stage: its index among the linear stages, or -1
  std::vector<size_t> range_offsets_;          // into `ranges_`, by linear index, plus the end offset
  std::vector<Pool::Streams> weight_streams_;  // [linear stage][thread]
};

}  // namespace edgeinfer
