// Tests of the pool's auxiliary threads. test_auxiliary_threads.py compiles this file, and runs each test by name.
#include "core/pool.h"

#include <sched.h>

#include <cassert>
#include <chrono>
#include <map>
#include <string>

namespace {

using namespace edgeinfer;

constexpr int kFastThreads = 4;

// Simulates a job of unit tasks on kFastThreads threads, and one auxiliary thread that needs `slowdown` units per task.
// Returns the job's duration.
int simulate_job(int task_count, int slowdown, ClaimThreshold& threshold) {
  threshold.record_job();
  int unclaimed_count = task_count;
  int time = 0;
  while (unclaimed_count > 0 && threshold.allows_claim(unclaimed_count)) {
    const int unclaimed_after = std::max(0, unclaimed_count - 1 - slowdown * kFastThreads);
    threshold.record_task(unclaimed_count, unclaimed_after);
    unclaimed_count = unclaimed_after;
    time += slowdown;
  }
  return time + ceil_div(unclaimed_count, kFastThreads);
}

void test_threshold_prevents_delays() {
  for (int slowdown : {1, 3, 5, 12, 100}) {
    for (int task_count : {8, 24, 32, 140}) {
      ClaimThreshold threshold(2);
      const int baseline = ceil_div(task_count, kFastThreads);
      int delayed_count = 0;
      int duration = 0;
      for (int job = 0; job < 200; ++job) {
        duration = simulate_job(task_count, slowdown, threshold);
        delayed_count += duration > baseline;
      }
      assert(delayed_count <= 4 && duration <= baseline);
      if (task_count == 140 && slowdown <= 5) assert(duration < baseline);
    }
  }
}

void test_threshold_recovers_from_preemption() {
  ClaimThreshold threshold(16);
  threshold.record_task(140, 0);
  assert(!threshold.allows_claim(140));
  for (int job = 0; job < 300; ++job) simulate_job(140, 3, threshold);
  const int claimed_per_task = 1 + 3 * kFastThreads;  // its own, and those of the fast threads meanwhile
  assert(threshold.allows_claim(claimed_per_task + 1) && !threshold.allows_claim(claimed_per_task));
}

// Returns how many of `job_count` jobs, of three alternating costs, use auxiliary threads.
int count_auxiliary_jobs(SpeedupAutotuner& autotuner, int job_count, double speedup) {
  int count = 0;
  for (int job = 0; job < job_count; ++job) {
    const int cost = 1 + job % 3 * 10;
    const bool uses_auxiliary = autotuner.uses_auxiliary_threads(cost);
    autotuner.record_job(cost, uses_auxiliary ? cost / speedup : cost);
    count += uses_auxiliary;
  }
  return count;
}

void test_autotuner_enables_only_a_speedup() {
  SpeedupAutotuner autotuner;
  for (double speedup : {1.3, 0.8, 1.05, 1.01}) {
    count_auxiliary_jobs(autotuner, SpeedupAutotuner::kJobsBetweenTrials - 100, speedup);
    count_auxiliary_jobs(autotuner, 300, speedup);
    assert(count_auxiliary_jobs(autotuner, 20, speedup) == (speedup >= SpeedupAutotuner::kMinSpeedup ? 20 : 0));
  }
  assert(autotuner.trial_index() == 4);
}

// The auxiliary thread's tasks take five times as long, and jobs alternate, so it may wake during a small one.
void test_auxiliary_thread_runs_only_large_jobs() {
  constexpr int kTaskCount = 40;
  Pool pool(2, {}, {sched_getcpu()});
  const Pool::Lease lease(pool);
  for (int job = 0; job < 60 || pool.auxiliary_task_count() == 0; ++job) {
    const bool is_large = job % 2;
    std::vector<int> run_counts(kTaskCount);
    auto work = [&](int task, int thread) {
      const bool is_auxiliary = thread >= pool.threads();
      assert(thread < pool.total_threads() && (is_large || !is_auxiliary));
      std::this_thread::sleep_for(std::chrono::microseconds(is_auxiliary ? 500 : 100));
      ++run_counts[task];
    };
    is_large ? pool.run_large(kTaskCount, 1, work) : pool.run(kTaskCount, work);
    assert(run_counts == std::vector<int>(kTaskCount, 1));
  }
}

}  // namespace

int main(int, char** arguments) {
  const std::map<std::string, void (*)()> tests = {
      {"threshold_prevents_delays", test_threshold_prevents_delays},
      {"threshold_recovers_from_preemption", test_threshold_recovers_from_preemption},
      {"autotuner_enables_only_a_speedup", test_autotuner_enables_only_a_speedup},
      {"auxiliary_thread_runs_only_large_jobs", test_auxiliary_thread_runs_only_large_jobs},
  };
  tests.at(arguments[1])();
}
