// The policies for auxiliary threads, which run on slow cores such as an RK3588's four Cortex-A55.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace edgeinfer {

// Keeps one auxiliary thread from finishing a job last. It claims a task only if more tasks are unclaimed than the
// other threads claim while it runs one. That number is learned from its previous tasks, so no clock is needed.
class ClaimThreshold {
 public:
  explicit ClaimThreshold(int initial_task_count) : min_task_count_(initial_task_count) {}

  bool allows_claim(int unclaimed_count) const { return unclaimed_count >= min_task_count_; }

  // Takes the job's unclaimed task counts from just before the claim and just after the task.
  void record_task(int unclaimed_before, int unclaimed_after) {
    idle_job_count_ = 0;
    if (unclaimed_after == 0) {
      // The other threads ran out of tasks, so `unclaimed_before` is only a lower bound.
      min_task_count_ = unclaimed_before + unclaimed_before / 2 + 1;
    } else {
      const int claimed_count = unclaimed_before - unclaimed_after;
      min_task_count_ = std::max(claimed_count + 1, min_task_count_ - 1 - min_task_count_ / 16);
    }
  }

  // A thread that was preempted once may have a threshold above every job's size, so the threshold decays when unused.
  void record_job() {
    if (++idle_job_count_ < kMaxIdleJobs) return;
    idle_job_count_ = 0;
    min_task_count_ = std::max(min_task_count_ / 2, 2);
  }

 private:
  static constexpr int kMaxIdleJobs = 256;

  int min_task_count_;
  int idle_job_count_ = 0;
};

// Measures whether auxiliary threads speed jobs up: they also use memory bandwidth and thermal headroom. A trial times
// pairs of jobs with equal keys, such as the same matmul in consecutive layers, one with them and one without. Its
// result holds for kJobsBetweenTrials jobs. It allocates nothing, so a fork cannot leave it inconsistent.
class SpeedupAutotuner {
 public:
  static constexpr int kPairCount = 32;
  static constexpr int kJobsBetweenTrials = 4096;
  static constexpr double kMinSpeedup = 1.03;

  // Increases when a trial starts.
  int trial_index() const { return trial_index_; }

  bool uses_auxiliary_threads(uint64_t job_key) {
    return remaining_job_count_ > 0 ? is_enabled_ : find_series(job_key).uses_auxiliary_threads();
  }

  // Records the duration of a job that followed uses_auxiliary_threads(job_key).
  void record_job(uint64_t job_key, double seconds) {
    if (remaining_job_count_ > 0) {
      if (--remaining_job_count_ == 0) ++trial_index_;
      return;
    }
    Series& series = find_series(job_key);
    (series.uses_auxiliary_threads() ? series.auxiliary_seconds : series.baseline_seconds) = seconds;
    if (++series.job_count % 2) return;
    trial_.baseline_seconds += series.baseline_seconds;
    trial_.auxiliary_seconds += series.auxiliary_seconds;
    if (++trial_.pair_count < kPairCount) return;
    is_enabled_ = trial_.baseline_seconds >= kMinSpeedup * trial_.auxiliary_seconds;
    remaining_job_count_ = kJobsBetweenTrials;
    trial_ = {};
  }

 private:
  // The jobs of one key, with the durations of the latest pair.
  struct Series {
    uint64_t key = 0;
    int job_count = 0;
    double baseline_seconds = 0, auxiliary_seconds = 0;

    // The order within a pair alternates, so that warm-up effects favor neither side.
    bool uses_auxiliary_threads() const { return job_count % 4 == 1 || job_count % 4 == 2; }
  };
  struct Trial {
    std::array<Series, 16> series = {};
    size_t key_count = 0;
    int pair_count = 0;
    double baseline_seconds = 0, auxiliary_seconds = 0;
  };

  // A new key replaces the oldest.
  Series& find_series(uint64_t job_key) {
    const auto found = std::ranges::find(trial_.series, job_key, &Series::key);
    if (found != trial_.series.end()) return *found;
    return trial_.series[trial_.key_count++ % trial_.series.size()] = {.key = job_key};
  }

  Trial trial_;
  int trial_index_ = 0;
  bool is_enabled_ = false;
  int remaining_job_count_ = 0;  // until the next trial; 0 during one
};

}  // namespace edgeinfer
