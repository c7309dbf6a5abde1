#pragma once

#include <span>
#include <vector>

#include "core/common.h"

namespace edgeinfer {

constexpr int kPageSize = 64;  // positions in one KV cache page

// The blocks of one cache group, [sequence_count][column_count]. Column c is the page of the kPageSize positions from
// c * kPageSize; a recurrent group has one column. Entries that no token of the batch accesses may hold any value.
struct BlockTable {
  std::vector<int32_t> block_ids;
  int sequence_count, column_count;

  const int32_t* row(int sequence) const { return block_ids.data() + static_cast<size_t>(sequence) * column_count; }
};

// One forward pass over tokens from any number of sequences. `Batch` in edgeinfer/backends/base.py is its Python form.
// A token's result depends neither on the other sequences in its batch nor on how its sequence is split into batches.
struct Batch {
  int token_count;
  std::vector<const float*> inputs;      // per program input, [token_count][width]
  const int32_t* sequence_indices;       // [token_count], each a row of every block table
  const int32_t* positions;              // [token_count]
  std::vector<BlockTable> block_tables;  // per cache group
  // Outputs are computed for the last `output_count` tokens. The other tokens only update the cache.
  int output_count;
  std::vector<float*> outputs;  // per program output, [output_count][width]
  // If nonzero, only the `top_k` largest results of a two-plane matrix have to be exact.
  int top_k;

  const int32_t* block_ids(int group, int token) const { return block_tables[group].row(sequence_indices[token]); }
};

// Groups the tokens of a batch by recurrent state. Unlike a page, a state cannot rewind: it accepts only its next
// position, or position 0, which resets it.
class StateRuns {
 public:
  struct Run {
    int state;
    std::span<const int> token_indices;  // token indices, ascending
    bool resets_state;                   // whether it starts at position 0
  };

  const std::vector<Run>& runs() const { return runs_; }

  // Tracks states 0 to count - 1.
  void reserve_states(int count);
  // Validates the positions and builds the runs. Until `finish_batch`, their states accept only position 0.
  // The block table of `group` must be valid.
  void begin_batch(const Batch& batch, int group);
  void finish_batch(const Batch& batch);
  void set_next_position(int state, int position) { next_positions_[state] = position; }

 private:
  std::vector<int> next_positions_, tokens_;
  std::vector<Run> runs_;
};

}  // namespace edgeinfer
