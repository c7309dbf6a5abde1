#include "core/batch.h"

#include <algorithm>
#include <numeric>

namespace edgeinfer {

void StateRuns::reserve_states(int count) {
  if (count > std::ssize(next_positions_)) next_positions_.resize(count);
}

void StateRuns::begin_batch(const Batch& batch, int group) {
  auto get_state = [&](int token) { return batch.block_ids(group, token)[0]; };
  tokens_.resize(batch.token_count);
  std::iota(tokens_.begin(), tokens_.end(), 0);
  std::ranges::sort(tokens_, {}, [&](int token) { return std::pair(get_state(token), token); });
  runs_.clear();
  for (size_t first = 0, end = 0; first < tokens_.size(); first = end) {
    const int state = get_state(tokens_[first]), start = batch.positions[tokens_[first]];
    for (; end < tokens_.size() && get_state(tokens_[end]) == state; ++end) {
      const int position = batch.positions[tokens_[end]];
      const int expected = (start == 0 ? 0 : next_positions_[state]) + static_cast<int>(end - first);
      require(position == expected, "recurrent state ", state, " cannot rewind or skip ahead to position=", position);
    }
    runs_.push_back({state, std::span(tokens_).subspan(first, end - first), start == 0});
  }
  for (const Run& run : runs_) next_positions_[run.state] = 0;
}

void StateRuns::finish_batch(const Batch& batch) {
  for (const Run& run : runs_) next_positions_[run.state] = batch.positions[run.token_indices.back()] + 1;
}

}  // namespace edgeinfer
