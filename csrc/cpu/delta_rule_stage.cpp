// The delta rule stage on the CPU. A task is one key head of one sequence.
#include "cpu/executor.h"

namespace edgeinfer {

void CpuExecutor::run_op(const DeltaRule& rule, Value value) {
  const DeltaLayout layout(program_, rule);
  const int run_count = state_runs_.runs().size();
  // Tasks are ordered by head first, so that one long sequence among short ones is still spread over all threads.
  pool_->run(layout.key_heads * run_count, [&](int task, int thread) {
    const StateRuns::Run& run = state_runs_.runs()[task % run_count];
    for (int first_token = 0, token_count = run.token_indices.size(); first_token < token_count;
         first_token += kDeltaTokens) {
      kernels_.delta_rule({
          .op = &rule,
          .layout = layout,
          .x = get_rows(rule.x, 0),
          .step = get_rows(rule.time_step, 0),
          .write = get_rows(rule.beta_logit, 0),
          .y = get_rows(value, 0),
          .rows = &run.token_indices[first_token],
          .count = std::min(kDeltaTokens, token_count - first_token),
          .key_head = task / run_count,
          .state = reinterpret_cast<float*>(storages_[recurrent_group_].blocks()[run.state] + cache_offsets_[value]),
          .scratch = scratch_[thread].delta_rule,
      });
    }
  });
}

}  // namespace edgeinfer
