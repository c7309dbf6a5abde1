// Outlier extraction, which lets 32 int8 multiply-adds take 2.5 instructions instead of 4.
//
// vpmaddubsw multiplies unsigned weights by signed inputs and adds adjacent products in int16. Four such results are
// accumulated in int16 before they are widened, so an int16 lane sums half of a run of 16 inputs: the first two of
// every four inputs, or the last two (see Matrix::input_limits). The result is exact if
//
//   the sum of each input pair has a magnitude of at most 128, since 255 * 128 does not saturate, and
//   the half run's L2 norm times the largest such norm of the weights is below 2^15 (the Cauchy-Schwarz bound).
//
// Rotated inputs nearly always meet both bounds. The 1 to 2% that do not are outliers: they are zeroed in the tile's
// input and multiplied individually.

// Reduces each int16 lane of `pairs` with the other three lanes of its half run.
template <class Add>
EDGEINFER_INLINE __m128i reduce_half_run(__m128i pairs, Add add) {
  pairs = add(pairs, _mm_shuffle_epi32(pairs, 0b01001110));
  return add(pairs, _mm_shuffle_epi32(pairs, 0b10110001));
}

// Stores a run and its initial sum. Returns one lane per input pair, which is 0 if the pair and its half run are within
// bounds.
EDGEINFER_INLINE __m128i write_run(__m128i run, const uint16_t* limits, int8_t* to, int32_t* start) {
  const __m128i magnitudes = _mm_abs_epi8(run), pairs = _mm_maddubs_epi16(_mm_set1_epi8(1), run);
  const __m128i sums = reduce_half_run(pairs, [](__m128i a, __m128i b) { return _mm_add_epi16(a, b); });
  const __m128i squares = reduce_half_run(_mm_maddubs_epi16(magnitudes, magnitudes),
                                          [](__m128i a, __m128i b) { return _mm_adds_epu16(a, b); });
  store(to, run);
  *start = _mm_cvtsi128_si32(_mm_mullo_epi16(sums, _mm_set1_epi16(-kLayout.xor_mask_i8)));
  return _mm_subs_epu16(squares, _mm_set1_epi32(load<int32_t>(limits))) |
         _mm_subs_epu16(_mm_abs_epi16(pairs), _mm_set1_epi16(128));
}

void extract_outliers(const std::vector<uint16_t>& run_limits, const QuantizedInputs& quantized, int row) {
  const uint16_t* limits = run_limits.data();
  const int8_t* codes = quantized.codes[row];
  int8_t* inliers = quantized.inliers[row];
  int32_t* starts = quantized.run_starts[row];
  auto write_checked_run = [=](__m128i run, size_t run_index) {
    return write_run(run, limits + 2 * run_index, inliers + run_index * kInt16Run, starts + run_index);
  };

  // Branchless, because one run in five violates a bound and a branch would often be mispredicted.
  uint16_t violating_runs[kMaxDepth / kInt16Run];
  int violation_count = 0;
  for (size_t run_index = 0, runs = run_limits.size() / 2; run_index < runs; ++run_index) {
    const __m128i excess = write_checked_run(load<__m128i>(codes + run_index * kInt16Run), run_index);
    violating_runs[violation_count] = run_index;
    violation_count += !_mm_testz_si128(excess, excess);
  }

  const Strided<QuantizedInputs::Outlier> outliers = quantized.outliers.from(0, row);
  const __m128i byte_indices = _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  int count = 0, sum = 0;
  for (const uint32_t run_index : std::span(violating_runs, violation_count)) {
    const int8_t* inputs = codes + run_index * kInt16Run;
    __m128i run = load<__m128i>(inputs), excess = write_checked_run(run, run_index);
    do {
      // Extracts the largest input among the violating pairs.
      const __m128i magnitudes = _mm_abs_epi8(run), larger = _mm_max_epu8(magnitudes, _mm_slli_epi16(magnitudes, 8));
      const __m128i ranks = ~larger | _mm_cmpeq_epi16(excess, _mm_setzero_si128());
      const uint32_t second = 2 * _mm_extract_epi16(_mm_minpos_epu16(ranks), 1) + 1;
      const uint32_t index = second - (~_mm_movemask_epi8(_mm_cmpeq_epi8(larger, magnitudes)) >> second & 1);
      *outliers[count++] = {(run_index * kInt16Run + index) / 4,
                            uint32_t{static_cast<uint8_t>(inputs[index])} << index % 4 * 8};
      sum += inputs[index];
      run = _mm_andnot_si128(_mm_cmpeq_epi8(byte_indices, _mm_set1_epi8(index)), run);
      excess = write_checked_run(run, run_index);
    } while (!_mm_testz_si128(excess, excess));
  }
  quantized.info[row].outlier_count = count;
  quantized.info[row].outlier_sum = sum;
}

// Adds the products of each row's outliers to the tile's sums.
__attribute__((noinline)) inline void add_outlier_products(const Tile& tile, int rows) {
  const uint32_t first = tile.outliers.first_input / 4, end = first + tile.groups * (kGroup / 4);
  const uint8_t* strips[kStrips];
  for (int i = 0; i < kStrips; ++i) strips[i] = tile.weights + i * tile.strip_stride - first * kLineBytes;
  for (int row = 0; row < rows; ++row) {
    Strided<QuantizedInputs::Outlier> list = tile.outliers.lists.from(0, row);
    const QuantizedInputs::Outlier* const last = list[tile.outliers.infos[row].outlier_count];
    while (list.data != last && list.data->quad < first) list = list.from(1);
    Accumulators<1, 2 * kStrips> sums(tile.sums + row * kPanel);
    for (; list.data != last && list.data->quad < end; list = list.from(1)) {
      const __m256i input = (__m256i)broadcast(&list.data->codes);
      const size_t line = size_t{list.data->quad} * kLineBytes;
      EDGEINFER_UNROLL for (int v = 0; v < 2 * kStrips; ++v) {
        const __m256i weights = load<__m256i>(strips[v / 2] + line + v % 2 * kVectorBytes);
        sums.at[0][v] = dot(sums.at[0][v], (U32)_mm256_maddubs_epi16(weights, input), kPairOfOnes);
      }
    }
    sums.store_to(tile.sums + row * kPanel);
  }
}
