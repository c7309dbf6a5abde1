// A model as a list of ops over immutable values. A value is a float32 array of shape (token_count, width).
#pragma once

#include "core/ops.h"

namespace edgeinfer {

enum class CacheKind { kFull, kWindow, kRecurrent };

// Ops with equal specs form a cache group: they share a block pool and a block table.
struct CacheSpec {
  CacheKind kind;
  int window;  // 0 unless `kind` is kWindow

  bool is_paged() const { return kind != CacheKind::kRecurrent; }
  bool operator==(const CacheSpec&) const = default;
};
constexpr int kNoGroup = -1;

// The properties that an op's Python schema declares besides its fields.
struct OpSchema {
  int width;
  std::vector<std::string> context_fields;  // the operands that are read at tokens other than the output token
  std::optional<CacheSpec> cache;
};

// Each op is validated when it is added, so an executor can trust any Program.
class Program {
 public:
  Value add_input(const std::string& name, int width);
  Value add_op(Op op, const OpSchema& schema);
  void add_output(const std::string& name, Value value);

  int size() const { return ops_.size(); }
  const Op& op(Value value) const { return ops_[value]; }
  int width(Value value) const { return widths_[value]; }
  const std::vector<Value>& inputs() const { return inputs_; }
  const std::vector<Value>& outputs() const { return outputs_; }
  const std::vector<std::string>& input_names() const { return input_names_; }
  const std::vector<std::string>& output_names() const { return output_names_; }

  // The values that an op reads: all of them, those read at other tokens, and those read only at the output token.
  std::vector<Value> operands(Value value) const;
  const std::vector<Value>& context_operands(Value value) const { return context_operands_[value]; }
  const std::vector<Value>& tokenwise_operands(Value value) const { return tokenwise_operands_[value]; }

  // The distinct cache specs, in order of first use.
  const std::vector<CacheSpec>& cache_groups() const { return cache_groups_; }
  // An op's index into cache_groups(), or kNoGroup.
  int cache_group(Value value) const { return group_indices_[value]; }
  bool has_paged_cache(Value value) const {
    return cache_group(value) != kNoGroup && cache_groups_[cache_group(value)].is_paged();
  }
  bool is_recurrent(Value value) const { return cache_group(value) != kNoGroup && !has_paged_cache(value); }

 private:
  Value append_op(Op op, const OpSchema& schema);
  int find_or_add_group(const CacheSpec& spec);

  std::vector<Op> ops_;
  std::vector<int> widths_, group_indices_;  // by value, like the next two
  std::vector<std::vector<Value>> context_operands_, tokenwise_operands_;
  std::vector<Value> inputs_, outputs_;
  std::vector<std::string> input_names_, output_names_;
  std::vector<CacheSpec> cache_groups_;
};

}  // namespace edgeinfer
