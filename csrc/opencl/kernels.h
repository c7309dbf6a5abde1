// The kernel variants that a program needs, and their tile sizes on a device.
#pragma once

#include "opencl/context.h"
#include "opencl/params.h"

namespace edgeinfer::opencl {

// The maximum number of quantized input rows that a matmul tile reads past the batch's last.
constexpr int kPaddingInputRows = 128;

class Kernels {
 public:
  struct MatmulVariant {
    Kernel kernel;
    int rows, strips;  // per work-group; a strip is STRIP output columns
  };
  struct AttentionVariant {
    Kernel kernel;
    int queries;  // per work-item
  };

  // Builds every variant, so that errors are raised at load and no step waits for the compiler.
  Kernels(Context& context, const Program& program, bool is_float_cache);

  const MatmulVariant& select_matmul(bool quantized, int input_row_count) const;
  // Returns the variant for tiles of up to `query_count` queries, and sets `query_count` to the tile size.
  const AttentionVariant& select_attention(size_t query_bytes, int& query_count) const;

  Kernel tokenwise;  // norms, RoPE and the other ops that read one token
  Kernel attention_merge, causal_conv, delta_rule;

 private:
  void add_matmuls(Context& context, bool quantized);
  void add_attention(Context& context, const std::string& options);

  const bool on_cpu_;
  const int vector_width_;
  std::vector<MatmulVariant> matmul_variants_[2];     // indexed by is_quantized; for one, few and many rows
  std::vector<AttentionVariant> attention_variants_;  // for few queries, and many
};

}  // namespace edgeinfer::opencl
