#include "cpu/span_attention.h"

namespace edgeinfer {
namespace {

// Packing a key costs about as much as attending to it from 100 queries, so tasks should be much larger than that.
constexpr int kTaskQueries = 2048, kTasksPerThread = 4;
constexpr int64_t kScoresPerPoll = 1 << 26;  // per thread

// Returns ceil(bound) clamped to [min_index, max_index]. NaN gives min_index.
int clamp_token_index(float bound, int min_index, int max_index) {
  return bound > min_index ? static_cast<int>(std::ceil(std::min<float>(bound, max_index))) : min_index;
}

}  // namespace

void SpanAttender::run(const SpanAttention& op, const Operands& operands, const std::function<void()>& poll) {
  const int query_count = operands.token_count - operands.first_query;
  const int head_count = operands.width / op.head_size;
  const int thread_count = pool_.threads();
  const int min_run_count =
      std::max(ceil_div(query_count, kTaskQueries), ceil_div(kTasksPerThread * thread_count, head_count));
  const int max_run_length = std::min(query_count, round_up(ceil_div(query_count, min_run_count), kPanel));
  int max_key_count = 0;
  runs_.clear();
  for (int query = 0; query < query_count; ++query) {
    const int begin = clamp_token_index(operands.spans[query][0], 0, operands.token_count - 1);
    const Span span = {begin, clamp_token_index(operands.spans[query][1], begin + 1, operands.token_count)};
    if (query && runs_.back().span == span && runs_.back().query_count < max_run_length) {
      ++runs_.back().query_count;
    } else {
      runs_.push_back({query, 1, span});
    }
    max_key_count = std::max(max_key_count, span.size());
  }

  const SpanLayout layout = {op.head_size, uses_float_};
  const size_t words_per_thread = layout.scratch_words(max_key_count);
  const size_t word_count = thread_count * words_per_thread;
  if (word_count > scratch_word_count_) {
    scratch_ = Buffer(word_count * sizeof(uint32_t));
    scratch_word_count_ = word_count;
  }

  const int64_t task_count = std::ssize(runs_) * head_count;
  const int64_t tasks_per_job =
      thread_count * std::max<int64_t>(1, kScoresPerPoll / max_key_count / std::max(max_run_length, kPanel));
  for (int64_t first_task = 0; first_task < task_count; first_task += tasks_per_job) {
    pool_.run(std::min(tasks_per_job, task_count - first_task), [&](int task, int thread) {
      const QueryRun run = runs_[(first_task + task) / head_count];
      const int column = (first_task + task) % head_count * op.head_size;
      kernels_.attend_span({
          .layout = layout,
          .scale = op.scale,
          .q = operands.q.from(run.query, column),
          .k = operands.k.from(run.span.begin, column),
          .v = operands.v.from(run.span.begin, column),
          .y = operands.y.from(run.query, column),
          .queries = run.query_count,
          .keys = run.span.size(),
          .scratch = scratch_.data<uint32_t>() + thread * words_per_thread,
      });
    });
    poll();
  }
}

}  // namespace edgeinfer
