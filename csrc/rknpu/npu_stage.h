// Runs one linear stage on the NPU, and reduces its partial sums on the CPU while the NPU computes later ones.
#pragma once

#include "rknpu/npu.h"

namespace edgeinfer::rknpu {

class NpuStage final : public MatmulAccelerator::Stage {
 public:
  // Normally the Npu owns `uploaded`, so that falling back to the CPU frees it. `pool` must outlive this object.
  NpuStage(std::shared_ptr<Npu> npu, const std::shared_ptr<const UploadedStage>& uploaded, bool owns_uploaded,
           Pool& pool);

  bool begin(int row_count) override;
  void set_input(int row, const int8_t* inputs) override;
  bool run(const std::function<void(Span)>& on_tasks_ready) override;
  void read_results(int task, bool is_factor, Span rows, int32_t* sums) const override;

 private:
  // Consecutive rows of the step. In A and C, the checksum row follows them.
  struct Chunk {
    Span rows;
    int m;
    int checksum_factor;
  };

  // The C matrices whose sum is the current n-block's result so far: the accumulator, then the pending shards.
  struct SumSources {
    std::array<const int32_t*, kOutputBufferCount + 1> pointers;
    size_t count = 0;

    void add(const int32_t* pointer) { pointers[count++] = pointer; }
    std::span<const int32_t* const> span() const { return {pointers.data(), count}; }
  };

  void write_row(int chunk, int row_in_chunk, const int8_t* inputs) const;
  void write_checksum_row(int chunk);
  std::vector<MatmulJob> build_jobs(const UploadedStage& uploaded) const;
  int consume_shards(int completed_shard_count, const std::function<void(Span)>& on_tasks_ready);
  void accumulate_pending_shards();
  SumSources get_sources(int chunk) const;
  const int32_t* get_shard_sums(int shard, int chunk) const;
  int32_t* get_accumulator(int chunk) const;

  const std::shared_ptr<Npu> npu_;
  const std::weak_ptr<const UploadedStage> uploaded_;
  const std::shared_ptr<const UploadedStage> owned_uploaded_;
  const Partition partition_;
  Pool& pool_;
  std::vector<int8_t> checksum_inputs_;

  // Valid from `begin` until `run` returns.
  std::vector<Chunk> chunks_;
  std::shared_ptr<const IoBuffers> retained_io_buffers_;  // in case another thread closes the NPU
  const IoBuffers* io_buffers_ = nullptr;

  // Valid during `run`.
  const int32_t* expected_checksums_ = nullptr;
  Span pending_shards_ = {};  // completed shards of the current n-block that are not yet in the accumulator
  mutable std::atomic<bool> has_wrong_checksum_ = false;
};

}  // namespace edgeinfer::rknpu
