#pragma once

#include <chrono>
#include <unordered_map>

#include "core/executor.h"
#include "opencl/cache_storage.h"
#include "opencl/layout.h"
#include "opencl/weights.h"

namespace edgeinfer::opencl {

// Runs a program on an OpenCL device. A step is one upload, one launch per stage, one download per output, and one
// wait. Each executor has its own queue and kernel objects, and serializes its calls.
class OpenClExecutor final : public Executor {
 public:
  // The program's matrices are the `metadata` of `weights`. device() returns `name`.
  OpenClExecutor(Program program, std::shared_ptr<Context> context,
                 const std::vector<std::shared_ptr<Weights>>& weights, std::string name, int max_batch_tokens,
                 KVCacheDtype kv_cache_dtype, bool timed);

  bool run(const Batch& batch, const std::function<void()>& poll) override;
  std::string device() const override { return name_; }
  Profile get_profile() override;
  size_t get_block_bytes(int group) const override;
  void reserve_blocks(int group, int count) override;
  void read_block(int group, int block_id, uint8_t* data) override;
  void write_block(int group, int block_id, const uint8_t* data, int position) override;

 private:
  using Clock = std::chrono::steady_clock;
  class CallGuard;

  // Returns the offset in `constants_` of one of the program's vectors, or ABSENT if it is empty.
  int get_constant_offset(const std::vector<float>& vector) const {
    return vector.empty() ? ABSENT : constant_offsets_.at(&vector);
  }
  const Weights& get_weights(Value linear) const { return *weights_.at(op<Linear>(linear).weight.get()); }
  template <class T>
  const T& op(Value value) const {
    return std::get<T>(program_.op(value));
  }
  int first_row(Value value) const { return layout_.first_row(plan_.all_tokens[value]); }

  void allocate_cache(bool is_float_cache);
  void upload_constants();
  void ensure_capacity(Memory& memory, size_t bytes, const char* purpose);
  void poll_if_due(double work);

  TokenwiseParams make_tokenwise_params(const TokenwiseStage::Item& item) const;
  void run(const TokenwiseStage& stage);
  MatmulParams make_matmul_params(Value linear, Value result, std::optional<Function> function, int chunk) const;
  void run(const LinearStage& stage);
  const Memory& get_cache_memory(Value attention) const;
  void run(const MixingStage& stage);
  void launch_attention(Value value);
  void run_op(const Attention& attention, Value value);
  void run_op(const SpanAttention& attention, Value value);
  DeltaRuleJob make_delta_rule_job(Value value) const;
  void run_op(const DeltaRule& rule, Value value);

  const std::shared_ptr<Context> context_;
  const std::string name_;
  const Plan plan_;
  const Kernels kernels_;
  std::map<const Matrix*, std::shared_ptr<Weights>> weights_;
  std::unordered_map<const std::vector<float>*, int> constant_offsets_;
  Queue queue_;
  Memory constants_, arena_, span_cache_;
  std::vector<CacheStorage> cache_storage_;  // by cache group
  StepLayout layout_;
  std::recursive_mutex mutex_;
  bool in_call_ = false;

  // A long step is split into time slices, each followed by a wait and a poll. Work is in multiply-adds.
  double time_slice_work_ = 1e10;
  // State of the current step.
  int rows_ = 0;
  const std::function<void()>* poll_ = nullptr;
  double work_ = 0;
  Clock::time_point time_slice_start_;
};

}  // namespace edgeinfer::opencl
