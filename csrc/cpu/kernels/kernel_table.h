// Compiles the portable kernels for the instruction set of the including file, and defines its KernelSet.

#include "cpu/kernels/vector_math.h"

#include "cpu/kernels/delta_rule.h"
#include "cpu/kernels/matmul.h"
#include "cpu/kernels/quantize.h"
#include "cpu/kernels/roofline_probes.h"
#include "cpu/kernels/row_ops.h"

// These use the Hadamard transform of quantize.h.
#include "cpu/kernels/attention.h"
#include "cpu/kernels/span_attention.h"

void apply_epilogue(const PanelMatmul& p) { dequantize_sums(p, 0, p.rows, 0); }

extern const KernelSet kernels;
const KernelSet kernels = {
    .name = kName,
    .layout = kLayout,
    .norm = norm,
    .rope = rope,
    .activate = activate,
    .add = add,
    .all_finite = all_finite,
    .quantize_input = quantize_input,
    .extract_outliers =
        [] {
          if constexpr (kLayout.extracts_outliers) return extract_outliers;
          return decltype(&extract_outliers){};
        }(),
    .multiply = multiply,
    .apply_epilogue = apply_epilogue,
    .compute_upper_bound = compute_upper_bound,
    .write_kv_cache = write_kv_cache,
    .attend = attend,
    .merge_partials = merge_partials,
    .attend_span = attend_span,
    .delta_rule = delta_rule,
    .measure_columns = measure_columns,
    .quantize_weights = quantize_weights,
    .dequantize = dequantize,
    .probe_memory = probe_memory,
    .probe_arithmetic = probe_arithmetic,
};
