#include "core/pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <system_error>
#include <utility>

namespace edgeinfer {
namespace {

constexpr int kMaxThreads = 1024;
// Workers spin this long before they sleep. It covers the sampling between two decode steps, even on a slow core.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
// After this many spins a waiting thread calls sched_yield.
constexpr int kSpinsBeforeYield = 4096;
// About one thread's share of a board's last-level cache. Only the gap between two steps is long enough to fill it.
constexpr size_t kIdlePrefetchBytes = 1 << 20;
// A flag in a queue's range. Being in the same word, it keeps a late auxiliary thread from claiming the next job's
// task.
constexpr uint64_t kAllowsAuxiliary = uint64_t{1} << 63;
// An auxiliary thread is assumed to be this many times slower until it has run a task.
constexpr int kInitialSlowdown = 4;

void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` does nothing on Cortex cores
#endif
}

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

cpu_set_t make_cpu_set(const std::vector<int>& cpus, int excluded_cpu = -1) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) {
    if (cpu != excluded_cpu || cpus.size() == 1) CPU_SET(cpu, &set);
  }
  return set;
}

uint32_t get_range_end(uint64_t range) { return (range & ~kAllowsAuxiliary) >> 32; }

int get_range_size(uint64_t range) { return get_range_end(range) - static_cast<uint32_t>(range); }

// Atomically removes and returns the first or last task of `range`. Returns -1 if it is empty or lacks `required_flag`.
int claim_task(std::atomic<uint64_t>& range, bool from_front, uint64_t required_flag = 0) {
  uint64_t current = range.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t begin = current, end = get_range_end(current);
    if (begin == end || (current & required_flag) != required_flag) return -1;
    const uint64_t remaining = from_front ? current + 1 : current - (uint64_t{1} << 32);
    if (range.compare_exchange_weak(current, remaining, std::memory_order_acquire)) return from_front ? begin : end - 1;
  }
}

}  // namespace

Pool::Pool(int thread_count, std::vector<int> cpus, std::vector<int> auxiliary_cpus)
    : thread_count_(thread_count), cpus_(std::move(cpus)), auxiliary_cpus_(std::move(auxiliary_cpus)) {
  require(thread_count >= 1 && thread_count <= kMaxThreads, "threads=", thread_count, " is outside [1, ", kMaxThreads,
          "]");
  require(std::ssize(auxiliary_cpus_) <= kMaxThreads, "there are more than ", kMaxThreads, " auxiliary CPUs");
  for (const std::vector<int>& list : {cpus_, auxiliary_cpus_}) {
    for (int cpu : list) require(cpu >= 0 && cpu < CPU_SETSIZE, "cpu=", cpu, " is out of range");
  }
  queues_ = std::vector<TaskQueue>(total_threads());
}

Pool::~Pool() { join_workers(); }

Pool::TryLock::TryLock(Pool& pool) : pool_(pool) {
  const pid_t pid = getpid();
  is_acquired_ = pool.owner_pid_.exchange(pid) != pid;
}

Pool::TryLock::~TryLock() {
  if (is_acquired_) pool_.owner_pid_ = 0;
}

void Pool::stop() {
  if (const TryLock lock{*this}) join_workers();
}

void Pool::start_workers() {
  join_workers();
  for (TaskQueue& queue : queues_) queue.range = 0;  // the process may have forked during a job
  stopping_ = false;
  job_signal_.sleeper_count = 0;
  auxiliary_signal_.sleeper_count = 0;
  caller_cpu_ = -1;
  workers_ = std::make_unique<std::vector<std::thread>>();
  worker_pid_ = getpid();
  try {
    for (int thread = 1; thread < total_threads(); ++thread) {
      workers_->emplace_back(thread < thread_count_ ? &Pool::run_worker : &Pool::run_auxiliary_worker, this, thread);
    }
  } catch (const std::system_error&) {
    // The thread limit is reached. The existing threads steal the tasks of the missing ones.
  }
}

void Pool::join_workers() {
  if (std::exchange(worker_pid_, 0) != getpid()) {
    // After a fork the threads exist only in the parent, so their handles can be neither joined nor destroyed.
    static_cast<void>(workers_.release());
    return;
  }
  stopping_ = true;
  job_signal_.notify_all();
  auxiliary_signal_.notify_all();
  for (std::thread& worker : *workers_) worker.join();
  workers_.reset();
}

// Without this, the OS scheduler can leave a worker on the core of the thread that woke it for a whole prefill.
void Pool::exclude_cpu_from_workers(int cpu) {
  if (cpu == caller_cpu_) return;
  caller_cpu_ = cpu;
  const cpu_set_t worker_cpus = make_cpu_set(cpus_, cpu);
  const int worker_count = std::min<int>(workers_->size(), thread_count_ - 1);  // the rest are auxiliary
  for (int index = 0; index < worker_count; ++index) {
    pthread_setaffinity_np((*workers_)[index].native_handle(), sizeof worker_cpus, &worker_cpus);
  }
}

struct Pool::Lease::Affinity {
  cpu_set_t set;
};

Pool::Lease::Lease(Pool& pool) : lock_(pool) {
  require(static_cast<bool>(lock_), "the threads are already running a step");
  if (pool.worker_pid_ != getpid()) pool.start_workers();
  if (pool.cpus_.empty()) return;
  if (std::find(pool.cpus_.begin(), pool.cpus_.end(), sched_getcpu()) == pool.cpus_.end()) {
    saved_affinity_ = std::make_unique<Affinity>();
    sched_getaffinity(0, sizeof(cpu_set_t), &saved_affinity_->set);
    const cpu_set_t pool_cpus = make_cpu_set(pool.cpus_);
    sched_setaffinity(0, sizeof pool_cpus, &pool_cpus);
  }
  pool.exclude_cpu_from_workers(sched_getcpu());
}

Pool::Lease::~Lease() {
  if (saved_affinity_) sched_setaffinity(0, sizeof(cpu_set_t), &saved_affinity_->set);
}

void Pool::dispatch(int task_count, const void* work, TaskFunction task_function, bool allows_auxiliary) {
  const uint64_t flags = allows_auxiliary ? kAllowsAuxiliary : 0;
  work_ = work;
  task_function_ = task_function;
  pending_task_count_.store(task_count, std::memory_order_relaxed);
  for (int thread = 0; thread < thread_count_; ++thread) {
    const uint64_t begin = first_task(thread, task_count), end = first_task(thread + 1, task_count);
    queues_[thread].range.store(begin | end << 32 | flags, std::memory_order_release);
  }
  job_signal_.notify_all();
  if (allows_auxiliary) auxiliary_signal_.notify_all();
  run_available_tasks(0);
  for (int spin_count = 0; pending_task_count_.load(std::memory_order_acquire) != 0; ++spin_count)
    wait_briefly(0, spin_count);
}

void Pool::dispatch_large(int task_count, uint64_t job_key, const void* work, TaskFunction task_function) {
  trial_index_.store(autotuner_.trial_index(), std::memory_order_relaxed);
  const auto start = std::chrono::steady_clock::now();
  dispatch(task_count, work, task_function, autotuner_.uses_auxiliary_threads(job_key));
  autotuner_.record_job(job_key, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

// Sequentially consistent, like run_until_stopped: either this sees the sleeper, or the sleeper sees the new epoch.
void Pool::Signal::notify_all() {
  ++epoch;
  if (sleeper_count > 0) futex(epoch, FUTEX_WAKE_PRIVATE, INT_MAX);
}

// Calls run_tasks() after each notification of `signal`.
template <class RunTasks>
void Pool::run_until_stopped(int thread, Signal& signal, const RunTasks& run_tasks) {
  pthread_setname_np(pthread_self(), "edgeinfer");
  for (;;) {
    const uint32_t epoch = signal.epoch.load(std::memory_order_acquire);
    if (stopping_) return;
    run_tasks();
    std::chrono::steady_clock::time_point spin_deadline;
    for (int spin_count = 0; signal.epoch.load(std::memory_order_relaxed) == epoch;
         spin_count += spin_count <= kSpinsBeforeYield) {
      wait_briefly(thread, spin_count);
      if (spin_count == kSpinsBeforeYield) spin_deadline = std::chrono::steady_clock::now() + kSpinTime;
      if (spin_count > kSpinsBeforeYield && std::chrono::steady_clock::now() > spin_deadline) {
        ++signal.sleeper_count;
        futex(signal.epoch, FUTEX_WAIT_PRIVATE, epoch);
        --signal.sleeper_count;
      }
    }
  }
}

void Pool::run_worker(int thread) {
  run_until_stopped(thread, job_signal_, [&] { run_available_tasks(thread); });
}

void Pool::run_auxiliary_worker(int thread) {
  const cpu_set_t cpu = make_cpu_set({auxiliary_cpus_[thread - thread_count_]});
  // If the CPU is offline, an unpinned thread would only compete with the others.
  if (sched_setaffinity(0, sizeof cpu, &cpu) != 0) return;
  const ClaimThreshold initial_threshold(kInitialSlowdown * thread_count_ + auxiliary_cpus_.size());
  ClaimThreshold threshold = initial_threshold;
  int trial_index = 0;
  run_until_stopped(thread, auxiliary_signal_, [&] {
    // A threshold from an earlier burst of load would keep the thread idle, and the new trial would measure no speedup.
    const int current_index = trial_index_.load(std::memory_order_relaxed);
    if (std::exchange(trial_index, current_index) != current_index) threshold = initial_threshold;
    run_auxiliary_tasks(thread, threshold);
  });
}

int Pool::count_unclaimed_tasks() const {
  int count = 0;
  for (int thread = 0; thread < thread_count_; ++thread) {
    count += get_range_size(queues_[thread].range.load(std::memory_order_relaxed));
  }
  return count;
}

// Steals from the ranges in rotation, so that they shrink evenly.
void Pool::run_auxiliary_tasks(int thread, ClaimThreshold& threshold) {
  threshold.record_job();
  for (int victim = thread, miss_count = 0; miss_count < thread_count_; ++victim) {
    const int unclaimed_count = count_unclaimed_tasks();
    if (!threshold.allows_claim(unclaimed_count)) return;
    const int task = claim_task(queues_[victim % thread_count_].range, false, kAllowsAuxiliary);
    miss_count = task < 0 ? miss_count + 1 : 0;
    if (task < 0) continue;
    task_function_(work_, task, thread);
    threshold.record_task(unclaimed_count, count_unclaimed_tasks());
    auxiliary_task_count_.fetch_add(1, std::memory_order_relaxed);
    pending_task_count_.fetch_sub(1, std::memory_order_release);
  }
}

void Pool::run_available_tasks(int thread) {
  int completed_count = 0;
  for (int offset = 0; offset < thread_count_; ++offset) {
    TaskQueue& queue = queues_[(thread + offset) % thread_count_];
    for (int task; (task = claim_task(queue.range, offset == 0)) >= 0; ++completed_count)
      task_function_(work_, task, thread);
  }
  if (completed_count) pending_task_count_.fetch_sub(completed_count, std::memory_order_release);
}

void Pool::wait_briefly(int thread, int spin_count) {
  TaskQueue& queue = queues_[thread];
  if (spin_count == 0) {
    const char* prefetch_start = queue.prefetch_start.load(std::memory_order_relaxed);
    if (prefetch_start != queue.current_prefetch_start) {
      queue.current_prefetch_start = prefetch_start;
      queue.prefetched_bytes = 0;
    }
  }
  if (queue.current_prefetch_start && queue.prefetched_bytes < kIdlePrefetchBytes) {
    constexpr int kBytesPerCall = 4 * kCacheLine;
    const int count = queue.count.load(std::memory_order_relaxed);
    const char* address = queue.current_prefetch_start + queue.prefetched_bytes / count;
    for (int stream = 0; stream < count; ++stream, address += queue.stride.load(std::memory_order_relaxed)) {
      for (int offset = 0; offset < kBytesPerCall; offset += kCacheLine) __builtin_prefetch(address + offset, 0, 2);
    }
    queue.prefetched_bytes += count * kBytesPerCall;
  } else if (spin_count < kSpinsBeforeYield) {
    cpu_relax();
  } else {
    sched_yield();
  }
}

}  // namespace edgeinfer
