// The gated delta rule for one key head: a causal convolution, and then for each row and value head
//
//   S = decay * S;   S += k (beta * (v - k S));   y = q S
//
// The columns of S are independent, so one strip of columns stays in L1 across all tokens. One pass per token updates
// the strip, computes y, and computes the next token's k S. S is stored as a scalar scale times a matrix, so a decay
// changes only the scale until that nears underflow. This leaves three multiply-adds per element of S.

constexpr int kStateVectors = 4, kStateColumns = kStateVectors * kLanes;
static_assert(DeltaLayout::kColumnMultiple % kStateColumns == 0);
constexpr int kUnrolledTaps = 4;              // this tap count has an unrolled loop
constexpr int kStatePrefetchDistance = 1024;  // in floats, for the first pass over a strip
// A wide store costs more than a multiply-add, so every other token skips its store and the next token recomputes that
// update. The result is bit-identical.
constexpr bool kDefersStores = kLanes >= 8;

// The gates of one token for one value head.
struct DeltaGates {
  float decayed_scale;  // the state's scale after this token's decay
  bool rescales_state;  // whether that scale is multiplied into the matrix and reset to 1
  float beta;           // update strength

  float get_scale() const { return rescales_state ? 1 : decayed_scale; }
};

inline DeltaGates compute_delta_gates(float scale, float rate, float step, float beta_logit) {
  // The matrix grows as the scale shrinks. A scale below kFlushThreshold is flushed to zero to avoid denormals.
  constexpr float kRescaleThreshold = 0x1p-32f, kFlushThreshold = 0x1p-80f;
  const float softplus = step > 20 ? step : __builtin_log1pf(__builtin_expf(step));
  const float decayed_scale = scale * __builtin_expf(-rate * softplus);
  return {decayed_scale < kFlushThreshold ? 0 : decayed_scale, decayed_scale < kRescaleThreshold,
          1 / (1 + __builtin_expf(-beta_logit))};
}

// Writes silu(convolution) of `size` columns of x to y, and advances their convolution history.
inline void convolve(const DeltaTask& task, int column, int size, Rows y) {
  const DeltaLayout& layout = task.layout;
  const int history_length = layout.taps - 1;
  const Rows history = Rows{task.state, static_cast<size_t>(layout.width)}.from(0, column);
  const float* input_rows[kMaxConvSize + kDeltaTokens];
  for (int i = 0; i < history_length + task.count; ++i)
    input_rows[i] = i < history_length ? history[i] : task.x[task.rows[i - history_length]] + column;
  const Strided<const float> weights = {&task.op->conv_weights[column], history.stride};
  auto convolve_rows = [&](auto taps) {
    for (int row = 0; row < task.count; ++row) {
      const float *const *window = input_rows + row,
                         *prefetch_row = input_rows[history_length + min(row + 4, task.count - 1)];
      float* out = y[row];
      for_each_vector(size, [&](int i, auto count) {
        prefetch<1>(prefetch_row + i);
        F32 sum = {};
        for (int tap = 0; tap < taps; ++tap)
          sum = fma(load(window[tap] + i, count), load(weights[tap] + i, count), sum);
        store(out + i, multiply_by_sigmoid(sum, sum));
      });
    }
  };
  layout.taps == kUnrolledTaps ? convolve_rows(std::integral_constant<int, kUnrolledTaps>{})
                               : convolve_rows(layout.taps);
  for (int i = 0; i < history_length; ++i) std::memcpy(history[i], input_rows[task.count + i], size * sizeof(float));
}

// Scales each zero-padded row to an L2 norm of `target_norm`.
inline void normalize_rows(Rows x, int rows, int size, float target_norm) {
  for (int row = 0; row < rows; ++row) {
    F32 squares = {};
    for (int i = 0; i < size; i += kLanes) squares = fma(load<F32>(x[row] + i), load<F32>(x[row] + i), squares);
    const float factor = target_norm / __builtin_sqrtf(reduce_sum(squares) + 1e-6f);
    for (int i = 0; i < size; i += kLanes) store(x[row] + i, load<F32>(x[row] + i) * factor);
  }
}

// Applies the task's tokens to one strip of the state, [key_size][kStateColumns]. `v` and `y` start at the strip's
// first column. Also prefetches x at each of `prefetch_columns` for the tokens of the next task.
inline void update_state_strip(const DeltaTask& task, const DeltaGates* gates, Rows q, Rows k, Rows v, float* state,
                               Rows y, int columns, const std::array<int, 3>& prefetch_columns) {
  constexpr int V = kStateVectors;
  const int size = task.op->key_size;
  F32 key_state[V] = {};
  for (int i = 0; i < size; ++i) {
    const float* state_row = state + i * kStateColumns;
    prefetch<kStateColumns * sizeof(float) / kCacheLine>(state_row + kStatePrefetchDistance);
    EDGEINFER_UNROLL for (int j = 0; j < V; ++j) {
      key_state[j] = fma(splat(k[0][i]), load<F32>(state_row + j * kLanes), key_state[j]);
    }
  }
  F32 deferred_delta[V] = {};
  bool has_deferred_update = false;
  for (int row = 0; row < task.count; ++row) {
    prefetch_rows<true>(y.from(task.rows[row]), 1, kStateColumns);
    for (int part = 0; task.count == kDeltaTokens && part < 3; ++part) {
      prefetch_rows<false>(task.x.from(task.rows[row] + kDeltaTokens, prefetch_columns[part]), 1, kStateColumns);
    }
    const DeltaGates gate = gates[row];
    const float *query = q[row], *key = k[row], *next_key = k[min(row + 1, task.count - 1)];
    F32 delta[V], output[V];
    EDGEINFER_UNROLL for (int j = 0; j < V; ++j) {
      delta[j] = (load<F32>(v[row] + j * kLanes) - key_state[j] * gate.decayed_scale) * (gate.beta / gate.get_scale());
      output[j] = key_state[j] = F32{};
    }
    for (int i = 0; gate.rescales_state && i < size * kStateColumns; i += kLanes) {
      store(state + i, load<F32>(state + i) * gate.decayed_scale);
    }
    auto update_state = [&](bool applies_deferred, bool stores) __attribute__((always_inline)) {
      float* state_row = state;
      for (int i = 0; i < size; ++i, state_row += kStateColumns) {
        const F32 key_value = splat(key[i]), query_value = splat(query[i]), next_value = splat(next_key[i]);
        const F32 deferred_key = applies_deferred ? splat(k[row - 1][i]) : F32{};
        EDGEINFER_UNROLL for (int j = 0; j < V; ++j) {
          F32 element = load<F32>(state_row + j * kLanes);
          if (applies_deferred) element = fma(deferred_key, deferred_delta[j], element);
          element = fma(key_value, delta[j], element);
          if (stores) store(state_row + j * kLanes, element);
          output[j] = fma(query_value, element, output[j]);
          key_state[j] = fma(next_value, element, key_state[j]);
        }
      }
    };
    if (std::exchange(has_deferred_update, false)) {
      update_state(true, true);
    } else if (kDefersStores && row + 1 < task.count && !gates[row + 1].rescales_state) {
      update_state(false, false);
      has_deferred_update = true;
      std::copy_n(delta, V, deferred_delta);
    } else {
      update_state(false, true);
    }
    EDGEINFER_UNROLL for (int j = 0; j < V; ++j) {
      const int count = min(kLanes, columns - j * kLanes);
      if (count > 0) store(y[task.rows[row]] + j * kLanes, output[j] * gate.get_scale(), count);
    }
  }
}

void delta_rule(const DeltaTask& task) {
  const DeltaRule& op = *task.op;
  const DeltaLayout& layout = task.layout;
  const int key_width = layout.key_heads * op.key_size, group_size = layout.value_heads / layout.key_heads;
  const Rows q = {task.scratch, layout.scratch_stride()}, k = q.from(kDeltaTokens), v = k.from(kDeltaTokens);
  const int query_column = task.key_head * op.key_size, key_column = key_width + query_column;
  convolve(task, query_column, op.key_size, q);
  convolve(task, key_column, op.key_size, k);
  normalize_rows(q, task.count, op.key_size, 1 / __builtin_sqrtf(op.key_size));
  normalize_rows(k, task.count, op.key_size, 1);
  for (int head = task.key_head * group_size; head < (task.key_head + 1) * group_size; ++head) {
    const int value_column = 2 * key_width + head * op.value_size;
    convolve(task, value_column, op.value_size, v);
    float& scale = task.state[layout.scale(head)];
    DeltaGates gates[kDeltaTokens];
    for (int row = 0; row < task.count; ++row) {
      gates[row] = compute_delta_gates(scale, op.decay_rates[head], task.step[task.rows[row]][head],
                                       task.write[task.rows[row]][head]);
      scale = gates[row].get_scale();
    }
    for (int column = 0; column < op.value_size; column += kStateColumns) {
      update_state_strip(task, gates, q, k, v.from(0, column), task.state + layout.table(head) + column * op.key_size,
                         task.y.from(0, head * op.value_size + column), op.value_size - column,
                         {query_column + column, key_column + column, value_column + column});
    }
  }
}
