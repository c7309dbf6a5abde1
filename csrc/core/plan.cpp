#include "core/plan.h"

#include <algorithm>
#include <map>
#include <utility>

namespace edgeinfer {
namespace {

std::vector<bool> find_all_token_values(const Program& program) {
  std::vector<bool> all_tokens(program.size());
  for (Value value = program.size() - 1; value >= 0; --value) {
    for (Value operand : program.context_operands(value)) all_tokens[operand] = true;
    if (program.is_recurrent(value)) all_tokens[value] = true;
    if (!all_tokens[value]) continue;
    for (Value operand : program.operands(value)) all_tokens[operand] = true;
  }
  return all_tokens;
}

class PlanBuilder {
 public:
  PlanBuilder(const Program& program, Plan& plan)
      : program_(program),
        plan_(plan),
        reader_counts_(program.size()),
        first_stage_(program.size(), -1),
        last_stage_(first_stage_) {
    for (Value value = 0; value < program.size(); ++value) {
      for (Value operand : program.operands(value)) ++reader_counts_[operand];
    }
    for (Value value : program.outputs()) ++reader_counts_[value];
  }

  void build_stages() {
    for (Value value = 0; value < program_.size();) {
      const Op& op = program_.op(value);
      if (std::holds_alternative<Linear>(op)) {
        value = add_linear_stage(value);
        continue;
      }
      if (has_category<MixingOp>(op)) {
        // The context operands of a paged op are written to the cache first, and its stage reads them from there.
        const bool is_paged = program_.has_paged_cache(value);
        if (is_paged)
          add_tokenwise_item({TokenwiseStage::Action::kWriteCache, value, true}, program_.context_operands(value));
        plan_.stages.emplace_back(MixingStage{value});
        record_reads(is_paged ? program_.tokenwise_operands(value) : program_.operands(value));
        record_definition(value);
      } else if (has_category<TokenwiseOp>(op)) {
        add_tokenwise_item({TokenwiseStage::Action::kCompute, value, plan_.all_tokens[value]},
                           program_.operands(value));
        record_definition(value);
      }
      ++value;
    }
  }

  void build_passes() {
    for (size_t i = 0; i < plan_.stages.size(); ++i) {
      const Stage& stage = plan_.stages[i];
      const bool is_chunked =
          std::holds_alternative<TokenwiseStage>(stage) || std::holds_alternative<LinearStage>(stage);
      if (i == 0 || !is_chunked || !plan_.passes.back().is_chunked) plan_.passes.push_back({i, i, is_chunked});
      ++plan_.passes.back().end;
      pass_indices_.push_back(plan_.passes.size() - 1);
    }
  }

  // A value reuses the buffer of a dead value with the same stride, so memory does not grow with the layer count.
  void assign_buffers() {
    using Kind = BufferLocation::Kind;
    plan_.locations.resize(program_.size());
    assign_arguments(program_.inputs(), Kind::kInput);
    assign_arguments(program_.outputs(), Kind::kOutput);
    std::multimap<std::pair<Kind, size_t>, Value> buffer_owners;  // (kind, stride) -> each buffer's latest value
    for (Value value : defined_values_) {
      BufferLocation& location = plan_.locations[value];
      if (location.kind == Kind::kOutput) continue;
      location.kind = select_buffer_kind(value);
      // An odd number of cache lines, so that consecutive tokens map to different cache sets.
      location.stride = round_up(program_.width(value), 16) | 16;
      const auto [begin, end] = buffer_owners.equal_range({location.kind, location.stride});
      auto is_dead = [&](const auto& entry) { return last_stage_[entry.second] < first_stage_[value]; };
      if (const auto reusable = std::find_if(begin, end, is_dead); reusable != end) {
        location.index = plan_.locations[reusable->second].index;
        reusable->second = value;
      } else {
        size_t& arena_size = get_arena_size(location.kind);
        location.index = arena_size;
        arena_size += location.stride;
        buffer_owners.emplace(std::pair(location.kind, location.stride), value);
      }
    }
  }

 private:
  void assign_arguments(const std::vector<Value>& values, BufferLocation::Kind kind) {
    for (size_t i = 0; i < values.size(); ++i) {
      plan_.locations[values[i]] = {kind, i, static_cast<size_t>(program_.width(values[i]))};
    }
  }

  // Returns the shortest-lived kind of buffer that covers the lifetime of `value`.
  BufferLocation::Kind select_buffer_kind(Value value) const {
    const int first_stage = first_stage_[value];
    if (last_stage_[value] == first_stage && std::holds_alternative<TokenwiseStage>(plan_.stages[first_stage])) {
      return BufferLocation::Kind::kThread;
    }
    const int pass = pass_indices_[first_stage];
    const bool is_chunk_local = pass_indices_[last_stage_[value]] == pass && plan_.passes[pass].is_chunked;
    return is_chunk_local ? BufferLocation::Kind::kChunk : BufferLocation::Kind::kBatch;
  }

  size_t& get_arena_size(BufferLocation::Kind kind) {
    if (kind == BufferLocation::Kind::kThread) return plan_.thread_floats;
    return kind == BufferLocation::Kind::kChunk ? plan_.chunk_floats_per_token : plan_.batch_floats_per_token;
  }

  template <class T>
  const T* get_op_if(Value value) const {
    return value < program_.size() ? std::get_if<T>(&program_.op(value)) : nullptr;
  }

  int get_current_stage() const { return plan_.stages.size() - 1; }

  void record_definition(Value value) {
    first_stage_[value] = last_stage_[value] = get_current_stage();
    defined_values_.push_back(value);
  }

  void record_reads(const std::vector<Value>& values) {
    for (Value value : values) last_stage_[value] = get_current_stage();
  }

  void add_tokenwise_item(TokenwiseStage::Item item, const std::vector<Value>& operands) {
    if (plan_.stages.empty() || !std::holds_alternative<TokenwiseStage>(plan_.stages.back())) {
      plan_.stages.emplace_back(TokenwiseStage{});
    }
    std::get<TokenwiseStage>(plan_.stages.back()).items.push_back(item);
    record_reads(operands);
  }

  // Adds one stage for the consecutive Linear ops from `first` that can share an input. Returns the first op after it.
  Value add_linear_stage(Value first) {
    const Linear& first_linear = *get_op_if<Linear>(first);
    TokenwiseStage::Item quantize_item = {TokenwiseStage::Action::kQuantizeInput, first, false};
    LinearStage stage;
    Value next = first;
    for (const Linear* op; (op = get_op_if<Linear>(next)); ++next) {
      // A transform that contains NaN compares unequal to itself.
      const bool has_same_transform =
          next == first || op->weight->input_transform() == first_linear.weight->input_transform();
      if (op->x != first_linear.x || op->addend >= first || !has_same_transform) break;
      stage.matmuls.push_back({next, next, op->weight->panels()});
      quantize_item.all_tokens |= plan_.all_tokens[next];
      quantize_item.for_int4 |= op->weight->format() != Format::kInt8;
    }
    const bool has_quantized_weights = is_quantized(first_linear.weight->format());
    if (has_quantized_weights) add_tokenwise_item(quantize_item, {first_linear.x});
    const Value end = next;
    if (auto* activate = get_op_if<Activate>(next)) next += fuse_activation(*activate, next, stage);
    plan_.stages.emplace_back(stage);
    for (Value value = first; value < end; ++value) {
      if (!has_quantized_weights) record_reads({first_linear.x});
      if (Value addend = get_op_if<Linear>(value)->addend; addend != kNoValue) record_reads({addend});
    }
    for (const LinearStage::Matmul& matmul : stage.matmuls) record_definition(matmul.result);
    return next;
  }

  // Fuses an activation into the matmul epilogue if it is the only reader of its operands. Returns whether it did.
  bool fuse_activation(const Activate& op, Value result, LinearStage& stage) const {
    const Value first = stage.matmuls.front().linear;
    auto is_fusible = [&](Value operand) {
      return operand >= first && reader_counts_[operand] == 1 && get_op_if<Linear>(operand)->addend == kNoValue;
    };
    if (!is_fusible(op.x) || (op.factor != kNoValue && !is_fusible(op.factor))) return false;
    LinearStage::Matmul& matmul = stage.matmuls[op.x - first];
    matmul = {result, op.x, matmul.panel_count, op.function, op.factor};
    if (op.factor != kNoValue) stage.matmuls.erase(stage.matmuls.begin() + (op.factor - first));
    return true;
  }

  const Program& program_;
  Plan& plan_;
  std::vector<int> reader_counts_;             // by value
  std::vector<int> first_stage_, last_stage_;  // by value: the stages that define it and that last read it
  std::vector<int> pass_indices_;              // by stage
  std::vector<Value> defined_values_;
};

}  // namespace

Plan::Plan(const Program& program) : all_tokens(find_all_token_values(program)) {
  PlanBuilder builder(program, *this);
  builder.build_stages();
  builder.build_passes();
  builder.assign_buffers();
}

}  // namespace edgeinfer
