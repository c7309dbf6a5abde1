// The AVX2 matmul tiles. Each processes a whole panel, and accumulates in int16 for as long as that is exact.

// A group is summed in two int16 halves. Unsigned codes have a zero point of 8, and each half starts from half of the
// zero-point correction, so its final magnitude is at most 16 * 15 * 127.
EDGEINFER_INLINE int32_t get_group_start(uint32_t sum) { return (sum * -4 & 0xffff) * 0x00010001; }

// Returns one group's scales for a strip, in both 128-bit halves.
EDGEINFER_INLINE U32 load_scale_bytes(const uint8_t* indices, int half, const GroupScales& table) {
  static constexpr uint32_t kShifts[] = {0, 4};
  const __m256i both = _mm256_broadcastsi128_si256(load<__m128i>(indices));
  const U32 nibbles = (U32)_mm256_srlv_epi32(both, (__m256i)broadcast(kShifts + half)) & 0x0f0f0f0f;
  return (U32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(&table)), (__m256i)nibbles);
}

// Returns the scales of vector v's outputs, each as two int16.
EDGEINFER_INLINE U32 expand_scales(U32 bytes, int v) {
  const U32 byte_indices = (U32{0, 1, 2, 3, 4, 5, 6, 7} + v * kLanes) * 0x01010101;
  return (U32)((I16)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)byte_indices) >> 8);
}

// Accumulates the four inputs at `row + at + kOffset` times four unsigned codes of each output. This is inline assembly
// because the largest tile needs every register, and GCC uses some for copies and addresses.
template <int kOffset>
EDGEINFER_INLINE void dot_quad(U32 (&sums)[2], const U32 (&weights)[2], const int8_t* row, size_t at) {
  U32 first = sums[0], second = sums[1], inputs, product;
  asm volatile(
      "vpbroadcastd %c[offset](%[row], %[at]), %[inputs]\n\t"
      "vpmaddubsw %[inputs], %[left], %[product]\n\t"
      "vpmaddubsw %[inputs], %[right], %[inputs]\n\t"
      "vpaddw %[product], %[first], %[first]\n\t"
      "vpaddw %[inputs], %[second], %[second]"
      : [first] "+x"(first), [second] "+x"(second), [inputs] "=&x"(inputs), [product] "=&x"(product)
      : [left] "x"(weights[0]), [right] "x"(weights[1]), [row] "r"(row), [at] "r"(at), [offset] "i"(kOffset));
  sums[0] = first;
  sums[1] = second;
}

template <int kOffset>
EDGEINFER_INLINE U32 broadcast(const int8_t* row, size_t at) {
  U32 v;
  asm volatile("vpbroadcastd %c3(%1, %2), %0" : "=x"(v) : "r"(row), "r"(at), "i"(kOffset));
  return v;
}

constexpr U32 kLowNibbles = U32{} + 0x0f0f0f0f;

// Masking before the shift lets the load fuse into the AND.
template <bool kHigh>
EDGEINFER_INLINE U32 load_nibbles(const uint8_t* from, U32 mask) {
  const auto& bytes = *reinterpret_cast<const uint8_t (*)[kVectorBytes]>(from);
  U32 v;
  if constexpr (kHigh) {
    asm volatile("vpandn %2, %1, %0; vpsrld $4, %0, %0" : "=x"(v) : "x"(mask), "m"(bytes));
  } else {
    asm volatile("vpand %2, %1, %0" : "=x"(v) : "x"(mask), "m"(bytes));
  }
  return v;
}

// Calls body(std::integral_constant<int, i>) for each i below kCount.
template <int kCount, class Body>
EDGEINFER_INLINE void unroll_loop(const Body& body) {
  if constexpr (kCount > 1) unroll_loop<kCount - 1>(body);
  body(std::integral_constant<int, kCount - 1>{});
}

// Multiplies one group of inputs by one strip.
template <int R, int kPrefetchLines, bool kNibbles>
EDGEINFER_INLINE void multiply_group(const Tile& tile, const int8_t* const (&rows)[R], size_t strip, size_t group) {
  constexpr int kRuns = kNibbles ? 1 : kGroup / kInt16Run, kQuads = kGroup / 4 / kRuns;
  prefetch<kPrefetchLines>(tile.prefetch_address + strip * tile.prefetch_stride + group * tile.prefetch_step);
  const uint8_t* const strip_weights = tile.weights + strip * tile.strip_stride;
  const uint8_t* const indices = strip_weights + group / 2 * kLayout.strip * (kBlock / 2 + 1);
  const uint8_t* const from = kNibbles ? indices + kLayout.strip + group % 2 * (kGroup / 8 * kLineBytes)
                                       : strip_weights + group * (kGroup / 4 * kLineBytes);
  const size_t starts = reinterpret_cast<int8_t*>(tile.group_starts.data + group * kRuns) - tile.inputs.data;
  int32_t* totals = tile.sums + strip * kLayout.strip;
  unroll_loop<kRuns>([&](auto run) __attribute__((always_inline)) {
    U32 sums[R][2], mask = kLowNibbles;
    EDGEINFER_UNROLL for (int r = 0; r < R; ++r) sums[r][0] = sums[r][1] = broadcast<run * 4>(rows[r], starts);
    unroll_loop<kQuads>([&](auto step) __attribute__((always_inline)) {
      constexpr int quad = decltype(run)::value * kQuads + step;
      const uint8_t* line = from + (kNibbles ? quad / 2 : quad) * kLineBytes;
      U32 codes[2];
      if (kNibbles && R > 5) mask = static_cast<const volatile U32&>(kLowNibbles);  // reloaded: no register is free
      EDGEINFER_UNROLL for (int v = 0; v < 2; ++v, line += kVectorBytes) {
        codes[v] = kNibbles ? load_nibbles<quad % 2>(line, mask) : load<U32>(line);
      }
      EDGEINFER_UNROLL for (int r = 0; r < R; ++r) dot_quad<4 * quad>(sums[r], codes, rows[r], group * kGroup);
    });
    asm volatile("" : "+r"(totals));  // stops GCC from also keeping the totals on the stack
    const U32 strip_scales = kNibbles ? load_scale_bytes(indices, group % 2, *tile.scales) : U32{};
    EDGEINFER_UNROLL for (int v = 0; v < 2; ++v) {
      const U32 scales = kNibbles ? expand_scales(strip_scales, v) : kPairOfOnes;
      EDGEINFER_UNROLL for (int r = 0; r < R; ++r) {
        int32_t* total = totals + r * kPanel + v * kLanes;
        store(total, dot(load<U32>(total), sums[r][v], scales));
      }
    }
  });
}

// DRAM is fastest when the strips are interleaved, and the caches when they are read one after another.
template <int R, int kPrefetchLines, bool kNibbles>
EDGEINFER_INLINE void multiply_streams(const Tile tile) {
  for (int r = 0; r < R && !tile.accumulate; ++r)
    Accumulators<1, 2 * kStrips>(nullptr).store_to(tile.sums + r * kPanel);
  asm volatile("" : : : "memory");  // the assembly does not declare that it reads the inputs
  const int8_t* rows[R];
  EDGEINFER_UNROLL for (int r = 0; r < R; ++r) rows[r] = tile.inputs[r];
  const size_t groups = tile.groups;
  if (tile.is_only_tile) {
    for (size_t group = 0; group < groups; ++group) {
      EDGEINFER_PRAGMA(GCC unroll 1)
      for (size_t strip = 0; strip < kStrips; ++strip)
        multiply_group<R, kPrefetchLines, kNibbles>(tile, rows, strip, group);
    }
  } else {
    EDGEINFER_PRAGMA(GCC unroll 1) for (size_t strip = 0; strip < kStrips; ++strip) {
      for (size_t group = 0; group < groups; ++group)
        multiply_group<R, kPrefetchLines, kNibbles>(tile, rows, strip, group);
    }
  }
}

template <int R, int kPrefetchLines>
__attribute__((noinline)) void multiply_tile_i4(const Tile& tile) {
  multiply_streams<R, kPrefetchLines, true>(tile);
}

template <int R, int kPrefetchLines>
__attribute__((noinline)) void multiply_tile_inliers(const Tile& tile) {
  multiply_streams<R, kPrefetchLines, false>(tile);
  add_outlier_products(tile, R);
}

// The magnitude of a negative input is multiplied by the weight's complement, -weight - 1, and `correction` accumulates
// the difference. There is no software prefetch, which is slower here than the hardware prefetcher.
__attribute__((noinline)) void multiply_single_row(const Tile& tile) {
  Accumulators<1, 2 * kStrips> sums(nullptr);
  const uint8_t* from = tile.weights;
  const size_t strip_stride = tile.strip_stride;
  U32 correction = {};
  for (const int8_t *at = tile.inputs.data, *end = at + tile.groups * kGroup; at < end; at += 4, from += kLineBytes) {
    const I8 inputs = (I8)broadcast(at), negative = inputs < 0;
    const __m256i magnitudes = _mm256_abs_epi8((__m256i)inputs), xor_masks = (__m256i)pin_register(negative ^ -128);
    auto add = [&](U32& sum, __m256i weights) {
      sum = dot(sum, (U32)_mm256_maddubs_epi16(magnitudes, weights), kPairOfOnes);
    };
    EDGEINFER_UNROLL for (int v = 0; v < 2 * kStrips; ++v) {
      add(sums.at[0][v], xor_masks ^ load<__m256i>(from + v / 2 * strip_stride + v % 2 * kVectorBytes));
    }
    add(correction, (__m256i)negative);
  }
  EDGEINFER_UNROLL for (U32& sum : sums.at[0]) sum -= correction;
  sums.store_to(tile.sums);
}
