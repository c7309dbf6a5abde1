#pragma once

#include <functional>

#include "core/pool.h"
#include "cpu/kernel_set.h"

namespace edgeinfer {

// Runs an encoder's attention on the thread pool. A task is one head of consecutive queries with the same span. Each
// task packs its own keys and values into per-thread scratch memory, which is reused by all layers.
class SpanAttender {
 public:
  struct Operands {
    Rows k, v;         // start at the batch's first token
    Rows q, spans, y;  // start at `first_query`, the first token whose output is needed
    int first_query, token_count, width;
  };

  SpanAttender(const KernelSet& kernels, Pool& pool, bool uses_float)
      : kernels_(kernels), pool_(pool), uses_float_(uses_float) {}

  // Calls `poll` between thread pool jobs, so that the caller can check for signals.
  void run(const SpanAttention& op, const Operands& operands, const std::function<void()>& poll);

 private:
  // Consecutive queries that attend to the same keys.
  struct QueryRun {
    int query, query_count;
    Span span;
  };

  const KernelSet& kernels_;
  Pool& pool_;
  const bool uses_float_;
  std::vector<QueryRun> runs_;
  Buffer scratch_;
  size_t scratch_word_count_ = 0;
};

}  // namespace edgeinfer
