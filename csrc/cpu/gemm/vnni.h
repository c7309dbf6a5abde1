// The tiles of both VNNI sets. The instruction multiplies unsigned bytes by signed ones, so weights are unsigned.
//
// It is inline assembly because GCC outliers accumulators around the intrinsic. The including file defines
// EDGEINFER_VNNI, the instruction prefix, and EDGEINFER_REGISTER, the operand constraint.

using PairSum = U32;
EDGEINFER_INLINE U32 reduce_pairs(U32 sum) { return sum; }

EDGEINFER_INLINE U32 dot(U32 sum, U32 a, U32 b) {
  asm(EDGEINFER_VNNI "vpdpwssd %2, %1, %0"
      : "+" EDGEINFER_REGISTER(sum)
      : EDGEINFER_REGISTER(a), EDGEINFER_REGISTER(b));
  return sum;
}

constexpr int kTileVectors = kLayout.strip / kLanes;

// Adds four inputs of each row times the four weights of each output.
template <int R>
EDGEINFER_INLINE void dot_quads(U32 (&sums)[R][kTileVectors], const U32 (&weights)[kTileVectors],
                                Strided<int8_t> inputs) {
  EDGEINFER_UNROLL for (int r = 0; r < R; ++r) {
    const U32 quad = broadcast(inputs[r]);
    EDGEINFER_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      U32 sum = sums[r][v];
      asm(EDGEINFER_VNNI "vpdpbusd %2, %1, %0"
          : "+" EDGEINFER_REGISTER(sum)
          : EDGEINFER_REGISTER(weights[v]), EDGEINFER_REGISTER(quad));
      sums[r][v] = sum;
    }
  }
}

template <int R, int kPrefetchLines>
__attribute__((noinline)) void multiply_tile_i8(const Tile& tile) {
  Accumulators<R, kTileVectors> sums(tile.accumulate ? tile.sums : nullptr);
  const uint8_t *from = tile.weights, *prefetch_address = tile.prefetch_address;
  Strided<int8_t> inputs = tile.inputs;
  for (int group = 0; group < tile.groups; ++group, prefetch_address += tile.prefetch_step) {
    prefetch<kPrefetchLines>(prefetch_address);
    EDGEINFER_UNROLL for (int quad = 0; quad < kGroup / 4; ++quad, inputs.data += 4) {
      U32 weights[kTileVectors];
      EDGEINFER_UNROLL for (int v = 0; v < kTileVectors; ++v, from += kVectorBytes) weights[v] = load<U32>(from);
      dot_quads(sums.at, weights, inputs);
    }
  }
  sums.store_to(tile.sums);
}

// Unsigned codes have a zero point of 8. A group's corrected sum fits int16, so one 16-bit multiply-add applies its
// scale.
EDGEINFER_INLINE int32_t get_group_start(uint32_t sum) { return sum * -8; }

template <int R, int kPrefetchLines>
__attribute__((noinline)) void multiply_tile_i4(const Tile& tile) {
  constexpr int V = kTileVectors, kRegisters = 2 * kLanes;
  int32_t* totals = tile.sums;
  if (!tile.accumulate) Accumulators<R, V>(nullptr).store_to(totals);
  const uint8_t *from = tile.weights, *prefetch_address = tile.prefetch_address, *indices = nullptr;
  Strided<int8_t> inputs = tile.inputs;
  const Strided<int32_t> starts = tile.group_starts;
  const GroupScales table = *tile.scales;
  for (unsigned group = 0, groups = tile.groups; group < groups; ++group, prefetch_address += tile.prefetch_step) {
    prefetch<kPrefetchLines>(prefetch_address);
    if (group % 2 == 0) indices = std::exchange(from, from + kLayout.strip);
    U32 sums[R][V];
    EDGEINFER_UNROLL for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = broadcast(starts[i / V] + group);
    EDGEINFER_UNROLL for (int quad = 0; quad < kGroup / 4; ++quad, inputs.data += 4) {
      U32 weights[V];
      if (R > 4) asm("" : "+r"(from));  // forces a reload for the high nibbles, as no register is free
      EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
        weights[v] = load<U32>(from + v * kVectorBytes) >> quad % 2 * 4 & 0x0f0f0f0f;
      }
      from += quad % 2 * V * kVectorBytes;
      dot_quads(sums, weights, inputs);
    }
    // Stops GCC from caching the totals in registers, which it would spill, storing each one twice.
    if (2 * R * V >= kRegisters) asm volatile("" : "+r"(totals));
    EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
      const U32 scales = load_group_scales(indices + v * kLanes, group % 2, table) & 0xffff;
      EDGEINFER_UNROLL for (int r = 0; r < R; ++r) {
        int32_t* at = totals + r * kPanel + v * kLanes;
        store(at, dot(load<U32>(at), sums[r][v], scales));
      }
    }
  }
}
