// Writes the KV cache, and divides attention ops into thread pool tasks.
#include "cpu/executor.h"

namespace edgeinfer {
namespace {

// Up to this many tokens, one task per KV head would leave threads idle, so each segment of the context is a separate
// task (split-KV).
constexpr int kMaxSplitKVTokens = 8;

// Returns the smoothing factors of the KV head at `column`, or nullptr. Only an int8 cache needs them.
const float* get_key_smoothing(const Attention& attention, HeadLayout layout, int column) {
  const bool is_smoothed = layout.dtype == KVCacheDtype::kInt8 && !attention.key_smoothing.empty();
  return is_smoothed ? &attention.key_smoothing[column] : nullptr;
}

}  // namespace

void CpuExecutor::write_kv_cache(Value value, int token, int thread) const {
  const Attention& attention = op<Attention>(value);
  const HeadLayout layout = {attention.head_size, kv_cache_dtype_};
  const int position = batch_->positions[token];
  const float *k = get_rows(attention.k, token, thread).data, *v = get_rows(attention.v, token, thread).data;
  float adjusted_key[kMaxHeadSize];
  const int cache_group = program_.cache_group(value);
  const int block_id = batch_->block_ids(cache_group, token)[position / kPageSize];
  uint32_t* head = storages_[cache_group].blocks()[block_id] + cache_offsets_[value];
  for (int column = 0; column < program_.width(attention.k); column += layout.head_size, head += layout.words()) {
    const float* key = k + column;
    if (!attention.key_center.empty()) {
      std::transform(key, key + layout.head_size, &attention.key_center[column], adjusted_key, std::minus());
      key = adjusted_key;
    }
    if (const float* smoothing = get_key_smoothing(attention, layout, column)) {
      std::transform(key, key + layout.head_size, smoothing, adjusted_key, std::multiplies());
      key = adjusted_key;
    }
    kernels_.write_kv_cache(layout, key, v + column, head, position % kPageSize);
  }
}

void CpuExecutor::run_op(const Attention& attention, Value value) {
  const int cache_group = program_.cache_group(value);
  const HeadLayout layout = {attention.head_size, kv_cache_dtype_};
  const int kv_width = program_.width(attention.k);
  const int kv_head_count = kv_width / layout.head_size;
  const int heads_per_kv_head = program_.width(attention.q) / kv_width;
  const int first_token = get_first_token(plan_.all_tokens[value]);
  const int token_count = batch_->token_count - first_token;
  const int32_t *sequence_indices = batch_->sequence_indices, *positions = batch_->positions;

  // Group consecutive positions of a sequence into runs of at most kMaxQueries queries per KV head.
  runs_.clear();
  for (int token = first_token; token < batch_->token_count; ++token) {
    const bool continues_run = token > first_token && sequence_indices[token] == sequence_indices[token - 1] &&
                               positions[token] == positions[token - 1] + 1;
    if (continues_run && (runs_.back().rows + 1) * heads_per_kv_head <= kMaxQueries) {
      ++runs_.back().rows;
    } else {
      runs_.push_back({token, 1});
    }
  }

  // Tasks are ordered by KV head, so that a thread keeps one head's keys and values in its CPU cache.
  const int run_count = runs_.size();
  auto create_task = [&](int index, int thread) {
    const int head = index / run_count;
    const Run run = runs_[index % run_count];
    const int position = positions[run.row];
    const int column = head * heads_per_kv_head * layout.head_size;
    const int first_segment = attention.window ? std::max(0, position + 1 - attention.window) / kSegmentRows : 0;
    return AttentionTask{
        .op = &attention,
        .layout = layout,
        .q = get_rows(attention.q, run.row).from(0, column),
        .y = get_rows(value, run.row).from(0, column),
        .rows = run.rows,
        .heads = heads_per_kv_head,
        .position = position,
        .pages = storages_[cache_group].blocks().data(),
        .page_ids = batch_->block_ids(cache_group, run.row),
        .head_offset = cache_offsets_[value] + static_cast<size_t>(head) * layout.words(),
        .key_smoothing = get_key_smoothing(attention, layout, head * layout.head_size),
        .first_segment = first_segment,
        .segments = ceil_div(position + run.rows, kSegmentRows) - first_segment,
        .partials = nullptr,
        .scratch = scratch_[thread].attention,
    };
  };

  int max_segment_count = 0, max_query_count = 0;
  for (int run = 0; run < run_count && token_count <= kMaxSplitKVTokens; ++run) {
    max_segment_count = std::max(max_segment_count, create_task(run, 0).segments);
    max_query_count = std::max(max_query_count, runs_[run].rows * heads_per_kv_head);
  }
  if (max_segment_count <= 1) {
    return pool_->run(kv_head_count * run_count,
                      [&](int index, int thread) { kernels_.attend(create_task(index, thread)); });
  }

  const size_t task_floats = static_cast<size_t>(max_segment_count) * max_query_count * layout.partial_floats();
  partials_.resize(std::max(partials_.size(), kv_head_count * run_count * task_floats));
  pool_->run(kv_head_count * run_count * max_segment_count, [&](int index, int thread) {
    const size_t segment = index % max_segment_count;
    AttentionTask task = create_task(index / max_segment_count, thread);
    task.partials = &partials_[index / max_segment_count * task_floats +
                               segment * task.rows * heads_per_kv_head * layout.partial_floats()];
    task.first_segment += segment;
    task.segments = 1;
    kernels_.attend(task);
  });
  pool_->run(kv_head_count * run_count, [&](int index, int thread) {
    AttentionTask task = create_task(index, thread);
    task.partials = &partials_[index * task_floats];
    kernels_.merge_partials(task);
  });
}

void CpuExecutor::run_op(const SpanAttention& attention, Value value) {
  const int first_token = get_first_token(plan_.all_tokens[value]);
  if (first_token == batch_->token_count) return;
  span_attender_.run(attention,
                     {
                         .k = get_rows(attention.k, 0),
                         .v = get_rows(attention.v, 0),
                         .q = get_rows(attention.q, first_token),
                         .spans = get_rows(attention.spans, first_token),
                         .y = get_rows(value, first_token),
                         .first_query = first_token,
                         .token_count = batch_->token_count,
                         .width = program_.width(value),
                     },
                     poll_if_due_);
}

}  // namespace edgeinfer
