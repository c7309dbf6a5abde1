// The arena offsets of one step's values, and the per-token tables that the kernels read.
#pragma once

#include <map>

#include "core/plan.h"
#include "opencl/attention_params.h"
#include "opencl/kernels.h"

namespace edgeinfer::opencl {

// The arena starts with `upload`, the inputs and the tables. Everything else in it is written by kernels.
class StepLayout {
 public:
  // The distribution of an attention op over work-groups.
  struct Tiling {
    const Kernels::AttentionVariant* variant;
    unsigned kv_ranges, tiles;
    int count, queries;  // the tile count, and the maximum queries per tile
    int pages;           // the maximum per tile
    bool splits;
  };

  StepLayout(const Program& program, const Plan& plan, const Kernels& kernels, bool is_float_cache,
             size_t compute_units);

  // `batch` must be valid.
  void layout_batch(const Batch& batch, const std::vector<StateRuns::Run>& runs);

  int first_row(bool all_tokens) const { return all_tokens ? 0 : rows_ - output_count_; }
  View view(Value value) const;
  const Tiling& tiling(Value attention) const { return tilings_.at(key(attention)); }
  QuantizedInputs get_quantized_inputs(int depth) const {
    return {row_slots_, slot_rows_, scales_, {codes_, static_cast<unsigned>(depth / 4)}};
  }
  // The first slot of a row, or of the step's end.
  int slot(int row) const { return upload[row_slots_ + row]; }

  std::vector<uint32_t> upload;
  size_t words = 0, span_cache_bytes = 0;
  unsigned partials = 0, tokens = 0, runs = 0;
  View conv_output = {};  // the output of causal_conv, and the input of delta_rule

 private:
  // Attention ops with equal keys share their tables.
  using Key = std::tuple<Value, int, int, int, int, bool>;
  struct KVRanges {
    unsigned offset;
    int pages;
    std::vector<KVRange> rows;
  };

  Key key(Value attention) const { return keys_.at(attention); }
  template <class T>
  unsigned append(const T* data, size_t count);
  unsigned allocate_words(size_t count);
  void add_slots(const Batch& batch);
  void add_recurrent_tokens(const std::vector<StateRuns::Run>& state_runs);
  KVRanges make_causal_ranges(const Batch& batch, int cache_group);
  KVRanges make_span_ranges(const float* spans);
  Tiling make_tiling(const AttentionParams& params, const KVRanges& kv_ranges, int first);

  const Program& program_;
  const Plan& plan_;
  const Kernels& kernels_;
  const bool is_float_cache_;
  const size_t compute_units_;
  std::map<Value, Key> keys_;
  std::map<Key, Value> representative_ops_;
  std::map<BufferLocation::Kind, size_t> row_words_;  // of each of the plan's arenas
  int depth_ = 0, conv_width_ = 0;

  int rows_ = 0, output_count_ = 0;
  std::vector<unsigned> inputs_, outputs_;
  std::map<BufferLocation::Kind, unsigned> arenas_;
  std::map<Key, Tiling> tilings_;
  size_t partial_words_ = 0;
  unsigned row_slots_ = 0, slot_rows_ = 0, scales_ = 0, codes_ = 0;
};

}  // namespace edgeinfer::opencl
