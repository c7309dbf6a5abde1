#include "rknpu/core_workers.h"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <sstream>
#include <system_error>

namespace edgeinfer::rknpu {

using Clock = std::chrono::steady_clock;

struct CoreWorkers::SharedState {
  static constexpr int kIdle = -1;

  struct Worker {
    std::thread thread;
    std::condition_variable work_available;
    std::deque<int> queue;  // indices into `jobs`
    int running_index = kIdle;
    bool is_abandoned = false;  // its running job has timed out
    MatmulJob abandoned_job;    // keeps alive the buffers that the NPU may still write
  };

  SharedState(Runtime& runtime, int core_count) : runtime(runtime), workers(core_count) {}

  Runtime& runtime;
  std::mutex mutex;
  std::condition_variable job_completed;
  std::vector<Worker> workers;
  std::span<const MatmulJob> jobs;
  std::vector<bool> is_completed;  // by job
  std::exception_ptr first_error;
  bool is_stopping = false;
};

CoreWorkers::CoreWorkers(Runtime& runtime, int core_count, Seconds timeout)
    : runtime_(runtime), timeout_(timeout), state_(std::make_shared<SharedState>(runtime, core_count)) {
  try {
    for (int core = 0; core < core_count; ++core) {
      state_->workers[core].thread = std::thread(run_worker_loop, state_, core);
    }
  } catch (const std::system_error&) {
    stop_workers();
    throw NpuError("cannot start " + std::to_string(core_count) + " worker threads for the NPU's cores",
                   "raise the system's thread limit, or use device=\"cpu\"");
  }
}

CoreWorkers::~CoreWorkers() {
  // The threads do not exist in a forked child. Their references to `state_` remain, so it is never destroyed there.
  if (!runtime_.is_forked()) stop_workers();
}

void CoreWorkers::stop_workers() {
  for (SharedState::Worker& worker : state_->workers) {
    std::unique_lock lock(state_->mutex);
    state_->is_stopping = true;
    const bool is_abandoned = worker.is_abandoned;
    lock.unlock();
    worker.work_available.notify_one();
    if (!worker.thread.joinable()) continue;
    if (is_abandoned) {
      worker.thread.detach();
    } else {
      worker.thread.join();
    }
  }
}

void CoreWorkers::run_worker_loop(std::shared_ptr<SharedState> state, int core) {
  pthread_setname_np(pthread_self(), "edgeinfer-npu");
  SharedState::Worker& worker = state->workers[core];
  std::unique_lock lock(state->mutex);
  for (;;) {
    worker.work_available.wait(lock, [&] { return state->is_stopping || !worker.queue.empty(); });
    if (state->is_stopping) return;
    const int job_index = worker.queue.front();
    worker.queue.pop_front();
    worker.running_index = job_index;
    // `jobs` dangles after a timeout, so it is dereferenced only under the lock.
    const MatmulJob& job = state->jobs[job_index];
    Context& context = *job.context;
    const int m = job.m;
    const DeviceBuffer &a = *job.a, &b = *job.b, &c = *job.c;
    lock.unlock();
    std::exception_ptr error;
    try {
      context.run(m, a, b, c);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    worker.running_index = SharedState::kIdle;
    if (worker.is_abandoned) {
      lock.unlock();
      const Runtime::Lock runtime_lock = state->runtime.acquire_lock_unchecked();
      worker.abandoned_job = {};
      state->runtime.remove_abandoned_run();
      lock.lock();
      worker.is_abandoned = false;
    } else {
      state->is_completed[job_index] = true;
      if (!state->first_error) state->first_error = std::move(error);
      state->job_completed.notify_one();
    }
  }
}

void CoreWorkers::run(std::span<const MatmulJob> jobs, int window_size, const std::function<int(int)>& on_progress) {
  SharedState& state = *state_;
  const int job_count = jobs.size();
  auto compute_deadline = [&] { return Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout_); };
  Clock::time_point deadline = compute_deadline();
  try {
    std::unique_lock lock(state.mutex);
    state.jobs = jobs;
    state.is_completed.assign(job_count, false);
    state.first_error = nullptr;
    int queued_count = 0;
    auto queue_window = [&](int released_count) {
      for (; queued_count < std::min(job_count, released_count + window_size); ++queued_count) {
        SharedState::Worker& worker = state.workers[jobs[queued_count].context->core()];
        worker.queue.push_back(queued_count);
        worker.work_available.notify_one();
      }
    };
    queue_window(0);

    int completed_count = 0;
    auto has_progress = [&] { return state.first_error || state.is_completed[completed_count]; };
    while (completed_count < job_count) {
      if (!state.job_completed.wait_until(lock, deadline, has_progress)) {
        std::ostringstream reason;
        reason << "the NPU's core " << jobs[completed_count].context->core() << " timed out: no result in "
               << timeout_.count() << " s";
        throw NpuError(reason.str());
      }
      if (state.first_error) std::rethrow_exception(state.first_error);
      while (completed_count < job_count && state.is_completed[completed_count]) ++completed_count;
      lock.unlock();
      const int released_count = on_progress(completed_count);
      lock.lock();
      queue_window(released_count);
      deadline = compute_deadline();
    }
  } catch (...) {
    cancel_jobs(deadline);
    throw;
  }
}

// Drops the queued jobs and waits for the running ones. Those still running at the deadline are abandoned.
void CoreWorkers::cancel_jobs(Clock::time_point deadline) {
  SharedState& state = *state_;
  std::unique_lock lock(state.mutex);
  for (SharedState::Worker& worker : state.workers) worker.queue.clear();
  for (SharedState::Worker& worker : state.workers) {
    auto is_idle = [&] { return worker.running_index == SharedState::kIdle; };
    if (state.job_completed.wait_until(lock, deadline, is_idle)) continue;
    worker.abandoned_job = state.jobs[worker.running_index];
    worker.is_abandoned = true;
    runtime_.add_abandoned_run();
  }
}

}  // namespace edgeinfer::rknpu
