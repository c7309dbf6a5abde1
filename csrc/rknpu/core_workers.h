// One worker thread per NPU core, because rknn_matmul_run blocks and a context can use only one core.
#pragma once

#include <chrono>
#include <span>
#include <thread>

#include "rknpu/runtime.h"

namespace edgeinfer::rknpu {

// c = a * b for m rows, on the context's core.
struct MatmulJob {
  std::shared_ptr<Context> context;
  int m;
  std::shared_ptr<const DeviceBuffer> a, b, c;
};

class CoreWorkers {
 public:
  using Seconds = std::chrono::duration<double>;

  CoreWorkers(Runtime& runtime, int core_count, Seconds timeout);
  ~CoreWorkers();

  // Runs each core's jobs in order. Whenever the completed prefix of `jobs` grows, calls on_progress(its length), which
  // returns the length of the prefix whose results it no longer needs. Only the `window_size` jobs after that prefix
  // may start. Requires the runtime's lock. If it throws, no job is left running, except those that timed out.
  void run(std::span<const MatmulJob> jobs, int window_size,
           const std::function<int(int completed_count)>& on_progress);

 private:
  struct SharedState;

  static void run_worker_loop(std::shared_ptr<SharedState> state, int core);
  void cancel_jobs(std::chrono::steady_clock::time_point deadline);
  void stop_workers();

  Runtime& runtime_;
  const Seconds timeout_;
  const std::shared_ptr<SharedState> state_;  // shared, because a worker blocked in the library outlives this object
};

}  // namespace edgeinfer::rknpu
