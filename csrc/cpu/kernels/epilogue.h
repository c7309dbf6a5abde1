// The matmul epilogue: y = activation(sum * scales + bias) * factor + addend.

// Applies the bias, activation, factor and addend, and stores the result. It copies its arguments, because the compiler
// must assume that any store aliases `task`.
class Epilogue {
 public:
  EDGEINFER_INLINE explicit Epilogue(const PanelMatmul& task)
      : columns_(min(kPanel, task.weight->n() - task.panel * kPanel)),
        bias_(task.bias),
        function_(task.function),
        factor_(task.factor),
        addend_(task.addend),
        y_(task.y) {}

  // product(column) returns one vector of the row's matmul result.
  template <class Product>
  EDGEINFER_INLINE void finish(int row, const Product& product) const {
    if (columns_ < kPanel) {
      return for_each_vector(columns_, [&](int column, int count) { finish<1>(row, column, count, product); });
    }
    for (int column = 0; column < kPanel; column += 4 * kLanes) finish<4>(row, column, kLanes, product);
  }

 private:
  template <int V, class Product>
  EDGEINFER_INLINE void finish(int row, int column, int count, const Product& product) const {
    F32 v[V];
    auto update_all = [&](auto step) __attribute__((always_inline)) {
      EDGEINFER_UNROLL for (int i = 0; i < V; ++i) step(v[i], column + i * kLanes);
    };
    update_all([&](F32& x, int offset) { x = product(offset); });
    if (bias_) update_all([&](F32& x, int offset) { x += load(bias_ + offset, count); });
    if (function_) update_all([&](F32& x, int) { x = apply_activation(*function_, x); });
    if (factor_) update_all([&](F32& x, int offset) { x *= load(factor_[row] + offset, count); });
    if (addend_) update_all([&](F32& x, int offset) { x += load(addend_[row] + offset, count); });
    update_all([&](F32& x, int offset) { store(y_[row] + offset, x, count); });
  }

  const int columns_;
  const float* const bias_;
  const std::optional<Function> function_;
  const Rows factor_, addend_, y_;
};

// Converts the integer sums of tokens [begin, end) to floats and applies the epilogue. The sums include `zero_point`
// times the sum of the inputs, or of the outliers if `has_outliers`.
__attribute__((noinline, flatten)) inline void dequantize_any_panel(const PanelMatmul& task, int begin, int end,
                                                                    uint32_t zero_point, bool has_outliers) {
  const Epilogue epilogue(task);
  const float* scales = task.weight->scales() + task.panel * kPanel;
  const int* input_row_offsets = task.input_row_offsets;
  const QuantizedInputs::Info* infos = task.inputs->info + input_row_offsets[0];
  int32_t* const all_sums = task.sums;
  for (int row = begin, first_input_row = input_row_offsets[0]; row < end; ++row) {
    auto make_row_loader = [&](int input_row) {
      const QuantizedInputs::Info info = infos[input_row];
      return [info, sums = all_sums + input_row * kPanel,
              correction = zero_point * (has_outliers ? info.outlier_sum : info.sum)](int offset) {
        return to_float((I32)(load<U32>(sums + offset) - correction)) * info.scale;
      };
    };
    const int input_row = input_row_offsets[row] - first_input_row;
    const F32 center_dot = splat(infos[input_row].center_dot);
    auto finish = [&](auto sum) {
      epilogue.finish(row, [&](int offset) { return fma(sum(offset), load<F32>(scales + offset), center_dot); });
    };
    if (input_row_offsets[row + 1] == input_row_offsets[row] + 1) {
      finish(make_row_loader(input_row));
    } else {
      finish([value = make_row_loader(input_row), residual = make_row_loader(input_row + 1)](int offset) {
        return value(offset) + residual(offset);
      });
    }
  }
}

using EpilogueKernel = decltype(&dequantize_any_panel);

// select_epilogue returns the fastest equivalent of dequantize_any_panel for a task.
#ifdef EDGEINFER_NEON_KERNELS
#include "cpu/gemm/neon_epilogue.h"
#else
EDGEINFER_INLINE EpilogueKernel select_epilogue(const PanelMatmul&, uint32_t) { return dequantize_any_panel; }
#endif

// Applies the epilogue to sums that were computed without outlier extraction.
inline void dequantize_sums(const PanelMatmul& task, int begin, int end, uint32_t zero_point) {
  select_epilogue(task, zero_point)(task, begin, end, zero_point, /*has_outliers=*/false);
}
