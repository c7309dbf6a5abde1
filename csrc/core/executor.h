#pragma once

#include <functional>
#include <string>

#include "core/batch.h"
#include "core/profile.h"
#include "core/program.h"

namespace edgeinfer {

enum class KVCacheDtype { kFloat32, kInt16, kInt8 };

// Runs batches of one program on one device. edgeinfer/backends/base.py states the same contract for Python.
// A block is a KV page or a recurrent state, and `group` is an index into Program::cache_groups.
class Executor {
 public:
  Executor(Program program, int max_batch_tokens);
  virtual ~Executor() = default;

  // Returns whether all outputs are finite. `poll` is called a few times a second, and may throw.
  virtual bool run(const Batch& batch, const std::function<void()>& poll) = 0;
  // The device that ran the last batch's matmuls, named as for `load`.
  virtual std::string device() const = 0;
  virtual Profile get_profile() = 0;

  virtual size_t get_block_bytes(int group) const = 0;
  // Makes blocks 0 to count - 1 exist.
  virtual void reserve_blocks(int group, int count) = 0;
  // These copy get_block_bytes(group) bytes in the executor's own layout. A written state expects `position` next.
  virtual void read_block(int group, int block_id, uint8_t* data) = 0;
  virtual void write_block(int group, int block_id, const uint8_t* data, int position) = 0;
  virtual void copy_block(int group, int source_id, int target_id, int position);

  const Program& program() const { return program_; }

 protected:
  // The subclass holds its lock when it calls any of these but check_group.
  void check_group(int group) const;
  void check_reservation(int group, int count) const;
  void check_block(int group, int block_id) const;
  void record_reservation(int group, int count);
  void record_write(int group, int block_id, int position);
  // Throws unless `batch` is safe to run, then builds `state_runs_`. `all_tokens` is Plan::all_tokens.
  void begin_batch(const Batch& batch, const std::vector<bool>& all_tokens);

  const Program program_;
  const int max_batch_tokens_;
  int recurrent_group_ = kNoGroup;
  StateRuns state_runs_;

 private:
  void check_block_table(const Batch& batch, int group) const;

  std::vector<int> block_counts_;  // by group
};

}  // namespace edgeinfer
