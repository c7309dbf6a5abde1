// Arm specializations of dequantize_any_panel for the matmuls of a typical decoder layer, with equal results. A
// Cortex-A76 has two vector pipes, which also execute register moves, and two load pipes that are mostly idle here.
// These versions therefore omit identity operations and load constants instead of copying them.

// What follows the bias.
enum class PostOp { kNone, kSilu, kFactor, kAddend };

constexpr int kEpilogueVectors = 4;  // processed together, to hide the latency of each instruction

// Replaces each x by x * sigmoid(x), with the arithmetic of multiply_by_sigmoid.
EDGEINFER_INLINE void apply_silu(F32 (&x)[kEpilogueVectors]) {
  // FMLA overwrites its addend, so every step of Horner's method needs a new copy of a coefficient.
  static const volatile F32 kAddends[] = {F32{} + kExp2Coefficients[1], F32{} + kExp2Coefficients[2],
                                          F32{} + kExp2Coefficients[3], F32{} + kExp2Coefficients[4], F32{} + 1.0f};
  F32 rounded[kEpilogueVectors], fraction[kEpilogueVectors], polynomial[kEpilogueVectors];
  EDGEINFER_UNROLL for (int i = 0; i < kEpilogueVectors; ++i) {
    const F32 exponent = max(splat(kMinExponent), min(splat(kMaxSigmoidExponent), x[i] * -kLog2E));
    rounded[i] = exponent + kExponentRoundingBias;
    fraction[i] = exponent - (rounded[i] - kExponentRoundingBias);
    polynomial[i] = splat(kExp2Coefficients[0]);
  }
  EDGEINFER_UNROLL for (const volatile F32& addend : kAddends) {
    EDGEINFER_UNROLL for (int i = 0; i < kEpilogueVectors; ++i) polynomial[i] = fma(polynomial[i], fraction[i], addend);
  }
  // Multiplication by a power of two is exact, so fusing it with the addition does not change the result.
  EDGEINFER_UNROLL for (int i = 0; i < kEpilogueVectors; ++i) {
    x[i] /= fma(polynomial[i], (F32)((U32)rounded[i] << 23), kAddends[4]);
  }
}

// Requires a full panel, sums without a zero-point term, and a matrix without InputTransform::center.
template <bool kHasBias, PostOp kPostOp>
void dequantize_full_panel(const PanelMatmul& task, int begin, int end, uint32_t, bool) {
  const float* const scales = task.weight->scales() + task.panel * kPanel;
  const float* const bias = task.bias;
  const int* const input_rows = task.input_row_offsets;
  const int first_input_row = input_rows[0];
  const QuantizedInputs::Info* const infos = task.inputs->info;
  const int32_t* const all_sums = task.sums;
  const Rows operands = kPostOp == PostOp::kFactor ? task.factor : task.addend;
  const Rows outputs = task.y;
  for (int row = begin; row < end; ++row) {
    const int input_row = input_rows[row];
    const bool has_residual_row = input_rows[row + 1] != input_row + 1;
    if (has_residual_row) [[unlikely]] {
      dequantize_any_panel(task, row, row + 1, 0, false);
      continue;
    }
    const int32_t* const sums = all_sums + (input_row - first_input_row) * kPanel;
    const float input_scale = infos[input_row].scale;
    EDGEINFER_UNROLL for (int column = 0; column < kPanel; column += kEpilogueVectors * kLanes) {
      F32 x[kEpilogueVectors];
      EDGEINFER_UNROLL for (int i = 0; i < kEpilogueVectors; ++i) {
        const int offset = column + i * kLanes;
        x[i] = to_float(load<I32>(sums + offset)) * input_scale * load<F32>(scales + offset);
        if constexpr (kHasBias) x[i] += load<F32>(bias + offset);
        if constexpr (kPostOp == PostOp::kFactor) x[i] *= load<F32>(operands[row] + offset);
        if constexpr (kPostOp == PostOp::kAddend) x[i] += load<F32>(operands[row] + offset);
      }
      if constexpr (kPostOp == PostOp::kSilu) apply_silu(x);
      EDGEINFER_UNROLL for (int i = 0; i < kEpilogueVectors; ++i) store(outputs[row] + column + i * kLanes, x[i]);
    }
  }
}

template <PostOp kPostOp>
EDGEINFER_INLINE EpilogueKernel select_bias_variant(const PanelMatmul& task) {
  return task.bias ? dequantize_full_panel<true, kPostOp> : dequantize_full_panel<false, kPostOp>;
}

EDGEINFER_INLINE EpilogueKernel select_epilogue(const PanelMatmul& task, uint32_t zero_point) {
  const bool is_full_panel = (task.panel + 1) * kPanel <= task.weight->n();
  const bool has_center = !task.weight->input_transform().center.empty();
  const int post_op_count = task.function.has_value() + bool(task.factor) + bool(task.addend);
  if (!is_full_panel || has_center || zero_point != 0 || post_op_count > 1) return dequantize_any_panel;
  if (task.factor) return select_bias_variant<PostOp::kFactor>(task);
  if (task.addend) return select_bias_variant<PostOp::kAddend>(task);
  if (!task.function) return select_bias_variant<PostOp::kNone>(task);
  return *task.function == Function::kSilu ? select_bias_variant<PostOp::kSilu>(task) : dequantize_any_panel;
}
