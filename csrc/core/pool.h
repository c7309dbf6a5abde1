#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "core/auxiliary_policy.h"
#include "core/common.h"

namespace edgeinfer {

// A work-stealing thread pool that runs numbered tasks on the calling thread and its workers.
//
// Each thread starts at the front of its own contiguous range of tasks, so that it reads memory sequentially, and then
// steals from the back of the other ranges. A job ends when its tasks are complete, not at a barrier: a sleeping or
// descheduled worker causes no delay unless it has claimed a task.
//
// Auxiliary threads run on slow cores. They own no range, and steal only from the jobs of run_large.
class Pool {
  // Locks the pool for its lifetime. Converts to false if the pool was already locked.
  class TryLock {
   public:
    explicit TryLock(Pool& pool);
    ~TryLock();
    explicit operator bool() const { return is_acquired_; }

   private:
    Pool& pool_;
    bool is_acquired_;
  };

 public:
  // `cpus` is the CPU affinity of the threads. If it is empty, the affinity is not changed. Each of
  // `auxiliary_cpus` gets an auxiliary thread, in addition to `thread_count`.
  Pool(int thread_count, std::vector<int> cpus, std::vector<int> auxiliary_cpus = {});
  ~Pool();

  // Exclusive use of the pool for a series of jobs. The caller runs on one of `cpus` and the workers on the others.
  class Lease {
   public:
    explicit Lease(Pool& pool);
    ~Lease();

   private:
    struct Affinity;
    const TryLock lock_;
    std::unique_ptr<Affinity> saved_affinity_;
  };

  // Joins the workers, unless a Lease exists. The next Lease starts new ones.
  void stop();

  int threads() const { return thread_count_; }
  // Auxiliary threads have the indices from threads() up to this.
  int total_threads() const { return thread_count_ + auxiliary_cpus_.size(); }
  // The number of tasks that auxiliary threads have run.
  int64_t auxiliary_task_count() const { return auxiliary_task_count_; }

  // Returns the first task of the range that `thread` owns.
  int first_task(int thread, int task_count) const { return static_cast<int64_t>(task_count) * thread / thread_count_; }

  struct Streams {
    const void* start;
    size_t stride = 0;
    int count = 1;
  };
  // Makes `thread` prefetch `streams` while it waits. A torn read of two calls only wastes prefetches.
  void prefetch_when_idle(int thread, Streams streams) {
    TaskQueue& queue = queues_[thread];
    queue.stride.store(streams.stride, std::memory_order_relaxed);
    queue.count.store(streams.count, std::memory_order_relaxed);
    queue.prefetch_start.store(static_cast<const char*>(streams.start), std::memory_order_relaxed);
  }

  // Calls work(task, thread) for every task below `task_count`. `work` must not throw. Requires a Lease.
  template <class Work>
  void run(int task_count, const Work& work) {
    if (task_count <= 1 || thread_count_ == 1) {
      for (int task = 0; task < task_count; ++task) work(task, 0);
      return;
    }
    dispatch(task_count, &work, call_work<Work>, false);
  }

  // Like run, but auxiliary threads take part if they were measured to help. The tasks should be compute-bound and of
  // similar size. Jobs with equal `job_key` must take equally long.
  template <class Work>
  void run_large(int task_count, uint64_t job_key, const Work& work) {
    if (auxiliary_cpus_.empty()) return run(task_count, work);
    dispatch_large(task_count, job_key, &work, call_work<Work>);
  }

 private:
  using TaskFunction = void (*)(const void* work, int task, int thread);
  template <class Work>
  static void call_work(const void* work, int task, int thread) {
    (*static_cast<const Work*>(work))(task, thread);
  }
  // Workers wait for its epoch to change.
  struct Signal {
    std::atomic<uint32_t> epoch{0};
    std::atomic<int> sleeper_count{0};
    void notify_all();
  };
  struct alignas(kCacheLine) TaskQueue {
    std::atomic<uint64_t> range{0};  // first task in the low half; end and kAllowsAuxiliary in the high half
    std::atomic<const char*> prefetch_start{nullptr};
    std::atomic<size_t> stride{0};
    std::atomic<int> count{1};
    const char* current_prefetch_start = nullptr;  // only the owning thread accesses this and the next field
    size_t prefetched_bytes = 0;
  };

  void start_workers();
  void join_workers();
  void exclude_cpu_from_workers(int cpu);
  void dispatch(int task_count, const void* work, TaskFunction task_function, bool allows_auxiliary);
  void dispatch_large(int task_count, uint64_t job_key, const void* work, TaskFunction task_function);
  template <class RunTasks>
  void run_until_stopped(int thread, Signal& signal, const RunTasks& run_tasks);
  void run_worker(int thread);
  void run_auxiliary_worker(int thread);
  void run_available_tasks(int thread);
  void run_auxiliary_tasks(int thread, ClaimThreshold& threshold);
  int count_unclaimed_tasks() const;
  void wait_briefly(int thread, int spin_count);

  const int thread_count_;
  const std::vector<int> cpus_;
  const std::vector<int> auxiliary_cpus_;
  SpeedupAutotuner autotuner_;
  std::vector<TaskQueue> queues_;
  std::unique_ptr<std::vector<std::thread>> workers_;
  pid_t worker_pid_ = 0;  // the process in which the workers run
  int caller_cpu_ = -1;
  std::atomic<pid_t> owner_pid_{0};  // a pid, so that a forked child does not inherit the lock

  // A thread reads the job only after it has claimed a task, and the job cannot end before that task does.
  alignas(kCacheLine) Signal job_signal_;
  const void* work_ = nullptr;
  TaskFunction task_function_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(kCacheLine) std::atomic<int> pending_task_count_{0};
  alignas(kCacheLine) Signal auxiliary_signal_;  // separate, so that auxiliary threads sleep during decode
  std::atomic<int> trial_index_{0};              // the autotuner's, for the auxiliary threads
  std::atomic<int64_t> auxiliary_task_count_{0};
};

}  // namespace edgeinfer
