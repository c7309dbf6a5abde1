// Kernel parameters. Both the host and the device compile this file, so every field has four bytes.
//
// All of a step's activations are in one buffer, the arena. An offset counts four-byte words from the start of the
// arena, or of the program's constants.

enum {
  PAGE = 64,              // positions per KV cache page, and per attention segment
  BLOCK = 64,             // inputs per Hadamard block
  STRIP = 16,             // outputs that are interleaved in a matrix
  CHUNK = 16,             // floats per vector in tokenwise ops; cached heads are padded to a multiple
  MAX_TOKENWISE_OPS = 6,  // per launch of `tokenwise`
  MAX_MATMULS = 4,        // per launch of `matmul`
  FLOAT_SLICES = 32,
  STATE_SLICES = 16,
  WEIGHTS_STRIDE = PAGE + 4,  // of a query's softmax weights in local memory; padded against bank conflicts
  SOFTMAX_FLOATS = 4,         // sizeof(Softmax) / sizeof(float)
  ABSENT = -1,
  RESIDUAL = -2,
};
enum { SILU, GELU_TANH, SIGMOID, GELU, QUICK_GELU };
enum { FLOAT32, FLOAT16, BFLOAT16, INT8, INT4 };
enum { NORM, ROPE, ACTIVATE, ADD, QUANTIZE, WRITE_CACHE };

// Row r starts at offset + r * stride, modulo 2^32. A stride of 0 marks an absent value.
typedef struct {
  unsigned offset, stride;
} View;

// The int8 input of the next quantized matmul. A row has one slot, except that a sequence's first token has two: an
// even slot, and the next for the quantization residual.
typedef struct {
  unsigned row_slots;  // int per row
  unsigned rows;       // int per slot: its row, RESIDUAL or ABSENT
  unsigned scales;     // two floats per slot: the scale of its codes, and an offset to add to each output
  View codes;          // int8
} QuantizedInputs;

// The position of a token's key and value, and the range of positions that its queries attend to.
typedef struct {
  unsigned pages;  // the offset of its page table
  int position, begin, end;
} KVRange;

typedef struct {
  int action, first_row, width;
  int size;       // of a normalized segment, or of a head
  int parameter;  // NORM: whether centered; ROPE: the pair count; ACTIVATE: the function
  float epsilon;
  int gain, bias;  // or ABSENT. QUANTIZE: the smoothing scales and the center; WRITE_CACHE: bias is the key center
  View y, x, second, third;
} TokenwiseParams;

typedef struct {
  int first_row, count;
  unsigned kv_ranges;
  QuantizedInputs inputs;
  TokenwiseParams items[MAX_TOKENWISE_OPS];
} TokenwiseJob;

// y = function(x @ matrix + bias) + addend, for a range of the outputs.
typedef struct {
  int end_strip;  // cumulative over the job's matmuls
  int outputs, format, strip_words, bias, function, first_row;
  View y, addend;
} MatmulParams;

typedef struct {
  int depth;
  int first_slot, end_slot;  // rows, for a float matmul
  int gated;                 // if nonzero, matmuls[1] has the strips and the y of matmuls[0], and multiplies that y
  View x;
  QuantizedInputs inputs;
  MatmulParams matmuls[MAX_MATMULS];
} MatmulJob;

// Queries of one K/V head that share their pages. Query i is head i % group of row i / group.
typedef struct {
  int first, count;
} QueryTile;

typedef struct {
  View q, y;
  unsigned kv_ranges, tiles, partials;
  int first_row, heads, group, head_size, window;
  int tile_queries;  // the capacity of local memory
  int segments;      // 0, or the maximum page count of a tile, with one work-group per page
  float scale, soft_cap;
} AttentionJob;

// A token of a recurrent layer. The tokens of one state are consecutive, and `index` counts within them.
typedef struct {
  int row, state, index, resets_state;
} RecurrentToken;

typedef struct {
  View x, time_step, beta_logit, conv_output, y;
  unsigned tokens, runs;  // runs[i] is the index of state i's first token; a final entry ends the last run
  int conv_weights, decay_rates;
  int width, conv_size, key_heads, value_heads, key_size, value_size;
  unsigned state_words;
} DeltaRuleJob;
