#include "core/executor.h"

#include <algorithm>

namespace edgeinfer {

Executor::Executor(Program program, int max_batch_tokens)
    : program_(std::move(program)), max_batch_tokens_(max_batch_tokens), block_counts_(program_.cache_groups().size()) {
  require(max_batch_tokens >= 1 && max_batch_tokens <= 1 << 16, "max_batch_tokens=", max_batch_tokens,
          " is outside [1, 65536]");
  for (int group = 0; group < std::ssize(block_counts_); ++group) {
    if (!program_.cache_groups()[group].is_paged()) recurrent_group_ = group;
  }
}

void Executor::copy_block(int group, int source_id, int target_id, int position) {
  std::vector<uint8_t> data(get_block_bytes(group));
  read_block(group, source_id, data.data());
  write_block(group, target_id, data.data(), position);
}

void Executor::check_group(int group) const {
  require(group >= 0 && group < std::ssize(block_counts_), "group=", group, " is not one of the ", block_counts_.size(),
          " cache groups");
}

void Executor::check_reservation(int group, int count) const {
  check_group(group);
  require(count >= 0 && count <= kMaxSize, "count=", count, " is outside [0, ", kMaxSize, "]");
}

void Executor::check_block(int group, int block_id) const {
  check_group(group);
  require(block_id >= 0 && block_id < block_counts_[group], "block_id=", block_id, " is not reserved");
}

void Executor::record_reservation(int group, int count) {
  if (group == recurrent_group_) state_runs_.reserve_states(count);
  block_counts_[group] = std::max(block_counts_[group], count);
}

void Executor::record_write(int group, int block_id, int position) {
  if (group == recurrent_group_) state_runs_.set_next_position(block_id, std::clamp(position, 0, kMaxSize));
}

void Executor::begin_batch(const Batch& batch, const std::vector<bool>& all_tokens) {
  const int count = batch.token_count;
  require(count >= 1 && count <= max_batch_tokens_, "token_count=", count,
          " is outside [1, max_batch_tokens=", max_batch_tokens_, "]");
  require(batch.output_count >= 0 && batch.output_count <= count, "output_count=", batch.output_count,
          " is outside [0, token_count=", count, "]");
  require(batch.top_k >= 0, "top_k=", batch.top_k, " is negative");
  for (Value output : program_.outputs()) {
    require(!all_tokens[output] || batch.output_count == count,
            "an output that other tokens depend on needs output_count=token_count");
  }
  for (int position : std::span(batch.positions, count)) {
    require(position >= 0 && position < kMaxSize, "position=", position, " is out of range");
  }
  require(batch.block_tables.size() == block_counts_.size(), "block_tables needs one table per cache group");
  for (int group = 0; group < std::ssize(block_counts_); ++group) check_block_table(batch, group);
  if (recurrent_group_ != kNoGroup) state_runs_.begin_batch(batch, recurrent_group_);
}

// Checks the columns that each token accesses, from the start of its window to its own position.
void Executor::check_block_table(const Batch& batch, int group) const {
  const CacheSpec& spec = program_.cache_groups()[group];
  const BlockTable& table = batch.block_tables[group];
  require(spec.is_paged() || table.column_count == 1, "the block table of a recurrent group needs exactly one column");
  std::array<int, 3> previous_range = {-1, -1, -1};
  for (int token = 0; token < batch.token_count; ++token) {
    const int sequence = batch.sequence_indices[token], position = batch.positions[token];
    require(sequence >= 0 && sequence < table.sequence_count, "sequence_index=", sequence,
            " is not in the block table");
    const int first_column = spec.window ? std::max(position + 1 - spec.window, 0) / kPageSize : 0;
    const int last_column = spec.is_paged() ? position / kPageSize : 0;
    const std::array range = {sequence, first_column, last_column};
    if (range == previous_range) continue;
    previous_range = range;
    require(last_column < table.column_count, "position=", position, " is beyond the block table");
    for (int column = first_column; column <= last_column; ++column) check_block(group, table.row(sequence)[column]);
  }
}

}  // namespace edgeinfer
