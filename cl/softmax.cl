// Online softmax: merges a query's per-page results in order, either inside `attention` or in `attention_merge`.

// Scores are base-2 logarithms, and exp_sum = sum(exp2(score - max_score)).
typedef struct {
  float max_score, exp_sum;
  float old_scale, new_scale;  // applied to the old and the new values in the last merge
} Softmax;

INLINE Softmax make_empty_softmax(void) {
  const Softmax empty = {-INFINITY, 0, 1, 0};
  return empty;
}

INLINE Softmax merge_softmax(Softmax running, float max_score, float exp_sum) {
  Softmax merged;
  merged.max_score = MAX_VALUE(running.max_score, max_score);
  merged.old_scale = exp2_scalar(running.max_score - merged.max_score);
  merged.new_scale = exp2_scalar(max_score - merged.max_score);
  merged.exp_sum = fma(running.exp_sum, merged.old_scale, exp_sum * merged.new_scale);
  return merged;
}

INLINE Floats merge_values(Softmax merged, Floats old_values, Floats new_values) {
  return fma(old_values, (Floats)(merged.old_scale), new_values * merged.new_scale);
}

INLINE void store_result(global float* arena, const AttentionJob* job, int row, int head, int offset, Floats values,
                         Softmax softmax) {
  store(get_row(arena, job->y, row) + head * job->head_size + offset, values * (1 / softmax.exp_sum),
        job->head_size - offset);
}

INLINE KVRange get_kv_range(global float* arena, const AttentionJob* job, int row) {
  KVRange range = TABLE(KVRange, job->kv_ranges)[row];
  if (job->window) range.begin = max(range.begin, range.end - job->window);
  return range;
}

// Returns a query's result for its page number `segment`: a header of CHUNK floats (max_score, exp_sum), then the
// values.
INLINE global float* get_partial(global float* arena, const AttentionJob* job, int row, int head, int segment) {
  const uint query = (row - job->first_row) * job->heads * job->group + head;
  return arena + job->partials + (query * job->segments + segment) * (CHUNK + round_up(job->head_size, CHUNK));
}
