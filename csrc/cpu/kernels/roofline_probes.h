// Microbenchmarks of memory bandwidth and int8 throughput. They return the bytes read and the multiply-adds done.

// Uses a decode step's access pattern: one stream with software prefetch, or several with hardware prefetch.
uint64_t probe_memory(const uint8_t* from, size_t bytes) {
  const size_t stream_bytes = bytes / kTileStrips;
  U32 checksum = {};
  for (const uint8_t* end = from + stream_bytes; from < end; from += kCacheLine) {
    if (kTileStrips == 1) prefetch<1>(from + kTuning.prefetch_distance);
    EDGEINFER_UNROLL for (int i = 0; i < kTileStrips * kCacheLine; i += kVectorBytes) {
      checksum ^= load<U32>(from + i / kCacheLine * stream_bytes + i % kCacheLine);
    }
  }
  asm volatile("" : : "m"(checksum));
  return bytes;
}

uint64_t probe_arithmetic() {
  constexpr int kRows = kInt8Rows, kWidth = kTileStrips * kStrip, kDepth = (16 << 10) / kWidth, kRounds = 2000 * kLanes;
  alignas(kCacheLine) uint8_t weights[kDepth * kWidth] = {};
  alignas(kCacheLine) int8_t inputs[kRows * kDepth] = {};
  alignas(kCacheLine) int32_t sums[kRows * kPanel];
  const QuantizedInputs::Info infos[kRows] = {};
  const Tile tile = {
      .inputs = {inputs, kDepth},
      .group_starts = {reinterpret_cast<int32_t*>(inputs), kDepth / 4},
      .weights = weights,
      .groups = kDepth / kGroup,
      .scales = nullptr,
      .sums = sums,
      .accumulate = false,
      .prefetch_address = weights,
      .prefetch_step = 0,
      .strip_stride = kDepth * kStrip,
      .outliers = {{}, infos, 0},
  };
  for (int round = 0; round < kRounds; ++round) {
    run_tile<false>(tile, kRows);
    asm volatile("" : : "r"(&tile) : "memory");
  }
  return uint64_t{kRounds} * kRows * kDepth * kWidth;
}
