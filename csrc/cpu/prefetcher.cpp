#include "cpu/prefetcher.h"

namespace edgeinfer {

Prefetcher::Prefetcher(const Program& program, const Plan& plan, const Pool& pool)
    : linear_indices_(plan.stages.size(), -1) {
  for (size_t index = 0; index < plan.stages.size(); ++index) {
    if (!std::holds_alternative<LinearStage>(plan.stages[index])) continue;
    linear_indices_[index] = range_offsets_.size();
    range_offsets_.push_back(ranges_.size());
    const LinearStage* next = nullptr;
    for (size_t next_index = index + 1; !next; ++next_index) {
      const Stage& stage = plan.stages[next_index % plan.stages.size()];
      add_stage(program, plan, stage);
      next = std::get_if<LinearStage>(&stage);
    }
    for (int thread = 0; thread < pool.threads(); ++thread) {
      const auto [matmul, panel] = next->find_panel(pool.first_task(thread, next->count_panels()));
      const Matrix& weight = *std::get<Linear>(program.op(matmul->linear)).weight;
      weight_streams_.push_back({weight.data(panel * kPanel), weight.strip_stride(), weight.stream_count()});
    }
  }
  range_offsets_.push_back(ranges_.size());
}

void Prefetcher::add_op(const Program& program, const Plan& plan, Value value) {
  if (value == kNoValue) return;
  add_range(&program.op(value));
  add_range(&plan.locations[value]);
  const Op& op = program.op(value);
  for_each_field_of_type<std::shared_ptr<const Matrix>>(
      op, [&](const char*, const auto& weight) { add_range(weight.get()); });
  // A Linear op's bias is read by the worker threads, one panel at a time.
  if (std::holds_alternative<Linear>(op)) return;
  for_each_field_of_type<std::vector<float>>(op, [&](const char*, const auto& vector) { add_range(vector); });
}

void Prefetcher::add_stage(const Program& program, const Plan& plan, const Stage& stage) {
  add_range(&stage);
  if (auto* tokenwise_stage = std::get_if<TokenwiseStage>(&stage)) {
    add_range(tokenwise_stage->items);
    for (const TokenwiseStage::Item& item : tokenwise_stage->items) {
      add_op(program, plan, item.op);
      if (auto* linear = std::get_if<Linear>(&program.op(item.op)))
        add_range(linear->weight->input_transform().smoothing_scales);
    }
  } else if (auto* linear_stage = std::get_if<LinearStage>(&stage)) {
    add_range(linear_stage->matmuls);
    for (const LinearStage::Matmul& matmul : linear_stage->matmuls) {
      for (Value value : {matmul.linear, matmul.factor}) add_op(program, plan, value);
    }
  }
}

void Prefetcher::prefetch_next_stages(size_t stage, Pool& pool) const {
  const int linear_index = linear_indices_[stage];
  if (linear_index < 0) return;
  for (int thread = 0; thread < pool.threads(); ++thread) {
    pool.prefetch_when_idle(thread, weight_streams_[linear_index * pool.threads() + thread]);
  }
  for (size_t i = range_offsets_[linear_index]; i < range_offsets_[linear_index + 1]; ++i) {
    const MemoryRange range = ranges_[i];
    for (size_t offset = 0; offset < range.size_bytes + kCacheLine - 1; offset += kCacheLine) {
      __builtin_prefetch(range.start + offset, 0, 2);
    }
  }
  // Prefetch the entries of `ranges_` that the next call reads.
  for (size_t i = 0; i < 32; i += kCacheLine / sizeof(MemoryRange)) {
    __builtin_prefetch(ranges_.data() + range_offsets_[linear_index + 1] + i, 0, 2);
  }
}

}  // namespace edgeinfer
