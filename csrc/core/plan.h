// The execution plan of a program: its fused stages, and the buffer location of every value.
#pragma once

#include "core/program.h"

namespace edgeinfer {

// Consecutive tokenwise work. All items run on one token while its values are in L1.
struct TokenwiseStage {
  enum class Action { kCompute, kQuantizeInput, kWriteCache };
  struct Item {
    Action action;
    Value op;
    bool all_tokens;  // if false, only the batch's output tokens
    bool for_int4 = false;
  };
  std::vector<Item> items;
};

// Linear ops that share an input, which is quantized once for all of them.
struct LinearStage {
  struct Matmul {  // result = function(linear) * factor
    Value result, linear;
    int panel_count;
    std::optional<Function> function = {};
    Value factor = kNoValue;  // another Linear op
  };
  std::vector<Matmul> matmuls;

  int count_panels() const {
    int count = 0;
    for (const Matmul& matmul : matmuls) count += matmul.panel_count;
    return count;
  }
  // Maps an index in [0, count_panels()) to its matmul and the panel within that matmul.
  std::pair<const Matmul*, int> find_panel(int index) const {
    const Matmul* matmul = matmuls.data();
    for (; index >= matmul->panel_count; ++matmul) index -= matmul->panel_count;
    return {matmul, index};
  }
};

// One MixingOp, over all tokens of the batch.
struct MixingStage {
  Value op;
};

using Stage = std::variant<TokenwiseStage, LinearStage, MixingStage>;

// A range of stages. A chunked pass runs all its stages on one chunk of tokens before the next chunk, so intermediate
// values stay in the CPU cache. Each MixingStage is an unchunked pass of its own.
struct Pass {
  size_t begin, end;
  bool is_chunked;
};

struct BufferLocation {
  enum class Kind {
    kUnallocated,
    kInput,
    kOutput,
    kBatch,   // in the batch arena: live across passes
    kChunk,   // in the chunk arena: live within one chunked pass
    kThread,  // in thread scratch memory: live for one token of one TokenwiseStage
  };
  Kind kind = Kind::kUnallocated;
  // kInput, kOutput: the index in the program. Arenas: the offset in floats per token. kThread: the offset in floats.
  size_t index = 0;
  size_t stride = 0;  // floats between consecutive tokens
};

struct Plan {
  explicit Plan(const Program& program);

  std::vector<Stage> stages;
  std::vector<Pass> passes;
  int max_chunk_tokens = 256;  // enough to amortize reading the weights
  // By value: whether other tokens depend on it, as a key, a value or through a recurrent state. The other values are
  // computed only for the output tokens, so a prefill skips most of the last layer.
  std::vector<bool> all_tokens;
  std::vector<BufferLocation> locations;  // by value
  size_t batch_floats_per_token = 0, chunk_floats_per_token = 0, thread_floats = 0;
};

}  // namespace edgeinfer
