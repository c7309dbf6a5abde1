// The register tile of attention over an int8 KV cache, built on the dot product that neon_tiles.h describes.

// The sums of R rows of int8 times V vectors of table columns. A table word holds four int8 elements of one column.
template <int R, int V>
struct ByteTile {
  static constexpr int kStepElements = 8, kElementBytes = 1;

  ByteSum sums[R][V] = {};

  // load_table(row, v) returns vector v of a table row. Each step uses two table rows.
  template <class Table>
  EDGEINFER_INLINE void accumulate(Strided<const int8_t> rows, int step_count, const Table& load_table) {
    for (size_t step = 0; step < static_cast<size_t>(step_count); ++step) {
      Quads columns[V];
      EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
        columns[v] = {(int8x16_t)load_table(2 * step, v), (int8x16_t)load_table(2 * step + 1, v)};
      }
      EDGEINFER_UNROLL for (int r = 0; r < R; ++r) {
        const Octet octet = load_octet(rows[r] + kStepElements * step);
        EDGEINFER_UNROLL for (int v = 0; v < V; ++v) {
          sums[r][v] = dot(sums[r][v], columns[v].first, columns[v].second, octet);
        }
        EDGEINFER_UNROLL for (int v = 0; v < V; ++v) pin_accumulator(sums[r][v]);
      }
    }
  }

  EDGEINFER_INLINE I32 get_sum(int r, int v) const { return (I32)reduce_pairs(sums[r][v]); }
};
