// Validation of each op's operand widths and attributes.
#include <algorithm>
#include <cmath>

#include "core/program.h"

namespace edgeinfer {
namespace {

bool is_absent_or_has_width(const Program& program, Value value, int width) {
  return value == kNoValue || program.width(value) == width;
}

void require_head_size(int head_size) {
  require(head_size >= 1 && head_size <= kMaxHeadSize, "the head size is outside [1, 512]");
}

void require_heads(int width, int head_size) {
  require_head_size(head_size);
  require(width % head_size == 0, "head_size does not divide the width");
}

}  // namespace

int Input::validate(const Program&, int width) {
  require(width >= 1 && width <= kMaxSize, "Input: width is outside [1, 16777216]");
  return width;
}

int Linear::validate(const Program& program, int) {
  require(weight && weight->k() == program.width(x), "Linear: weight does not match the width of x");
  require(bias.empty() || std::ssize(bias) == weight->n(), "Linear: bias does not match weight");
  require(is_absent_or_has_width(program, addend, weight->n()), "Linear: addend does not match weight");
  return weight->n();
}

int Norm::validate(const Program& program, int) {
  require(!gain.empty() && program.width(x) % gain.size() == 0, "Norm: the size of gain does not divide the width");
  require(bias.empty() || bias.size() == gain.size(), "Norm: bias and gain differ in size");
  return program.width(x);
}

int Rope::validate(const Program& program, int) {
  require_heads(program.width(x), head_size);
  require(program.width(cos) == program.width(sin), "Rope: cos and sin differ in width");
  require(2 * program.width(cos) <= head_size, "Rope: cos is wider than half of head_size");
  return program.width(x);
}

int Attention::validate(const Program& program, int) {
  const int kv_width = program.width(k);
  require_heads(kv_width, head_size);
  require(program.width(v) == kv_width, "Attention: k and v differ in width");
  require(program.width(q) % kv_width == 0, "Attention: the width of q is not a multiple of that of k");
  require(key_center.empty() || std::ssize(key_center) == kv_width, "Attention: key_center does not match k");
  require(key_smoothing.empty() || std::ssize(key_smoothing) == kv_width, "Attention: key_smoothing does not match k");
  require(window >= 0 && soft_cap >= 0 && std::isfinite(scale), "Attention: window, soft_cap or scale is out of range");
  return program.width(q);
}

int SpanAttention::validate(const Program& program, int) {
  const int width = program.width(q);
  require_heads(width, head_size);
  require(program.width(k) == width && program.width(v) == width, "SpanAttention: q, k and v differ in width");
  require(program.width(spans) == 2 && std::holds_alternative<Input>(program.op(spans)),
          "SpanAttention: spans is not an input of width 2");
  require(std::isfinite(scale), "SpanAttention: scale is not finite");
  return width;
}

int DeltaRule::validate(const Program& program, int width) {
  const int head_count = program.width(time_step), x_width = program.width(x);
  require(program.width(beta_logit) == head_count && std::ssize(decay_rates) == head_count,
          "DeltaRule: time_step, beta_logit and decay_rates differ in size");
  value_size = width / head_count;
  require_head_size(key_size);
  require_head_size(value_size);
  const int qk_width = x_width - width, qk_head_size = 2 * key_size;
  require(qk_width > 0 && qk_width % qk_head_size == 0 && head_count % (qk_width / qk_head_size) == 0,
          "DeltaRule: the value heads are not a multiple of the key heads");
  const int64_t conv_size = std::ssize(conv_weights) / x_width;
  require(conv_size >= 1 && conv_size <= kMaxConvSize && conv_weights.size() % x_width == 0,
          "DeltaRule: conv_weights is not 1 to 16 rows of the width of x");
  return head_count * value_size;
}

int Activate::validate(const Program& program, int) {
  require(is_absent_or_has_width(program, factor, program.width(x)), "Activate: x and factor differ in width");
  return program.width(x);
}

int Add::validate(const Program& program, int) {
  require(program.width(x) == program.width(y), "Add: x and y differ in width");
  return program.width(x);
}

}  // namespace edgeinfer
