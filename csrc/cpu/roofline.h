#pragma once

#include "core/pool.h"
#include "cpu/kernel_set.h"

namespace edgeinfer {

// The peak memory bandwidth and compute throughput of the pool's threads, which bound decode and prefill speed.
struct Roofline {
  double bytes_per_second;      // read from memory
  double int8_macs_per_second;  // of the int8 microkernel, with operands in L1
};

Roofline measure_roofline(const KernelSet& kernels, Pool& pool);

}  // namespace edgeinfer
