// Merges the per-page results of attention that was split along the context. A work-group handles one query.

KERNEL attention_merge(global float* arena, AttentionJob job) {
  const int head = get_group_id(0), row = job.first_row + get_group_id(1);
  const KVRange range = get_kv_range(arena, &job, row);
  const int pages = round_up(range.end, PAGE) / PAGE - range.begin / PAGE;
  for (int offset = LOCAL_ID * VECTOR; offset < job.head_size; offset += GROUP * VECTOR) {
    Softmax softmax = make_empty_softmax();
    Floats values = 0;
    _Pragma("unroll 8") for (int segment = 0; segment < pages; ++segment) {
      global const float* partial = get_partial(arena, &job, row, head, segment);
      softmax = merge_softmax(softmax, partial[0], partial[1]);
      values = merge_values(softmax, values, *(global const Floats*)(partial + CHUNK + offset));
    }
    store_result(arena, &job, row, head, offset, values, softmax);
  }
}
