// The first half of the delta rule: SiLU of a causal convolution, then L2 normalization of q and k. A work-item
// computes one head of q, k or v for one token. VECTOR is CHUNK here.
//
// A state starts with the convolution history, [conv_size - 1][width].

KERNEL causal_conv(global float* arena, global const float* restrict constants, global const float* restrict states,
                DeltaRuleJob job) {
  const int head = get_global_id(0), key_heads = 2 * job.key_heads, history_length = job.conv_size - 1;
  if (head >= key_heads + job.value_heads) return;
  global const RecurrentToken* tokens = TABLE(RecurrentToken, job.tokens) + get_group_id(1);
  const RecurrentToken token = tokens[0];
  const int size = head < key_heads ? job.key_size : job.value_size;
  const int first = min(head, key_heads) * job.key_size + max(head - key_heads, 0) * job.value_size;
  global const float* history = states + (size_t)token.state * job.state_words + first;
  global float* y = get_row(arena, job.conv_output, token.row) + first;

  Floats squares = 0;
  for (int offset = 0; offset < size; offset += CHUNK) {
    Floats sum = 0;
    for (int tap = 0; tap <= history_length; ++tap) {
      const int lag = history_length - tap;
      Floats x = 0;
      if (lag <= token.index) {
        x = load(get_row(arena, job.x, tokens[-lag].row) + first + offset, size - offset);
      } else if (!token.resets_state) {
        x = load(history + (tap + token.index) * job.width + offset, size - offset);
      }
      sum = fma(x, load(constants + job.conv_weights + tap * job.width + first + offset, size - offset), sum);
    }
    sum = multiply_sigmoid(sum, sum);
    squares = fma(sum, sum, squares);
    store(y + offset, sum, size - offset);
  }
  if (head >= key_heads) return;
  const float factor = (head < job.key_heads ? 1 / sqrt((float)size) : 1) / sqrt(reduce_sum(squares) + 1e-6f);
  for (int offset = 0; offset < size; offset += CHUNK)
    store(y + offset, load(y + offset, size - offset) * factor, size - offset);
}
