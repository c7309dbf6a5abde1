#include "opencl/layout.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace edgeinfer::opencl {
namespace {

constexpr int kAlignWords = 32;  // a GPU's cache line
// Attention is split along the context while it has fewer groups than this for each compute unit, and its partial
// results stay small.
constexpr size_t kGroupsPerUnit = 2, kMaxPartialWords = 1 << 24;

// Returns `low` for NaN.
int clamp_to_int(float value, int low, int high) {
  return value >= high ? high : value > low ? static_cast<int>(value) : low;
}

}  // namespace

StepLayout::StepLayout(const Program& program, const Plan& plan, const Kernels& kernels, bool is_float_cache,
                       size_t compute_units)
    : program_(program),
      plan_(plan),
      kernels_(kernels),
      is_float_cache_(is_float_cache),
      compute_units_(compute_units) {
  for (Value value = 0; value < program.size(); ++value) {
    const Op& op = program.op(value);
    if (const BufferLocation& location = plan.locations[value];
        location.kind != BufferLocation::Kind::kInput && location.kind != BufferLocation::Kind::kOutput) {
      row_words_[location.kind] = std::max(row_words_[location.kind], location.index + location.stride);
    }
    if (auto* linear = std::get_if<Linear>(&op); linear && is_quantized(linear->weight->format())) {
      depth_ = std::max(depth_, linear->weight->depth());
    } else if (auto* rule = std::get_if<DeltaRule>(&op)) {
      conv_width_ = std::max(conv_width_, round_up(program.width(rule->x), CHUNK));
    } else if (std::holds_alternative<Attention>(op) || std::holds_alternative<SpanAttention>(op)) {
      const AttentionParams params(program, value);
      keys_[value] = {params.spans,     params.heads,  params.group,
                      params.head_size, params.window, plan.all_tokens[value]};
      representative_ops_[keys_[value]] = value;
    }
  }
}

void StepLayout::layout_batch(const Batch& batch, const std::vector<StateRuns::Run>& state_runs) {
  rows_ = batch.token_count, output_count_ = batch.output_count;
  words = span_cache_bytes = partial_words_ = 0;
  upload.clear(), inputs_.clear(), outputs_.clear();
  const size_t rows = rows_;
  for (size_t i = 0; i < batch.inputs.size(); ++i) {
    inputs_.push_back(append(batch.inputs[i], rows * program_.width(program_.inputs()[i])));
  }
  add_slots(batch);
  if (conv_width_) add_recurrent_tokens(state_runs);
  std::map<std::pair<Value, int>, KVRanges> kv_ranges;  // by spans and cache group
  for (const auto& [key, value] : representative_ops_) {
    const AttentionParams params(program_, value);
    const int cache_group = program_.cache_group(value);
    const std::pair source(params.spans, cache_group);
    if (!kv_ranges.contains(source)) {
      kv_ranges[source] = params.spans == kNoValue
                              ? make_causal_ranges(batch, cache_group)
                              : make_span_ranges(batch.inputs[plan_.locations[params.spans].index]);
    }
    const KVRanges& source_ranges = kv_ranges[source];
    span_cache_bytes = std::max(span_cache_bytes, source_ranges.pages * params.page_bytes(is_float_cache_));
    tilings_[key] = make_tiling(params, source_ranges, first_row(plan_.all_tokens[value]));
  }

  for (Value output : program_.outputs())
    outputs_.push_back(allocate_words(static_cast<size_t>(output_count_) * program_.width(output)));
  for (const auto& [kind, row_words] : row_words_) arenas_[kind] = allocate_words(rows * row_words);
  const size_t slots = slot(rows_) + kPaddingInputRows;
  scales_ = allocate_words(2 * slots), codes_ = allocate_words(slots * depth_ / 4);
  partials = allocate_words(partial_words_);
  conv_output = {allocate_words(rows * conv_width_), static_cast<unsigned>(conv_width_)};
}

View StepLayout::view(Value value) const {
  if (value == kNoValue) return {};
  const BufferLocation& location = plan_.locations[value];
  const unsigned index = location.index, stride = location.stride;
  if (location.kind == BufferLocation::Kind::kInput) return {inputs_[index], stride};
  if (location.kind == BufferLocation::Kind::kOutput) return {outputs_[index] - first_row(false) * stride, stride};
  return {arenas_.at(location.kind) + index * rows_, stride};
}

unsigned StepLayout::allocate_words(size_t count) {
  const size_t offset = round_up(words, kAlignWords);
  words = offset + count;
  if (words > UINT32_MAX)
    throw DeviceError("a step needs over 16 GiB on the device; use a smaller image or fewer rows", true);
  return offset;
}

template <class T>
unsigned StepLayout::append(const T* data, size_t count) {
  const unsigned offset = allocate_words(count * sizeof(T) / 4);
  upload.resize(words);
  if (count) std::memcpy(&upload[offset], data, count * sizeof(T));
  return offset;
}

void StepLayout::add_slots(const Batch& batch) {
  std::vector<int> row_slots, slot_rows;
  for (int row = 0; row < rows_; ++row) {
    const bool has_residual = batch.positions[row] == 0;
    if (has_residual && slot_rows.size() % 2) slot_rows.push_back(ABSENT);
    row_slots.push_back(slot_rows.size());
    slot_rows.push_back(row);
    if (has_residual) slot_rows.push_back(RESIDUAL);
  }
  row_slots.push_back(slot_rows.size());
  slot_rows.resize(slot_rows.size() + kPaddingInputRows, ABSENT);
  row_slots_ = append(row_slots.data(), row_slots.size());
  slot_rows_ = append(slot_rows.data(), slot_rows.size());
}

void StepLayout::add_recurrent_tokens(const std::vector<StateRuns::Run>& state_runs) {
  std::vector<RecurrentToken> all;
  std::vector<int> starts = {0};
  for (const StateRuns::Run& run : state_runs) {
    for (int i = 0; i < std::ssize(run.token_indices); ++i)
      all.push_back({run.token_indices[i], run.state, i, run.resets_state});
    starts.push_back(all.size());
  }
  tokens = append(all.data(), all.size());
  runs = append(starts.data(), starts.size());
}

StepLayout::KVRanges StepLayout::make_causal_ranges(const Batch& batch, int cache_group) {
  const BlockTable& block_table = batch.block_tables[cache_group];
  const unsigned table = append(block_table.block_ids.data(), block_table.block_ids.size());
  std::vector<KVRange> rows;
  for (int row = 0; row < rows_; ++row) {
    rows.push_back({table + batch.sequence_indices[row] * block_table.column_count, batch.positions[row], 0,
                    batch.positions[row] + 1});
  }
  return {append(rows.data(), rows.size()), 0, std::move(rows)};
}

// A token that shares no span with earlier ones starts a page, so that an image's result is independent of the batch.
StepLayout::KVRanges StepLayout::make_span_ranges(const float* spans) {
  std::vector<KVRange> rows(rows_);
  std::vector<int> max_ends(rows_);  // the end of the longest span that begins at a row
  for (int row = 0; row < rows_; ++row) {
    KVRange& range = rows[row];
    range.begin = clamp_to_int(spans[2 * row], 0, rows_ - 1);
    range.end = clamp_to_int(spans[2 * row + 1], range.begin + 1, rows_);
    max_ends[range.begin] = std::max(max_ends[range.begin], range.end);
  }
  int position = 0;
  for (int row = 0, joined_end = 0; row < rows_; ++row) {
    if (row >= joined_end && max_ends[row]) position = round_up(position, PAGE);
    joined_end = std::max(joined_end, max_ends[row]);
    rows[row].position = position++;
  }
  std::vector<int> pages(ceil_div(position, PAGE));
  std::iota(pages.begin(), pages.end(), 0);
  const unsigned table = append(pages.data(), pages.size());
  for (KVRange& range : rows)
    range = {table, range.position, rows[range.begin].position, rows[range.end - 1].position + 1};
  return {append(rows.data(), rows.size()), static_cast<int>(pages.size()), std::move(rows)};
}

StepLayout::Tiling StepLayout::make_tiling(const AttentionParams& params, const KVRanges& kv_ranges, int first) {
  const std::vector<KVRange>& rows = kv_ranges.rows;
  std::vector<int> starts;  // of the runs of rows that may share a tile
  int queries = 1;
  for (int row = first; row < rows_; ++row) {
    auto continues = [](const KVRange& previous, const KVRange& range) {
      return range.pages == previous.pages && range.begin == previous.begin &&
             (range.end == previous.end || range.end == previous.end + 1);
    };
    if (row == first || !continues(rows[row - 1], rows[row])) starts.push_back(row);
    queries = std::max(queries, (row + 1 - starts.back()) * params.group);
  }
  starts.push_back(rows_);
  const Kernels::AttentionVariant& variant = kernels_.select_attention(params.query_bytes(), queries);

  std::vector<QueryTile> tiles;
  int segments = 0;
  for (size_t run = 0; run + 1 < starts.size(); ++run) {
    const int end = starts[run + 1] * params.group;
    for (int query = starts[run] * params.group; query < end; query += queries) {
      tiles.push_back({query, std::min(queries, end - query)});
      const KVRange &first_range = rows[query / params.group],
                    &last_range = rows[(query + tiles.back().count - 1) / params.group];
      const int begin =
          params.window ? std::max(first_range.begin, first_range.end - params.window) : first_range.begin;
      segments = std::max(segments, ceil_div(last_range.end, PAGE) - begin / PAGE);
    }
  }
  std::ranges::reverse(tiles);  // a prompt's last rows take the longest
  const size_t partial_words = static_cast<size_t>(rows_ - first) * program_.width(params.q) / params.head_size *
                               segments * (CHUNK + params.depth());
  const bool splits = segments > 1 && tiles.size() * params.heads < kGroupsPerUnit * compute_units_ &&
                      partial_words <= kMaxPartialWords;
  if (splits) partial_words_ = std::max(partial_words_, partial_words);
  return {
      &variant, kv_ranges.offset, append(tiles.data(), tiles.size()), static_cast<int>(tiles.size()), queries, segments,
      splits};
}

}  // namespace edgeinfer::opencl
