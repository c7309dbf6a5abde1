// Elementwise and normalization kernels, which process one row per call.

void norm(const Norm& op, const float* x, int width, float* y) {
  const int size = op.gain.size();
  const float *gain = op.gain.data(), *bias = op.bias.empty() ? nullptr : op.bias.data();
  for (const float* end = x + width; x < end; x += size, y += size) {
    F32 sum = {}, squares = {};
    if (op.centered) for_each_vector(size, [&](int i, auto count) { sum += load(x + i, count); });
    const F32 mean = splat(reduce_sum(sum) / size);
    for_each_vector(size, [&](int i, auto count) {
      prefetch<1>(x + i + kRowPrefetchDistance);
      F32 v = load(x + i, count) - mean;
      if (count < kLanes) v = get_lane_indices() < static_cast<int>(count) ? v : F32{};
      squares = fma(v, v, squares);
    });
    const float scale = 1 / __builtin_sqrtf(reduce_sum(squares) / size + op.epsilon);
    for_each_vector(size, [&](int i, auto count) {
      const F32 v = (load(x + i, count) - mean) * scale * load(gain + i, count);
      store(y + i, bias ? v + load(bias + i, count) : v, count);
    });
  }
}

void rope(const float* x, int width, int head_size, const float* cos, const float* sin, int pairs, float* y) {
  for (const float* end = x + width; x < end; x += head_size, y += head_size) {
    for_each_vector(pairs, [&](int i, auto count) {
      const F32 first = load(x + i, count), second = load(x + pairs + i, count);
      const F32 c = load(cos + i, count), s = load(sin + i, count);
      store(y + i, first * c - second * s, count);
      store(y + pairs + i, second * c + first * s, count);
    });
    for_each_vector(head_size - 2 * pairs,
                    [&](int i, auto count) { store(y + 2 * pairs + i, load(x + 2 * pairs + i, count), count); });
  }
}

void activate(Function function, const float* x, const float* factor, int width, float* y) {
  for_each_vector(width, [&](int i, auto count) {
    const F32 v = apply_activation(function, load(x + i, count));
    store(y + i, factor ? v * load(factor + i, count) : v, count);
  });
}

void add(const float* x, const float* other, int width, float* y) {
  for_each_vector(width, [&](int i, auto count) { store(y + i, load(x + i, count) + load(other + i, count), count); });
}

bool all_finite(const float* x, int width) {
  I32 maximum = {};
  for_each_vector(width, [&](int i, auto count) { maximum = max(maximum, get_magnitude_bits(load(x + i, count))); });
  return reduce_max_magnitude(maximum) < kInfinity;
}

float compute_upper_bound(const float* y, const float* scales, int size, float spread) {
  F32 maximum = splat(-kInfinity);
  for_each_vector(size, [&](int i, auto count) {
    const F32 bound = fma(load(scales + i, count), splat(spread), load(y + i, count));
    maximum = get_lane_indices() < static_cast<int>(count) ? max(maximum, bound) : maximum;
  });
  return reduce_max(maximum);
}
