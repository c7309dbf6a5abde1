#include "cpu/roofline.h"

#include <chrono>

namespace edgeinfer {
namespace {

constexpr size_t kMemoryBytes = 256 << 20;  // much larger than the caches of an edge device
constexpr int kRepetitions = 7;

// Runs probe(task) once per thread, sums the returned amounts of work, and returns the highest total per second.
template <class Probe>
double measure_peak_rate(Pool& pool, const Probe& probe) {
  double peak_rate = 0;
  for (int repetition = 0; repetition < kRepetitions; ++repetition) {
    std::atomic<uint64_t> total = 0;
    const auto start = std::chrono::steady_clock::now();
    pool.run(pool.threads(), [&](int task, int) { total += probe(task); });
    peak_rate =
        std::max(peak_rate, total / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return peak_rate;
}

}  // namespace

Roofline measure_roofline(const KernelSet& kernels, Pool& pool) {
  const Pool::Lease lease(pool);
  const Buffer memory(kMemoryBytes);
  std::memset(memory.data(), 1, kMemoryBytes);
  const size_t bytes_per_thread = kMemoryBytes / pool.threads() / 4096 * 4096;
  return {
      .bytes_per_second = measure_peak_rate(
          pool,
          [&](int task) { return kernels.probe_memory(memory.data() + task * bytes_per_thread, bytes_per_thread); }),
      .int8_macs_per_second = measure_peak_rate(pool, [&](int) { return kernels.probe_arithmetic(); }),
  };
}

}  // namespace edgeinfer
