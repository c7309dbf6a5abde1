#pragma once

#include "opencl/params.h"

namespace edgeinfer::opencl {

// The fields that Attention and SpanAttention have in common. SpanAttention writes its keys and values to temporary
// pages.
struct AttentionParams {
  AttentionParams(const Program& program, Value value) {
    auto copy_fields = [&](const auto& op) {
      q = op.q, k = op.k, v = op.v, head_size = op.head_size, scale = op.scale;
      heads = program.width(k) / head_size, group = program.width(q) / program.width(k);
    };
    if (auto* op = std::get_if<Attention>(&program.op(value))) {
      copy_fields(*op), window = op->window, soft_cap = op->soft_cap;
    } else {
      const auto& span_op = std::get<SpanAttention>(program.op(value));
      copy_fields(span_op), spans = span_op.spans;
    }
  }

  int depth() const { return round_up(head_size, CHUNK); }
  // See get_kv_head in cl/common.cl.
  size_t page_bytes(bool is_float_cache) const {
    return size_t{2} * PAGE * heads * (depth() * (is_float_cache ? 4 : 2) + 4);
  }
  // The local memory that the attention kernel needs per query.
  size_t query_bytes() const { return sizeof(float) * (2 * depth() + WEIGHTS_STRIDE + SOFTMAX_FLOATS); }

  Value q, k, v, spans = kNoValue;
  int head_size, heads, group, window = 0;  // heads of K and V
  float scale, soft_cap = 0;
};

}  // namespace edgeinfer::opencl
