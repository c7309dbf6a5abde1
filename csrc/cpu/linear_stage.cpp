// Linear stages on the CPU. A task multiplies a range of tokens by one panel of a weight matrix.
#include <numeric>

#include "cpu/executor.h"

namespace edgeinfer {
namespace {

// The low plane is uniform in [-8, 7] and independent of the input, so omitting it adds noise with a standard deviation
// of kLowPlaneDeviation times the input's norm. The noise is sub-Gaussian: by the Chernoff bound, it exceeds kSigmas
// standard deviations with a probability below 2e-8.
constexpr float kLowPlaneDeviation = 4.61f;
constexpr float kSigmas = 6;
// With more tokens the matmul is compute-bound, and top-k pruning saves nothing.
constexpr int kMaxPruningTokens = 8;
// With fewer tokens per thread, threads that split a panel would all just wait for its weights.
constexpr int kMinSplitTokens = 8;
// With fewer tokens the matmul is memory-bound, and more cores cannot speed it up.
constexpr int kMinAuxiliaryTokens = 32;
// The epilogue processes an accelerator's results this many tokens at a time, so that they stay in L1.
constexpr int kEpilogueTokens = 32;

}  // namespace

// Calls kernel(arguments, is_factor) for one panel of `matmul.linear`, and then of `matmul.factor` if there is one.
template <class Kernel>
void CpuExecutor::for_each_panel_matmul(const LinearStage::Matmul& matmul, int panel, Span tokens, int thread,
                                        const Kernel& kernel) const {
  const int column = panel * kPanel;
  const Scratch& scratch = scratch_[thread];
  auto make_arguments = [&](Value value, std::optional<Function> function, Rows factor, Rows y) -> PanelMatmul {
    const Linear& linear = op<Linear>(value);
    return {
        .weight = linear.weight.get(),
        .panel = panel,
        .rows = tokens.size(),
        .x = is_quantized(linear.weight->format()) ? Rows{} : get_rows(linear.x, tokens.begin),
        .inputs = &quantized_inputs_,
        .input_row_offsets = &input_row_offsets_[tokens.begin],
        .bias = linear.bias.empty() ? nullptr : &linear.bias[column],
        .function = function,
        .factor = factor,
        .addend = get_rows(linear.addend, tokens.begin).from(0, column),
        .y = y,
        .high_plane_only = false,
        .sums = scratch.sums,
        .unpacked_weights = scratch.unpacked_weights,
    };
  };
  const Rows y = get_rows(matmul.result, tokens.begin).from(0, column);
  if (matmul.factor == kNoValue) return kernel(make_arguments(matmul.linear, matmul.function, {}, y), false);
  const Rows gate = {scratch.gate, kPanel};
  kernel(make_arguments(matmul.linear, matmul.function, {}, gate), false);
  kernel(make_arguments(matmul.factor, {}, gate, y), true);
}

// Hashes everything that determines a stage's duration, so the same stage of every layer has the same hash.
uint64_t CpuExecutor::hash_shape(const LinearStage& stage) const {
  constexpr uint64_t kFnvPrime = 0x100000001b3;
  uint64_t hash = 0;
  for (const LinearStage::Matmul& matmul : stage.matmuls) {
    const Matrix& weight = *op<Linear>(matmul.linear).weight;
    const int token_count = get_chunk_tokens(plan_.all_tokens[matmul.result]).size();
    const int epilogue = matmul.function.has_value() + 2 * (matmul.factor != kNoValue);
    for (int field : {weight.n(), weight.k(), static_cast<int>(weight.format()), token_count, epilogue}) {
      hash = (hash ^ field) * kFnvPrime;
    }
  }
  return hash;
}

void CpuExecutor::run(const LinearStage& stage) {
  if (pending_accelerator_stage_ && run_on_accelerator(stage)) return;
  if (!accelerator_stages_.empty()) prefetch_external_weights();
  if (can_prune_top_k(stage)) return run_top_k_pruned(stage.matmuls[0]);

  const int thread_count = pool_->threads();
  const int panel_count = stage.count_panels();
  const int panels_per_thread = panel_count / thread_count;
  const int remainder = panel_count % thread_count;
  auto run_panel = [&](int index, int part_index, int part_count, int thread) {
    const auto [matmul, panel] = stage.find_panel(index);
    const Span tokens = get_chunk_tokens(plan_.all_tokens[matmul->result]);
    multiply_panel(*matmul, panel, part_count == 1 ? tokens : tokens.part(part_index, part_count), thread);
  };
  const int token_count = get_chunk_tokens(plan_.all_tokens[stage.matmuls.back().result]).size();
  auto run_tasks = [&](int task_count, const auto& work) {
    if (token_count < kMinAuxiliaryTokens) return pool_->run(task_count, work);
    pool_->run_large(task_count, hash_shape(stage), work);
  };
  if (remainder == 0 || token_count < kMinSplitTokens * thread_count * remainder) {
    return run_tasks(panel_count, [&](int task, int thread) { run_panel(task, 0, 1, thread); });
  }
  // To balance the load, each thread's range of tasks ends with its part of the tokens of each remainder panel.
  const int tasks_per_thread = panels_per_thread + remainder;
  run_tasks(tasks_per_thread * thread_count, [&](int task, int thread) {
    const int owner = task / tasks_per_thread;
    const int index = task % tasks_per_thread;
    if (index < panels_per_thread) {
      run_panel(owner * panels_per_thread + index, 0, 1, thread);
    } else {
      run_panel((thread_count - 1) * panels_per_thread + index, owner, thread_count, thread);
    }
  });
}

void CpuExecutor::multiply_panel(const LinearStage::Matmul& matmul, int panel, Span tokens, int thread,
                                 bool high_plane_only) const {
  if (!tokens.size()) return;
  for_each_panel_matmul(matmul, panel, tokens, thread, [&](PanelMatmul&& arguments, bool) {
    arguments.high_plane_only = high_plane_only;
    const ExternalStorage* storage = arguments.weight->external_storage();
    if (!storage) return kernels_.multiply(arguments);
    const Span input_rows = {input_row_offsets_[tokens.begin], input_row_offsets_[tokens.end]};
    storage->sum(panel, quantized_inputs_.codes[input_rows.begin], quantized_inputs_.codes.stride, input_rows.size(),
                 arguments.sums);
    kernels_.apply_epilogue(arguments);
  });
}

// Sets `input_limits_` to the elementwise minimum over the stage's matrices. Returns false if no matrix has limits.
bool CpuExecutor::collect_input_limits(const LinearStage& stage) {
  input_limits_.clear();
  for (const LinearStage::Matmul& matmul : stage.matmuls) {
    for (Value value : {matmul.linear, matmul.factor}) {
      if (value == kNoValue) continue;
      const std::vector<uint16_t>& limits = op<Linear>(value).weight->input_limits();
      if (input_limits_.empty()) input_limits_ = limits;
      std::ranges::transform(limits, input_limits_, input_limits_.begin(), std::ranges::min);
    }
  }
  return !input_limits_.empty();
}

void CpuExecutor::attach_accelerator(MatmulAccelerator& accelerator, int min_tokens,
                                     const std::function<void()>& poll) {
  require(min_tokens >= 1, "min_tokens=", min_tokens, " is not positive");
  const Pool::Lease lease(*pool_);
  std::vector<MatmulAccelerator::Matmuls> stages(plan_.stages.size());
  for (size_t i = 0; i < stages.size(); ++i) {
    auto* stage = std::get_if<LinearStage>(&plan_.stages[i]);
    if (!stage) continue;
    for (const LinearStage::Matmul& matmul : stage->matmuls) {
      stages[i].push_back(
          {op<Linear>(matmul.linear).weight, matmul.factor == kNoValue ? nullptr : op<Linear>(matmul.factor).weight});
    }
  }
  accelerator_stages_ = accelerator.upload_stages(stages, *pool_, poll);
  accelerator_name_ = accelerator.name();
  accelerator_min_tokens_ = min_tokens;
}

// Called by the tokenwise stage that quantizes the inputs of the next linear stage.
void CpuExecutor::begin_accelerator_stage(Span tokens) {
  if (accelerator_stages_.empty() || tokens.size() < accelerator_min_tokens_) return;
  MatmulAccelerator::Stage* stage = accelerator_stages_[stage_index_ + 1].get();
  if (!stage) return;
  first_accelerator_row_ = input_row_offsets_[tokens.begin];
  if (stage->begin(input_row_offsets_[tokens.end] - first_accelerator_row_)) {
    pending_accelerator_stage_ = stage;
  } else {
    ran_on_accelerator_ = false;
  }
}

// Returns false if the accelerator failed. A stage never overwrites its inputs, so the CPU can then recompute it.
bool CpuExecutor::run_on_accelerator(const LinearStage& stage) {
  MatmulAccelerator::Stage& accelerator = *std::exchange(pending_accelerator_stage_, nullptr);
  auto run_epilogue = [&](int task, int thread) {
    const auto [matmul, panel] = stage.find_panel(task);
    const Span chunk = get_chunk_tokens(plan_.all_tokens[matmul->result]);
    for (int token = chunk.begin; token < chunk.end; token += kEpilogueTokens) {
      const Span tokens = {token, std::min(chunk.end, token + kEpilogueTokens)};
      const Span input_rows = {input_row_offsets_[tokens.begin] - first_accelerator_row_,
                               input_row_offsets_[tokens.end] - first_accelerator_row_};
      for_each_panel_matmul(*matmul, panel, tokens, thread, [&](const PanelMatmul& arguments, bool is_factor) {
        accelerator.read_results(task, is_factor, input_rows, arguments.sums);
        kernels_.apply_epilogue(arguments);
      });
    }
  };
  ran_on_accelerator_ = accelerator.run([&](Span tasks) {
    pool_->run(tasks.size(), [&](int task, int thread) { run_epilogue(tasks.begin + task, thread); });
  });
  return ran_on_accelerator_;
}

// Prefetcher only knows the matrices' own memory, so this redirects idle threads to external storage.
void CpuExecutor::prefetch_external_weights() const {
  const LinearStage* next = nullptr;
  for (size_t i = stage_index_ + 1; !next; ++i) next = std::get_if<LinearStage>(&plan_.stages[i % plan_.stages.size()]);
  for (int thread = 0; thread < pool_->threads(); ++thread) {
    const auto [matmul, panel] = next->find_panel(pool_->first_task(thread, next->count_panels()));
    const ExternalStorage* storage = op<Linear>(matmul->linear).weight->external_storage();
    if (storage) pool_->prefetch_when_idle(thread, {storage->address(panel)});
  }
}

bool CpuExecutor::can_prune_top_k(const LinearStage& stage) const {
  const LinearStage::Matmul& matmul = stage.matmuls[0];
  const Matrix& weight = *op<Linear>(matmul.linear).weight;
  return weight.format() == Format::kInt8Planes && stage.matmuls.size() == 1 && !matmul.function &&
         matmul.result == program_.size() - 1 && batch_->top_k > 0 && batch_->top_k <= weight.panels() / 8 &&
         batch_->output_count > 0 && batch_->output_count <= kMaxPruningTokens &&
         get_chunk_tokens(false).size() == batch_->output_count;
}

// Approximates all logits from the high plane, which is half of the matrix. The low plane is then read only for the
// panels that may contain one of the `top_k` largest logits.
void CpuExecutor::run_top_k_pruned(const LinearStage::Matmul& matmul) {
  const Matrix& weight = *op<Linear>(matmul.linear).weight;
  const int panel_count = weight.panels();
  const int first_token = get_first_token(false);
  const int output_count = batch_->output_count;
  const int top_k = batch_->top_k;
  float error_bounds[kMaxPruningTokens];  // of an approximate logit, in units of its weight row's scale
  for (int output = 0; output < output_count; ++output) {
    const int input_row = input_row_offsets_[first_token + output];
    const int8_t* codes = quantized_inputs_.codes[input_row];
    const float norm = std::sqrt(std::inner_product(codes, codes + weight.depth(), codes, 0));
    const auto& info = quantized_inputs_.info[input_row];
    error_bounds[output] = info.scale * (kSigmas * kLowPlaneDeviation * norm + std::abs(info.sum) / 2);
  }
  upper_bounds_.resize(output_count * panel_count);
  auto compute_panel_bounds = [&](int panel, int thread, bool high_plane_only) {
    multiply_panel(matmul, panel, get_chunk_tokens(plan_.all_tokens[matmul.result]), thread, high_plane_only);
    const int column = panel * kPanel;
    const int column_count = std::min(kPanel, weight.n() - column);
    for (int output = 0; output < output_count; ++output) {
      const float* y = get_rows(matmul.result, first_token + output).data + column;
      upper_bounds_[output * panel_count + panel] = kernels_.compute_upper_bound(
          y, weight.scales() + column, column_count, high_plane_only ? error_bounds[output] : 0);
    }
  };
  // One panel is little work, and the bounds of adjacent panels share a cache line.
  constexpr int kPanelsPerTask = 4;
  pool_->run(ceil_div(panel_count, kPanelsPerTask), [&](int task, int thread) {
    const int end = std::min(panel_count, (task + 1) * kPanelsPerTask);
    for (int panel = task * kPanelsPerTask; panel < end; ++panel) compute_panel_bounds(panel, thread, true);
  });

  is_exact_panel_.assign(panel_count, false);
  auto queue_panel = [&](int panel) {
    if (is_exact_panel_[panel]) return;
    is_exact_panel_[panel] = true;
    pending_panels_.push_back(panel);
  };
  auto compute_queued_panels = [&] {
    pool_->run(pending_panels_.size(),
               [&](int task, int thread) { compute_panel_bounds(pending_panels_[task], thread, false); });
    pending_panels_.clear();
  };
  panel_order_.resize(panel_count);
  for (int output = 0; output < output_count; ++output) {
    const float* bounds = &upper_bounds_[output * panel_count];
    if (!kernels_.all_finite(bounds, panel_count)) continue;  // the batch fails anyway, and NaN cannot be sorted
    // The `top_k` panels with the largest bounds yield `top_k` exact logits.
    std::iota(panel_order_.begin(), panel_order_.end(), 0);
    std::partial_sort(panel_order_.begin(), panel_order_.begin() + top_k, panel_order_.end(),
                      [&](int a, int b) { return bounds[a] > bounds[b]; });
    std::for_each_n(panel_order_.begin(), top_k, queue_panel);
    compute_queued_panels();
    // Another panel can contain a top-k logit only if its bound reaches the smallest of those.
    float threshold = bounds[panel_order_[0]];
    for (int i = 1; i < top_k; ++i) threshold = std::min(threshold, bounds[panel_order_[i]]);
    for (int panel = 0; panel < panel_count; ++panel) {
      if (bounds[panel] >= threshold) queue_panel(panel);
    }
    compute_queued_panels();
  }
}

}  // namespace edgeinfer
