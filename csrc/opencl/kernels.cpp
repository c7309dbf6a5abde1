#include "opencl/kernels.h"

#include <algorithm>

namespace edgeinfer::opencl {
namespace {

constexpr int kFewRows = 4, kTileRows = 8, kWarp = 32, kWarpTileRows = 8;

std::string define(const char* name, int value) { return std::string(" -D") + name + "=" + std::to_string(value); }

}  // namespace

Kernels::Kernels(Context& context, const Program& program, bool is_float_cache)
    : on_cpu_(context.tuning().group == 1), vector_width_(on_cpu_ ? 16 : 4) {
  const std::string cache = define("KV_FLOAT32", is_float_cache);
  tokenwise = context.create_kernel({"tokenwise", cache, CHUNK, 256});
  for (Value value = 0; value < program.size(); ++value) {
    const Op& op = program.op(value);
    if (auto* linear = std::get_if<Linear>(&op)) {
      add_matmuls(context, is_quantized(linear->weight->format()));
    } else if (std::holds_alternative<Attention>(op) || std::holds_alternative<SpanAttention>(op)) {
      add_attention(context, cache);
    } else if (std::holds_alternative<DeltaRule>(op) && !delta_rule.handle) {
      causal_conv = context.create_kernel({"causal_conv", "", CHUNK, 32});
      delta_rule = context.create_kernel({"delta_rule", "", vector_width_, STATE_SLICES * STRIP / vector_width_});
    }
  }
}

void Kernels::add_matmuls(Context& context, bool quantized) {
  std::vector<MatmulVariant>& variants = matmul_variants_[quantized];
  if (!variants.empty()) return;
  const int strip_items = STRIP / vector_width_;
  auto build = [&](int rows, bool split, int strips, int group) {
    const std::string options =
        define("QUANTIZED", quantized) + define("ROWS", rows) + define("SPLIT", split) + define("TILE_STRIPS", strips);
    return context.create_kernel({"matmul", options, vector_width_, group});
  };
  // Without fast local memory, fewer slices reduce the traffic through it.
  const int slices = !context.device().has_fast_local_memory ? 16 : quantized ? 64 : FLOAT_SLICES;
  for (int rows : {1, kFewRows}) variants.push_back({build(rows, !on_cpu_, 1, slices * strip_items), rows, 1});

  const bool uses_mma = quantized && context.tuning().warp_tiles;
  const int strips = on_cpu_ ? 1 : kPanel / STRIP, rows = uses_mma ? kWarpTileRows : kTileRows;
  Kernel tile = build(rows, false, strips, 128);
  if (uses_mma && tile.group < 2 * kWarp) throw DeviceError("a work-group is too small for the matrix instruction");
  const int group_rows = tile.group / (strips * strip_items) * rows;
  variants.push_back({std::move(tile), group_rows, strips});
}

void Kernels::add_attention(Context& context, const std::string& options) {
  if (!attention_variants_.empty()) return;
  for (int queries : {1, 4}) {
    attention_variants_.push_back(
        {context.create_kernel({"attention", options + define("QUERIES", queries), vector_width_, 128}), queries});
  }
  attention_merge = context.create_kernel({"attention_merge", "", vector_width_, 32});
}

const Kernels::MatmulVariant& Kernels::select_matmul(bool quantized, int input_row_count) const {
  // On a GPU, rereading cached weights is faster than computing a mostly empty tile.
  const int max_few_rows = on_cpu_ ? kFewRows : 4 * kFewRows;
  return matmul_variants_[quantized][input_row_count == 1 ? 0 : input_row_count <= max_few_rows ? 1 : 2];
}

const Kernels::AttentionVariant& Kernels::select_attention(size_t query_bytes, int& queries) const {
  constexpr int kMaxQueries = 32;
  const AttentionVariant &few = attention_variants_[0], &many = attention_variants_[1];
  const int capacity =
      std::min<size_t>(std::min(few.kernel.free_local_bytes, many.kernel.free_local_bytes) / query_bytes, kMaxQueries);
  if (capacity == 0)
    throw DeviceError("the device has too little local memory for heads of this size; use device=\"cpu\"");
  // One query per work-item gives higher occupancy while the work-group has enough work-items.
  const bool single =
      capacity < many.queries || queries * (PAGE / vector_width_) <= std::max(few.kernel.group, PAGE / vector_width_);
  const AttentionVariant& chosen = single ? few : many;
  queries = std::min(round_up(queries, chosen.queries), capacity / chosen.queries * chosen.queries);
  return chosen;
}

}  // namespace edgeinfer::opencl
