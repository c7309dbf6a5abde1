// The Rockchip NPU as the matmul accelerator of one model. docs/rknpu.md explains the design.
#pragma once

#include "rknpu/core_workers.h"
#include "rknpu/stage_weights.h"

namespace edgeinfer::rknpu {

struct UploadedStage {
  MatmulAccelerator::Matmuls matmuls;
  int domain;
  std::shared_ptr<StageWeights> weights;
  std::vector<std::shared_ptr<Context>> contexts;  // by shard
};

// All executors that use one Npu must share one thread pool, because the pool's lease serializes their steps.
class Npu final : public MatmulAccelerator, public std::enable_shared_from_this<Npu> {
 public:
  struct Settings {
    std::string library;
    std::string lock_path;
    std::string chip;  // if empty, detected from the cores that accept a matmul
    int domain_count;  // the number that the driver supports reliably
    double timeout_seconds;
    bool allow_cpu_fallback;  // after an error, disable the NPU instead of throwing
  };

  // Throws NpuError if the self-test fails.
  Npu(const Settings& settings, const KernelSet& kernels);
  ~Npu() override;

  std::string name() const override { return "rknpu"; }
  std::vector<std::unique_ptr<Stage>> upload_stages(const std::vector<Matmuls>& stages, Pool& pool,
                                                    const std::function<void()>& poll) override;

  const Chip& chip() const { return *chip_; }
  // The message of the error that disabled the NPU, if any. It does not block on a running step.
  std::optional<std::string> fallback_reason() const {
    return is_disabled_ ? std::optional(fallback_reason_) : std::nullopt;
  }
  // Frees everything except the buffers that hold the only copy of a matrix. Those are freed with their matrices.
  void close();

 private:
  friend class NpuStage;

  // How `upload_stages` lays out a program's stages.
  struct UploadPlan {
    std::vector<Partition> partitions;
    IoCapacity io_capacity;
    bool share_contexts;
  };

  void test_and_select_chip();
  Domain& get_domain(int index);
  bool is_uploaded(const Matrix& matrix) const;
  UploadPlan plan_upload(const std::vector<StageShape>& shapes) const;
  std::shared_ptr<UploadedStage> allocate_stage(const Matmuls& matmuls, const Partition& partition,
                                                const UploadPlan& plan);
  std::unique_ptr<Stage> upload_stage(const std::shared_ptr<UploadedStage>& stage, const UploadPlan& plan, Pool& pool);
  // Returns a value in [1, 127] that differs from the previous ones, so that stale results fail the check.
  int next_checksum_factor() { return last_checksum_factor_ = last_checksum_factor_ % 127 + 1; }
  // Calls `work` under the runtime's lock. Returns false if the NPU is disabled, or an error in `work` disables it.
  bool try_run(const std::function<void()>& work);
  void fall_back_to_cpu(const NpuError& error);

  Runtime& runtime_;
  const Settings settings_;
  const TileMatmul tile_matmul_;
  std::vector<std::shared_ptr<const UploadedStage>> uploaded_stages_;
  std::array<std::optional<Domain>, kMaxDomains> domains_;
  std::vector<int32_t> accumulator_;  // the partial sums of one n-block, by chunk, in the layout of C
  const Chip* chip_ = nullptr;
  std::optional<CoreWorkers> workers_;  // empty after `close`
  int current_domain_ = 0;              // receives the next weights
  int last_checksum_factor_ = 0;
  std::string fallback_reason_;
  std::atomic<bool> is_disabled_ = false;
};

}  // namespace edgeinfer::rknpu
