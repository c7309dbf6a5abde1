#include "core/program.h"

#include <algorithm>

namespace edgeinfer {
namespace {

template <class T, class Item>
bool contains(const std::vector<T>& items, const Item& item) {
  return std::find(items.begin(), items.end(), item) != items.end();
}

}  // namespace

Value Program::add_input(const std::string& name, int width) {
  require(!contains(input_names_, name), "input name '", name, "' is already used");
  inputs_.push_back(append_op(Input{}, {width, {}, {}}));
  input_names_.push_back(name);
  return inputs_.back();
}

Value Program::add_op(Op op, const OpSchema& schema) {
  require(!std::holds_alternative<Input>(op), "an Input must be added with add_input");
  return append_op(std::move(op), schema);
}

void Program::add_output(const std::string& name, Value value) {
  require(value >= 0 && value < size() && !std::holds_alternative<Input>(op(value)), "output '", name,
          "' is not the result of an op");
  require(!contains(outputs_, value) && !contains(output_names_, name), "output '", name, "' is a duplicate");
  outputs_.push_back(value);
  output_names_.push_back(name);
}

std::vector<Value> Program::operands(Value value) const {
  std::vector<Value> values = tokenwise_operands(value);
  values.insert(values.end(), context_operands(value).begin(), context_operands(value).end());
  return values;
}

Value Program::append_op(Op op, const OpSchema& schema) {
  std::vector<Value> context, tokenwise;
  for_each_field_of_type<Operand>(op, [&]<class T>(const char* name, const T& operand) {
    if (std::is_same_v<T, OptionalOperand> && operand == kNoValue) return;
    require(operand >= 0 && operand < size(), "operand ", name, "=", operand.value, " is not defined");
    (contains(schema.context_fields, name) ? context : tokenwise).push_back(operand);
  });
  require(context.size() == schema.context_fields.size(), "context_fields names a field that is not an operand");
  require(has_category<MixingOp>(op) == !context.empty(), "context_fields must be set exactly for a MixingOp");
  require(!schema.cache || !context.empty(), "only a MixingOp can have a cache");
  const int width = std::visit([&](auto& typed) { return typed.validate(*this, schema.width); }, op);
  require(width == schema.width, "width=", schema.width, " differs from the op's output width ", width);

  ops_.push_back(std::move(op));
  widths_.push_back(width);
  context_operands_.push_back(std::move(context));
  tokenwise_operands_.push_back(std::move(tokenwise));
  group_indices_.push_back(schema.cache ? find_or_add_group(*schema.cache) : kNoGroup);
  return size() - 1;
}

int Program::find_or_add_group(const CacheSpec& spec) {
  if (!contains(cache_groups_, spec)) cache_groups_.push_back(spec);
  return std::ranges::find(cache_groups_, spec) - cache_groups_.begin();
}

}  // namespace edgeinfer
