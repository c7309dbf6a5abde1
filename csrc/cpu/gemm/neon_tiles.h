// The integer tiles of the Arm kernel sets. The including file defines the int8 dot product:
//
//   Octet, load_octet(from)          eight inputs of a row
//   ByteSum, reduce_pairs(sum)       the sums of four outputs
//   dot(sum, first, second, octet)   adds the octet's first half times each lane of `first`, and likewise its second

constexpr int kTileVectors = kLayout.strip / kLanes, kQuadBytes = 4 * kLayout.strip;

// The weights of four outputs for the two halves of an octet.
struct Quads {
  int8x16_t first, second;
};

// Accumulates one group of inputs of each row. weights(octet, v) returns the weights of the outputs in vector v.
template <int R, class Weights>
EDGEINFER_INLINE void dot_group(ByteSum (&sums)[R][kTileVectors], Strided<int8_t> inputs, const Weights& weights) {
  EDGEINFER_UNROLL for (int octet = 0; octet < kGroup / 8; ++octet) {
    Octet rows[R];
    EDGEINFER_UNROLL for (int r = 0; r < R; ++r) rows[r] = load_octet(inputs[r] + 8 * octet);
    EDGEINFER_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Quads quads = weights(octet, v);
      EDGEINFER_UNROLL for (int r = 0; r < R; ++r) sums[r][v] = dot(sums[r][v], quads.first, quads.second, rows[r]);
      EDGEINFER_UNROLL for (int r = 0; r < R; ++r) pin_accumulator(sums[r][v]);
    }
  }
}

EDGEINFER_INLINE Quads load_quads(const uint8_t* group, int octet, int v) {
  const uint8_t* from = group + 2 * octet * kQuadBytes + v * kVectorBytes;
  return {load<int8x16_t>(from), load<int8x16_t>(from + kQuadBytes)};
}

template <int R, class Sum>
EDGEINFER_INLINE void store_sums(const Tile& tile, const Sum& sum) {
  int32_t* const to = tile.sums;
  const bool accumulate = tile.accumulate;
  EDGEINFER_UNROLL for (int i = 0; i < R * kTileVectors; ++i) {
    const int r = i / kTileVectors, v = i % kTileVectors;
    int32_t* at = to + r * kPanel + v * kLanes;
    store(at, accumulate ? load<U32>(at) + sum(r, v) : sum(r, v));
  }
}

template <int R, int kPrefetchLines>
__attribute__((noinline)) void multiply_tile_i8(const Tile& tile) {
  // Loading the initial sums, zeros included, leaves the vector pipes free for dot products.
  alignas(kCacheLine) static constexpr int32_t kZeros[kLayout.strip] = {};
  const Strided<const int32_t> initial = {tile.accumulate ? tile.sums : kZeros, tile.accumulate ? kPanel : 0u};
  ByteSum sums[R][kTileVectors];
  EDGEINFER_UNROLL for (int r = 0; r < R; ++r) {
    EDGEINFER_UNROLL for (int v = 0; v < kTileVectors; ++v) load_accumulator(sums[r][v], initial[r] + v * kLanes);
  }
  const uint8_t *from = tile.weights, *prefetch_address = tile.prefetch_address;
  Strided<int8_t> inputs = tile.inputs;
  for (int group = 0; group < tile.groups; ++group, prefetch_address += tile.prefetch_step) {
    prefetch<kPrefetchLines>(prefetch_address);
    dot_group(sums, inputs, [&](int octet, int v) { return load_quads(from, octet, v); });
    inputs.data += kGroup, from += kGroup * kLayout.strip;
  }
  int32_t* const to = tile.sums;
  EDGEINFER_UNROLL for (int r = 0; r < R; ++r) {
    EDGEINFER_UNROLL for (int v = 0; v < kTileVectors; ++v)
        store(to + r * kPanel + v * kLanes, reduce_pairs(sums[r][v]));
  }
}

// A code in the high nibble of a signed byte equals 16 times its value. Without that factor a group's sum fits int16,
// so one narrowing shift and one widening multiply-add apply the group scale.
template <int R, int kPrefetchLines>
__attribute__((noinline)) void multiply_tile_i4(const Tile& tile) {
  Accumulators<R, kTileVectors> totals(tile.accumulate ? tile.sums : nullptr);
  const uint8_t *from = tile.weights, *prefetch_address = tile.prefetch_address;
  Strided<int8_t> inputs = tile.inputs;
  const int8x16_t table = load<int8x16_t>(tile.scales);
  for (int block = 0; block < tile.groups / 2; ++block) {
    const uint8x16_t indices = load<uint8x16_t>(from);
    from += kLayout.strip;
    EDGEINFER_UNROLL for (int half = 0; half < 2; ++half, prefetch_address += tile.prefetch_step) {
      prefetch<kPrefetchLines>(prefetch_address);
      ByteSum sums[R][kTileVectors] = {};
      dot_group(sums, inputs, [&](int octet, int v) {
        const uint8x16_t codes = load<uint8x16_t>(from + octet * kQuadBytes + v * kVectorBytes);
        return Quads{(int8x16_t)(codes << 4), (int8x16_t)(codes & 0xf0)};
      });
      inputs.data += kGroup, from += kGroup / 2 * kLayout.strip;
      const int8x16_t bytes = lookup_scales(indices, half, table);
      EDGEINFER_UNROLL for (int v = 0; v < kTileVectors; v += 2) {
        const int16x8_t scales = v ? vmovl_high_s8(bytes) : vmovl_s8(vget_low_s8(bytes));
        EDGEINFER_UNROLL for (int r = 0; r < R; ++r) {
          const int16x8_t narrow = vshrn_high_n_s32(vshrn_n_s32((int32x4_t)reduce_pairs(sums[r][v]), 4),
                                                    (int32x4_t)reduce_pairs(sums[r][v + 1]), 4);
          U32* at = totals.at[r] + v;
          at[0] = (U32)vmlal_s16((int32x4_t)at[0], vget_low_s16(narrow), vget_low_s16(scales));
          at[1] = (U32)vmlal_high_s16((int32x4_t)at[1], narrow, scales);
        }
      }
    }
  }
  totals.store_to(tile.sums);
}
