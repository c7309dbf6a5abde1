// The second half of the delta rule. For each row and value head
//
//   S = decay * S;   S += k (beta * (v - k S));   y = q S
//
// The columns of S are independent, so a work-group updates one strip of them for one sequence's tokens. Its
// work-items split the strip's rows into STATE_SLICES slices. In a state, the strips, each [key_size][STRIP], follow
// the convolution history.

#define FOR_EACH_SLICE(slice) \
  for (int slice = LOCAL_ID / STRIP_ITEMS; slice < STATE_SLICES; slice += GROUP / STRIP_ITEMS)

INLINE Floats sum_slices(local const Floats* partials) {
  Floats sum = 0;
  UNROLL for (int slice = 0; slice < STATE_SLICES; ++slice) sum += partials[slice * STRIP_ITEMS];
  return sum;
}

KERNEL delta_rule(global float* arena, global const float* restrict constants, global float* states, DeltaRuleJob job) {
  local Floats key_partials[STATE_SLICES * STRIP_ITEMS], query_partials[STATE_SLICES * STRIP_ITEMS];
  global const int* run = TABLE(int, job.runs) + get_group_id(1);
  global const RecurrentToken* tokens = TABLE(RecurrentToken, job.tokens) + run[0];
  const int count = run[1] - run[0], history_length = job.conv_size - 1, size = job.key_size;
  const bool resets_state = tokens[0].resets_state;
  global float* state = states + (size_t)tokens[0].state * job.state_words;

  for (int column = get_global_id(0); column < job.width; column += get_global_size(0)) {
    for (int history_row = 0; history_row < history_length; ++history_row) {
      const int from = history_row + count;
      global float* to = state + history_row * job.width + column;
      if (from >= history_length) {
        *to = get_row(arena, job.x, tokens[from - history_length].row)[column];
      } else {
        *to = resets_state ? 0 : state[from * job.width + column];
      }
    }
  }

  const int strips = round_up(job.value_size, STRIP) / STRIP, strip = get_group_id(0), head = strip / strips;
  const int item_column = LOCAL_ID % STRIP_ITEMS, offset = strip % strips * STRIP + item_column * VECTOR,
            columns = job.value_size - offset;
  const int key_width = job.key_heads * size, key = head / (job.value_heads / job.key_heads) * size;
  global Floats* matrix =
      (global Floats*)(state + round_up(history_length * job.width, STRIP) + strip * size * STRIP) + item_column;
  if (resets_state) {
    FOR_EACH_SLICE(slice) for (int i = slice; i < size; i += STATE_SLICES) matrix[i * STRIP_ITEMS] = 0;
  }
  for (int index = 0; index < count; ++index) {
    const int row = tokens[index].row;
    global const float* conv_output = get_row(arena, job.conv_output, row);
    global const float *q = conv_output + key, *k = q + key_width;
    const Floats v = load(conv_output + 2 * key_width + head * job.value_size + offset, columns);
    const float time_step = get_row(arena, job.time_step, row)[head],
                beta_logit = get_row(arena, job.beta_logit, row)[head];
    const float decay = exp(-constants[job.decay_rates + head] * (time_step > 20 ? time_step : log1p(exp(time_step))));
    FOR_EACH_SLICE(slice) {
      Floats sum = 0;
      for (int i = slice; i < size; i += STATE_SLICES) sum = fma((Floats)(k[i]), matrix[i * STRIP_ITEMS], sum);
      key_partials[slice * STRIP_ITEMS + item_column] = sum;
    }
    SYNC();
    const Floats delta = multiply_sigmoid(v - sum_slices(key_partials + item_column) * decay, (Floats)(beta_logit));
    FOR_EACH_SLICE(slice) {
      Floats sum = 0;
      for (int i = slice; i < size; i += STATE_SLICES) {
        const Floats element = fma((Floats)(k[i]), delta, matrix[i * STRIP_ITEMS] * decay);
        matrix[i * STRIP_ITEMS] = element;
        sum = fma((Floats)(q[i]), element, sum);
      }
      query_partials[slice * STRIP_ITEMS + item_column] = sum;
    }
    SYNC();
    if (LOCAL_ID < STRIP_ITEMS)
      store(get_row(arena, job.y, row) + head * job.value_size + offset, sum_slices(query_partials + item_column),
            columns);
  }
}
