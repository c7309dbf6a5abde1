#pragma once

#include "core/executor.h"
#include "core/plan.h"
#include "core/pool.h"
#include "cpu/block_storage.h"
#include "cpu/matmul_accelerator.h"
#include "cpu/prefetcher.h"
#include "cpu/span_attention.h"

namespace edgeinfer {

// Runs a program on the CPU. Its working memory is allocated once, for batches of up to `max_batch_tokens`.
class CpuExecutor final : public Executor {
 public:
  CpuExecutor(Program program, const KernelSet& kernels, std::shared_ptr<Pool> pool, int max_batch_tokens,
              KVCacheDtype kv_cache_dtype);

  bool run(const Batch& batch, const std::function<void()>& poll) override;
  std::string device() const override { return ran_on_accelerator_ ? accelerator_name_ : "cpu"; }
  Profile get_profile() override;
  size_t get_block_bytes(int group) const override;
  void reserve_blocks(int group, int count) override;
  void read_block(int group, int block_id, uint8_t* data) override;
  void write_block(int group, int block_id, const uint8_t* data, int position) override;
  void copy_block(int group, int source_id, int target_id, int position) override;

  // Offloads the matmuls that `accelerator` supports, for every later chunk of at least `min_tokens` tokens.
  void attach_accelerator(MatmulAccelerator& accelerator, int min_tokens, const std::function<void()>& poll);

 private:
  // Per-thread scratch memory.
  struct Scratch {
    float *values, *rotated, *gate, *attention, *delta_rule;
    int32_t* sums;
    uint8_t* unpacked_weights;
  };
  // Consecutive positions of one sequence.
  struct Run {
    int row, rows;
  };

  void allocate_workspace();
  void allocate_cache();
  HeadLayout get_head_layout(const Attention& op) const { return {op.head_size, kv_cache_dtype_}; }
  uint32_t* get_block(int group, int block_id) const;
  int get_first_token(bool all_tokens) const { return all_tokens ? 0 : batch_->token_count - batch_->output_count; }
  // Returns the tokens of the current chunk: all of them, or only the output tokens.
  Span get_chunk_tokens(bool all_tokens) const {
    return {std::clamp(get_first_token(all_tokens), chunk_.begin, chunk_.end), chunk_.end};
  }
  void begin_chunk(Span chunk);
  // Returns the buffer of `value`, starting at `token`.
  Rows get_rows(Value value, int token, int thread = 0) const;
  template <class T>
  const T& op(Value value) const {
    return *std::get_if<T>(&program_.op(value));
  }

  void run(const TokenwiseStage& stage);
  void compute_token(Value value, int token, int thread) const;
  void quantize_token(const TokenwiseStage::Item& item, int token, int thread, bool extracts_outliers) const;
  void write_kv_cache(Value value, int row, int thread) const;

  void run(const LinearStage& stage);
  uint64_t hash_shape(const LinearStage& stage) const;
  bool collect_input_limits(const LinearStage& stage);
  void begin_accelerator_stage(Span tokens);
  bool run_on_accelerator(const LinearStage& stage);
  void prefetch_external_weights() const;
  void multiply_panel(const LinearStage::Matmul& matmul, int panel, Span tokens, int thread,
                      bool high_plane_only = false) const;
  template <class Kernel>
  void for_each_panel_matmul(const LinearStage::Matmul& matmul, int panel, Span tokens, int thread,
                             const Kernel& kernel) const;
  bool can_prune_top_k(const LinearStage& stage) const;
  void run_top_k_pruned(const LinearStage::Matmul& matmul);

  void run(const MixingStage& stage);
  void run_op(const Attention& attention, Value value);
  void run_op(const SpanAttention& attention, Value value);
  void run_op(const DeltaRule& rule, Value value);

  const KernelSet& kernels_;
  const std::shared_ptr<Pool> pool_;
  const KVCacheDtype kv_cache_dtype_;
  const Plan plan_;
  const int max_chunk_tokens_;
  const Prefetcher prefetcher_;
  std::vector<BlockStorage> storages_;  // by cache group
  std::vector<size_t> cache_offsets_;   // by value: the offset of its region in a block, in words
  SpanAttender span_attender_;

  std::string accelerator_name_;
  int accelerator_min_tokens_ = 0;
  std::vector<std::unique_ptr<MatmulAccelerator::Stage>> accelerator_stages_;  // by stage

  Buffer workspace_;
  float *batch_arena_ = nullptr, *chunk_arena_ = nullptr;
  QuantizedInputs quantized_inputs_ = {};
  std::vector<Scratch> scratch_;
  std::array<double, std::variant_size_v<Stage>> stage_seconds_ = {};  // by kind of stage

  // State of the running batch. The vectors keep their capacity, so a batch allocates only if the context has grown.
  const Batch* batch_ = nullptr;
  std::function<void()> poll_if_due_;  // lets the caller check for signals
  size_t stage_index_ = 0;
  Span chunk_ = {};
  // If set, it has received the inputs of the next linear stage, starting at row `first_accelerator_row_`.
  MatmulAccelerator::Stage* pending_accelerator_stage_ = nullptr;
  int first_accelerator_row_ = 0;
  bool ran_on_accelerator_ = false;  // false after a fallback to the CPU
  // By token: its first row in the quantized inputs. Each chunk starts at 0, and position 0 takes two rows.
  std::vector<int> input_row_offsets_;
  std::vector<int> panel_order_, pending_panels_;
  std::vector<Run> runs_;
  std::vector<float> partials_, upper_bounds_;
  std::vector<bool> is_exact_panel_;
  std::vector<uint16_t> input_limits_;  // of the next linear stage
};

}  // namespace edgeinfer
