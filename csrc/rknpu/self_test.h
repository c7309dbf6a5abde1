#pragma once

#include "rknpu/core_workers.h"
#include "rknpu/domain.h"

namespace edgeinfer::rknpu {

// Runs matmuls on all cores concurrently, and throws NpuError unless every sum equals the CPU's. Requires the runtime's
// lock.
void run_self_test(Runtime& runtime, CoreWorkers& workers, int core_count);

}  // namespace edgeinfer::rknpu
