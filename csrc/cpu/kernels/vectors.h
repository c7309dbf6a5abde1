// Vector types of kLanes 32-bit lanes, and the interface of the integer tiles. Each .cpp file in gemm/ includes this
// header first inside its namespace. Before it includes kernel_table.h, that file must also define:
//
//   fma(a, b, c)                              a * b + c
//   PairSum, dot(sum, a, b)                   accumulates the dot product of the two int16 in each lane
//   reduce_pairs(sum)                         a PairSum as one int32 per lane
//   load_widened_u16(from)                    kLanes 16-bit values, zero-extended to one lane each
//   load_group_scales(indices, half, table)   the group scales of kLanes outputs, one in each lane
//   get_group_start(sum)                      a 4-bit tile's initial sum for a group of inputs with this sum
//   multiply_tile_i8, multiply_tile_i4        see Tile
//   kName, kLayout, kTuning

constexpr int kVectorBytes = 4 * kLanes;
using F32 = float __attribute__((vector_size(kVectorBytes)));
using I32 = int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using I16 = int16_t __attribute__((vector_size(kVectorBytes)));
using U16 = uint16_t __attribute__((vector_size(kVectorBytes)));
using I8 = int8_t __attribute__((vector_size(kVectorBytes)));

template <class V>
EDGEINFER_INLINE V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
EDGEINFER_INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

EDGEINFER_INLINE F32 splat(float x) { return x - F32{}; }
EDGEINFER_INLINE U32 splat(uint32_t x) { return x + U32{}; }
EDGEINFER_INLINE U32 broadcast(const void* word) { return splat(load<uint32_t>(word)); }

struct Tuning {
  int i8_rows, i4_rows;           // row counts of the largest tiles
  int unpack_min_rows;            // minimum row count at which 4-bit weights are unpacked for the int8 tile
  int float_rows, float_vectors;  // register tile of float matmuls
  int pair_rows, pair_vectors;    // register tile of int16 matmuls
  int interleave_depth = 128;     // K block size per tile, when a few tiles are interleaved
  int prefetch_distance = 8192;   // in bytes, when one tile covers all rows
  int inlier_rows = 0;            // row count of the largest multiply_tile_inliers
  // Whether Q * K and P * V over an int8 KV cache use ByteTile. Otherwise the codes are widened to int16.
  bool byte_tile_for_keys = false, byte_tile_for_values = false;
};

// The arguments of multiply_tile_i8<R, kPrefetchLines> and multiply_tile_i4<R, kPrefetchLines>, which multiply R rows
// of int8 inputs in [-127, 127] by one strip of weights. Sums are exact modulo 2^32. With unsigned int8 codes
// (WeightLayout::xor_mask_i8), they include a zero-point term of 128 times the sum of the inputs.
struct Tile {
  struct Outliers {  // of the tile's rows
    Strided<QuantizedInputs::Outlier> lists;
    const QuantizedInputs::Info* infos;
    int first_input;  // K offset of the tile's weights
  };

  Strided<int8_t> inputs;
  Strided<int32_t> group_starts;  // has the same byte stride as `inputs`
  const uint8_t* weights;         // aligned to a block of kBlock inputs
  int groups;                     // even, for multiply_tile_i4
  const GroupScales* scales;
  int32_t* sums;  // [R][kPanel]
  bool accumulate;
  // After each group the tile prefetches kPrefetchLines cache lines at `prefetch_address`, and advances it by
  // `prefetch_step`.
  const uint8_t* prefetch_address;
  int prefetch_step;
  // With WeightLayout::multi_stream, multiply_tile_i4 and multiply_tile_inliers process and prefetch all strips of a
  // panel.
  size_t strip_stride = 0, prefetch_stride = 0;
  Outliers outliers = {};
  bool is_only_tile = false;  // no other tile reads these weights, so this one is memory-bound
};

// A kernel set with WeightLayout::extracts_outliers also defines these three. Its multiply_tile_i8 takes signed
// weights, and only attention uses it.
void extract_outliers(const std::vector<uint16_t>& limits, const QuantizedInputs& quantized, int row);
template <int R, int kPrefetchLines>
void multiply_tile_inliers(const Tile& tile);  // has a zero-point term only for the outliers
void multiply_single_row(const Tile& tile);    // one row over the whole depth, with no zero-point term

template <int kPrefetchLines>
EDGEINFER_INLINE void prefetch(const void* address) {
  EDGEINFER_UNROLL for (int line = 0; line < kPrefetchLines; ++line) {
    __builtin_prefetch(static_cast<const char*>(address) + line * kCacheLine);
  }
}

// The accumulators of a tile of R rows by V vectors.
template <int R, int V>
struct Accumulators {
  U32 at[R][V];

  EDGEINFER_INLINE explicit Accumulators(const int32_t* from) {
    EDGEINFER_UNROLL for (int i = 0; i < R * V; ++i) {
      at[i / V][i % V] = from ? load<U32>(from + i / V * kPanel + i % V * kLanes) : U32{};
    }
  }
  EDGEINFER_INLINE void store_to(int32_t* to) const {
    EDGEINFER_UNROLL for (int i = 0; i < R * V; ++i) store(to + i / V * kPanel + i % V * kLanes, at[i / V][i % V]);
  }
};
