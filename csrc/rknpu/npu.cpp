#include "rknpu/npu.h"

#include "rknpu/npu_stage.h"
#include "rknpu/self_test.h"

namespace edgeinfer::rknpu {
namespace {

// Half of a domain's 4 GiB. The kernel driver aligns buffers coarsely, and other projects have verified only this much.
constexpr size_t kUsableDomainBytes = size_t{2} << 30;
// File descriptors that are kept available for the rest of the program.
constexpr int kReservedDescriptors = 64;
// One for the weights. A context takes one for its commands, and one for each row bucket.
constexpr int kDescriptorsPerShard = 2 + kRowBuckets.size();

template <class Predicate>
bool all_of_matrices(const MatmulAccelerator::Matmuls& matmuls, const Predicate& predicate) {
  return std::ranges::all_of(matmuls, [&](const MatmulAccelerator::Matmul& matmul) {
    return predicate(*matmul.weight) && (!matmul.factor || predicate(*matmul.factor));
  });
}

// This excludes the LM head, which has its own format: prefill needs it for only one token.
bool is_supported(const Matrix& matrix) { return matrix.format() == Format::kInt8 || matrix.format() == Format::kInt4; }

StageShape get_stage_shape(const MatmulAccelerator::Matmuls& matmuls) {
  StageShape shape = {.input_size = matmuls[0].weight->depth(), .panels_per_task = {}};
  for (const auto& [weight, factor] : matmuls) {
    shape.panels_per_task.insert(shape.panels_per_task.end(), weight->panels(), factor ? 2 : 1);
  }
  return shape;
}

}  // namespace

bool Npu::try_run(const std::function<void()>& work) {
  if (is_disabled_) return false;
  try {
    const Runtime::Lock lock = runtime_.acquire_lock();
    if (!workers_) throw NpuError("the NPU is closed", "load the model again");
    work();
    return true;
  } catch (const NpuError& error) {
    if (!settings_.allow_cpu_fallback) throw;
    fall_back_to_cpu(error);
    return false;
  }
}

Npu::Npu(const Settings& settings, const KernelSet& kernels)
    : runtime_(Runtime::open(settings.library, settings.lock_path)),
      settings_(settings),
      tile_matmul_(select_tile_matmul(kernels)) {
  require(settings.domain_count >= 1 && settings.domain_count <= kMaxDomains, "domain_count is outside [1, 16]");
  require(settings.timeout_seconds > 0 && settings.timeout_seconds <= 86400, "timeout_seconds is outside (0, 86400]");
  test_and_select_chip();
}

Npu::~Npu() { close(); }

// The library accepts the mask of a core that the chip does not have, and only a matmul on that core fails. So an
// unknown chip is tested as each candidate in turn.
void Npu::test_and_select_chip() {
  const Runtime::Lock lock = runtime_.acquire_lock();
  DescriptorBudget().ensure_available(kReservedDescriptors);
  for (const Chip& chip : kChips) {
    if (!settings_.chip.empty() && settings_.chip != chip.name) continue;
    workers_.emplace(runtime_, chip.core_count, CoreWorkers::Seconds(settings_.timeout_seconds));
    try {
      run_self_test(runtime_, *workers_, chip.core_count);
      chip_ = &chip;
      return;
    } catch (const CoreError& error) {
      const bool may_lack_core = settings_.chip.empty() && error.core >= std::rbegin(kChips)->core_count;
      if (!may_lack_core) throw;
    }
  }
  throw NpuError("the NPU is not that of an RK3588 or RK3576", "use device=\"cpu\"");
}

Domain& Npu::get_domain(int index) {
  if (!domains_[index]) domains_[index].emplace(runtime_, index);
  return *domains_[index];
}

void Npu::close() {
  const Runtime::Lock lock = runtime_.acquire_lock_unchecked();
  workers_.reset();
  uploaded_stages_.clear();
  for (std::optional<Domain>& domain : domains_) domain.reset();
  accumulator_ = {};
}

void Npu::fall_back_to_cpu(const NpuError& error) {
  const Runtime::Lock lock = runtime_.acquire_lock_unchecked();
  fallback_reason_ = error.what();
  is_disabled_ = true;
  // CPU prefill is faster in the CPU's own layout. But if the NPU's buffers cannot be freed, converting the matrices
  // back would double their memory.
  while (lock && !runtime_.has_abandoned_run() && !uploaded_stages_.empty()) {
    for (const auto& [weight, factor] : uploaded_stages_.back()->matmuls) {
      weight->restore_own_storage();
      if (factor) factor->restore_own_storage();
    }
    uploaded_stages_.pop_back();
  }
  close();
}

bool Npu::is_uploaded(const Matrix& matrix) const {
  return std::ranges::any_of(uploaded_stages_, [&](const auto& stage) {
    return !all_of_matrices(stage->matmuls, [&](const Matrix& other) { return &other != &matrix; });
  });
}

// Uses a context per shard if that takes at most half of the available file descriptors. The rest are left for a vision
// encoder and the application. Otherwise minimizes the descriptors, at the cost of more memory traffic.
Npu::UploadPlan Npu::plan_upload(const std::vector<StageShape>& shapes) const {
  UploadPlan plan = {partition_stages(shapes, *chip_, PartitionGoal::kShortestTime), {}, /*share_contexts=*/false};
  int64_t shard_count = 0;
  for (const Partition& partition : plan.partitions) shard_count += partition.shard_count();
  if (shard_count * kDescriptorsPerShard > DescriptorBudget().under_hard_limit / 2) {
    plan = {partition_stages(shapes, *chip_, PartitionGoal::kFewestShards), {}, /*share_contexts=*/true};
  }
  for (const Partition& partition : plan.partitions) plan.io_capacity.include(partition);
  return plan;
}

// Fills the domains in order, so that a step seldom switches domains.
std::shared_ptr<UploadedStage> Npu::allocate_stage(const Matmuls& matmuls, const Partition& partition,
                                                   const UploadPlan& plan) {
  const size_t weight_bytes = static_cast<size_t>(partition.input_size()) * partition.output_size();
  const int max_new_descriptors = partition.shard_count() * kDescriptorsPerShard + plan.io_capacity.buffer_count();
  DescriptorBudget().ensure_available(max_new_descriptors + kReservedDescriptors);
  for (int index = current_domain_; index < settings_.domain_count; ++index) {
    const size_t used_bytes = runtime_.used_bytes(index);
    if (used_bytes > 0 && used_bytes + weight_bytes > kUsableDomainBytes) continue;
    const bool is_new_domain = !domains_[index];
    try {
      Domain& domain = get_domain(index);
      domain.reserve_io_buffers(plan.io_capacity);
      auto stage = std::make_shared<UploadedStage>();
      stage->matmuls = matmuls;
      stage->domain = index;
      stage->weights = std::make_shared<StageWeights>(partition, domain);
      stage->contexts = domain.create_contexts(partition, chip_->core_count, plan.share_contexts);
      current_domain_ = index;
      return stage;
    } catch (const AllocationError&) {
      if (is_new_domain) domains_[index].reset();
      if (index > current_domain_ && used_bytes == 0) throw;  // it failed even in a new, empty domain
    }
  }
  if (settings_.domain_count < kMaxDomains) {
    throw NpuError("the model does not fit the 2 GB of one NPU domain, the limit with drivers before 0.9.8",
                   "update the kernel's rknpu driver, or use a smaller model or device=\"cpu\"");
  }
  throw NpuError("the model does not fit the NPU's 16 domains", "use a smaller model or device=\"cpu\"");
}

std::unique_ptr<MatmulAccelerator::Stage> Npu::upload_stage(const std::shared_ptr<UploadedStage>& stage,
                                                            const UploadPlan& plan, Pool& pool) {
  const Matmuls& matmuls = stage->matmuls;
  stage->weights->write_matrices(matmuls, pool);
  stage->weights->sync_to_device();
  // Binding now keeps its cache flush out of the first prompt.
  for (size_t shard = 0; shard < stage->contexts.size() && !plan.share_contexts; ++shard) {
    stage->contexts[shard]->bind_weights(*stage->weights->shards[shard]);
  }
  // A program may group uploaded matrices differently, as the single-op programs of `verify` do. Its stage then owns a
  // temporary copy of them.
  const bool is_copy = !all_of_matrices(matmuls, [&](const Matrix& matrix) { return !is_uploaded(matrix); });
  auto npu_stage = std::make_unique<NpuStage>(shared_from_this(), stage, is_copy, pool);
  if (is_copy) return npu_stage;
  uploaded_stages_.push_back(stage);
  // int4 matrices keep their host copy, because decode is bound by memory bandwidth and the NPU's copy is int8.
  if (all_of_matrices(matmuls, [](const Matrix& matrix) { return matrix.format() == Format::kInt8; })) {
    move_to_npu_storage(matmuls, stage->weights, tile_matmul_);
  }
  return npu_stage;
}

std::vector<std::unique_ptr<MatmulAccelerator::Stage>> Npu::upload_stages(const std::vector<Matmuls>& stages,
                                                                          Pool& pool,
                                                                          const std::function<void()>& poll) {
  std::vector<std::unique_ptr<Stage>> npu_stages(stages.size());
  std::vector<size_t> pending_indices;  // of the stages whose weights must be uploaded
  std::vector<StageShape> pending_shapes;
  try_run([&] {
    for (size_t i = 0; i < stages.size(); ++i) {
      if (stages[i].empty() || !all_of_matrices(stages[i], is_supported)) continue;
      const auto uploaded = std::ranges::find(uploaded_stages_, stages[i], &UploadedStage::matmuls);
      if (uploaded != uploaded_stages_.end()) {
        npu_stages[i] = std::make_unique<NpuStage>(shared_from_this(), *uploaded, false, pool);
      } else {
        pending_indices.push_back(i);
        pending_shapes.push_back(get_stage_shape(stages[i]));
      }
    }
  });
  if (pending_indices.empty()) return npu_stages;

  const UploadPlan plan = plan_upload(pending_shapes);
  for (size_t i = 0; i < pending_indices.size(); ++i) {
    const size_t stage_index = pending_indices[i];
    const bool succeeded = try_run([&] {
      npu_stages[stage_index] = upload_stage(allocate_stage(stages[stage_index], plan.partitions[i], plan), plan, pool);
    });
    if (!succeeded) break;
    poll();
  }
  return npu_stages;
}

}  // namespace edgeinfer::rknpu
