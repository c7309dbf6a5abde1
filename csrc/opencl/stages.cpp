// The kernel launches for each kind of stage.
#include <algorithm>
#include <cmath>

#include "opencl/executor.h"

namespace edgeinfer::opencl {
namespace {

// Calls launch(first, count) for ranges of tiles that fit a time slice. The watchdog of a GPU that drives a display
// aborts a launch that takes seconds, as a large image's would.
template <class Launch>
void launch_in_time_slices(int tiles, double tile_work, const double& time_slice_work, const Launch& launch) {
  for (int first = 0, count; first < tiles; first += count) {
    count = std::clamp<double>(std::ceil(time_slice_work / tile_work), 1, tiles - first);
    launch(first, count);
  }
}

}  // namespace

TokenwiseParams OpenClExecutor::make_tokenwise_params(const TokenwiseStage::Item& item) const {
  const Value value = item.op;
  TokenwiseParams out = {};
  out.first_row = layout_.first_row(item.all_tokens);
  auto set = [&](int action, Value x, Value second = kNoValue, Value third = kNoValue) {
    out.action = action, out.width = program_.width(x);
    out.x = layout_.view(x), out.second = layout_.view(second), out.third = layout_.view(third);
  };
  if (item.action == TokenwiseStage::Action::kQuantizeInput) {
    set(QUANTIZE, op<Linear>(value).x);
    const InputTransform& input_transform = op<Linear>(value).weight->input_transform();
    out.gain = get_constant_offset(input_transform.smoothing_scales),
    out.bias = get_constant_offset(input_transform.center);
  } else if (item.action == TokenwiseStage::Action::kWriteCache) {
    const AttentionParams params(program_, value);
    set(WRITE_CACHE, params.k, params.v);
    const auto* attention = std::get_if<Attention>(&program_.op(value));
    out.size = params.head_size, out.bias = attention ? get_constant_offset(attention->key_center) : ABSENT;
  } else {
    out.y = layout_.view(value);
    const Overload kernels = {
        [&](const Norm& o) {
          set(NORM, o.x);
          out.size = o.gain.size(), out.parameter = o.centered, out.epsilon = o.epsilon;
          out.gain = get_constant_offset(o.gain), out.bias = get_constant_offset(o.bias);
        },
        [&](const Rope& o) {
          set(ROPE, o.x, o.cos, o.sin);
          out.size = o.head_size, out.parameter = program_.width(o.cos);
        },
        [&](const Activate& o) { set(ACTIVATE, o.x, o.factor), out.parameter = static_cast<int>(o.function); },
        [&](const Add& o) { set(ADD, o.x, o.y); },
    };
    dispatch<TokenwiseOp>(program_.op(value), kernels);
  }
  return out;
}

// An item that quantizes or writes the KV cache is always the last of its stage.
void OpenClExecutor::run(const TokenwiseStage& stage) {
  for (size_t start = 0; start < stage.items.size(); start += MAX_TOKENWISE_OPS) {
    TokenwiseJob job = {};
    job.first_row = rows_;
    const Memory* cache = &constants_;  // a placeholder unless an item writes the cache
    for (const TokenwiseStage::Item& item : std::span(stage.items).subspan(start)) {
      if (job.count == MAX_TOKENWISE_OPS) break;
      job.items[job.count++] = make_tokenwise_params(item);
      job.first_row = std::min(job.first_row, layout_.first_row(item.all_tokens));
      if (item.action == TokenwiseStage::Action::kQuantizeInput)
        job.inputs = layout_.get_quantized_inputs(op<Linear>(item.op).weight->depth());
      if (item.action == TokenwiseStage::Action::kWriteCache) {
        cache = &get_cache_memory(item.op), job.kv_ranges = layout_.tiling(item.op).kv_ranges;
      }
    }
    if (job.first_row < rows_)
      queue_.launch(kernels_.tokenwise, {rows_ - job.first_row, 1, 1}, arena_, constants_, *cache, job);
  }
}

// The result's end_strip counts from 0.
MatmulParams OpenClExecutor::make_matmul_params(Value linear, Value result, std::optional<Function> function,
                                                int chunk) const {
  const Weights& weights = get_weights(linear);
  const int first = chunk * weights.chunk_outputs, bias = get_constant_offset(op<Linear>(linear).bias);
  const int outputs = std::min(weights.chunk_outputs, program_.width(linear) - first);
  auto columns = [&](Value value) { return View{layout_.view(value).offset + first, layout_.view(value).stride}; };
  return {
      .end_strip = round_up(outputs, kPanel) / STRIP,
      .outputs = outputs,
      .format = weights.format,
      .strip_words = weights.strip_words,
      .bias = bias == ABSENT ? ABSENT : bias + first,
      .function = function ? static_cast<int>(*function) : ABSENT,
      .first_row = first_row(result),
      .y = columns(result),
      .addend = columns(op<Linear>(linear).addend),
  };
}

void OpenClExecutor::run(const LinearStage& stage) {
  const Linear& first_linear = op<Linear>(stage.matmuls[0].linear);
  const bool quantized = is_quantized(first_linear.weight->format());
  MatmulJob job = {};
  job.depth = first_linear.weight->depth(), job.x = layout_.view(first_linear.x),
  job.inputs = layout_.get_quantized_inputs(job.depth);
  Object buffers[MAX_MATMULS];
  int count = 0;

  auto flush = [&] {
    if (count == 0) return;
    int first = rows_;
    for (int i = 0; i < count; ++i) first = std::min(first, job.matmuls[i].first_row);
    const int strips = job.matmuls[count - 1].end_strip;
    for (; count < MAX_MATMULS; ++count) job.matmuls[count] = job.matmuls[count - 1], buffers[count] = buffers[0];
    job.first_slot = quantized ? layout_.slot(first) : first, job.end_slot = quantized ? layout_.slot(rows_) : rows_;
    // A residual must be in the same work-item as its row.
    if (quantized && job.end_slot - job.first_slot > 1) job.first_slot &= ~1;
    const int slots = job.end_slot - job.first_slot;
    const Kernels::MatmulVariant& variant = kernels_.select_matmul(quantized, slots);
    const double tile_work = 1.0 * (strips * STRIP) * std::min(slots, variant.rows) * job.depth * (1 + job.gated);
    const int first_slot = job.first_slot;
    launch_in_time_slices(ceil_div(slots, variant.rows), tile_work, time_slice_work_, [&](int first_tile, int tiles) {
      if (slots > 1) poll_if_due(tiles * tile_work);
      job.first_slot = first_slot + first_tile * variant.rows;
      queue_.launch(variant.kernel, {tiles, strips / variant.strips, 1}, arena_, constants_, buffers[0], buffers[1],
                    buffers[2], buffers[3], job);
    });
    count = job.gated = 0;
  };
  auto add = [&](Value linear, Value result, std::optional<Function> function, int chunk) {
    job.matmuls[count] = make_matmul_params(linear, result, function, chunk);
    if (count && !job.gated) job.matmuls[count].end_strip += job.matmuls[count - 1].end_strip;
    buffers[count++] = get_weights(linear).chunks[chunk].get();
  };

  for (const LinearStage::Matmul& matmul : stage.matmuls) {
    if (first_row(matmul.result) == rows_) continue;
    const bool gated = matmul.factor != kNoValue;
    for (int chunk = 0; chunk < std::ssize(get_weights(matmul.linear).chunks); ++chunk) {
      if (gated || count == MAX_MATMULS) flush();
      add(matmul.linear, matmul.result, matmul.function, chunk);
      if (!gated) continue;
      job.gated = true;
      add(matmul.factor, matmul.result, {}, chunk);
      flush();
    }
  }
  flush();
}

const Memory& OpenClExecutor::get_cache_memory(Value attention) const {
  const int group = program_.cache_group(attention);
  return group == kNoGroup ? span_cache_ : cache_storage_[group].memory(attention);
}

void OpenClExecutor::run(const MixingStage& stage) {
  dispatch<MixingOp>(program_.op(stage.op), [&](const auto& typed) { run_op(typed, stage.op); });
}

void OpenClExecutor::launch_attention(Value value) {
  const AttentionParams params(program_, value);
  const StepLayout::Tiling& tiling = layout_.tiling(value);
  if (tiling.count == 0) return;
  AttentionJob job = {
      .q = layout_.view(params.q),
      .y = layout_.view(value),
      .kv_ranges = tiling.kv_ranges,
      .tiles = tiling.tiles,
      .partials = layout_.partials,
      .first_row = first_row(value),
      .heads = params.heads,
      .group = params.group,
      .head_size = params.head_size,
      .window = params.window,
      .tile_queries = tiling.queries,
      .segments = tiling.splits ? tiling.pages : 0,
      .scale = params.scale,
      .soft_cap = params.soft_cap,
  };
  const int rows = rows_ - job.first_row;
  constexpr double kFloatCost = 4;  // relative to an int8 multiply-add
  const double tile_work = kFloatCost * 2 * tiling.queries * program_.width(params.k) * tiling.pages * kPageSize;
  launch_in_time_slices(tiling.count, tile_work, time_slice_work_, [&](int first_tile, int tiles) {
    if (rows > 1) poll_if_due(tiles * tile_work);
    job.tiles = tiling.tiles + first_tile * sizeof(QueryTile) / 4;
    queue_.launch(tiling.variant->kernel, {tiles, params.heads, std::max(job.segments, 1)}, arena_,
                  get_cache_memory(value), Local{tiling.queries * params.query_bytes()}, job);
  });
  if (tiling.splits) queue_.launch(kernels_.attention_merge, {params.heads * params.group, rows, 1}, arena_, job);
}

void OpenClExecutor::run_op(const Attention&, Value value) { launch_attention(value); }

void OpenClExecutor::run_op(const SpanAttention&, Value value) {
  run(TokenwiseStage{{{TokenwiseStage::Action::kWriteCache, value, true}}});
  launch_attention(value);
}

// Fills the fields that are the same in every step.
DeltaRuleJob OpenClExecutor::make_delta_rule_job(Value value) const {
  const DeltaRule& rule = op<DeltaRule>(value);
  DeltaRuleJob job = {};
  job.conv_weights = get_constant_offset(rule.conv_weights), job.decay_rates = get_constant_offset(rule.decay_rates);
  job.width = program_.width(rule.x), job.conv_size = rule.conv_weights.size() / job.width;
  job.key_size = rule.key_size, job.value_size = rule.value_size, job.value_heads = program_.width(rule.time_step);
  job.key_heads = (job.width - program_.width(value)) / (2 * job.key_size);
  const size_t words = round_up((job.conv_size - 1) * job.width, STRIP) +
                       static_cast<size_t>(job.value_heads) * job.key_size * round_up(job.value_size, STRIP);
  require(words <= INT32_MAX, "a recurrent state is too large");
  job.state_words = words;
  return job;
}

void OpenClExecutor::run_op(const DeltaRule& rule, Value value) {
  DeltaRuleJob job = make_delta_rule_job(value);
  job.x = layout_.view(rule.x), job.time_step = layout_.view(rule.time_step),
  job.beta_logit = layout_.view(rule.beta_logit);
  job.conv_output = layout_.conv_output, job.y = layout_.view(value), job.tokens = layout_.tokens,
  job.runs = layout_.runs;
  const Memory& states = cache_storage_[recurrent_group_].memory(value);
  const int heads = 2 * job.key_heads + job.value_heads, runs = state_runs_.runs().size();
  queue_.launch(kernels_.causal_conv, {ceil_div(heads, kernels_.causal_conv.group), rows_, 1}, arena_, constants_,
                states, job);
  queue_.launch(kernels_.delta_rule, {job.value_heads * ceil_div(job.value_size, STRIP), runs, 1}, arena_, constants_,
                states, job);
}

}  // namespace edgeinfer::opencl
