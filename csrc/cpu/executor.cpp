// The CPU executor's workspace, cache blocks, main loop and tokenwise stages.
#include "cpu/executor.h"

#include <chrono>

namespace edgeinfer {

CpuExecutor::CpuExecutor(Program program, const KernelSet& kernels, std::shared_ptr<Pool> pool, int max_batch_tokens,
                         KVCacheDtype kv_cache_dtype)
    : Executor(std::move(program), max_batch_tokens),
      kernels_(kernels),
      pool_(std::move(pool)),
      kv_cache_dtype_(kv_cache_dtype),
      plan_(program_),
      max_chunk_tokens_(std::min(max_batch_tokens, plan_.max_chunk_tokens)),
      prefetcher_(program_, plan_, *pool_),
      cache_offsets_(program_.size()),
      span_attender_(kernels, *pool_, kv_cache_dtype == KVCacheDtype::kFloat32) {
  allocate_workspace();
  allocate_cache();
}

void CpuExecutor::allocate_workspace() {
  size_t depth = 0, partial_floats = 0, delta_floats = 0;
  for (Value value = 0; value < program_.size(); ++value) {
    if (auto* linear = std::get_if<Linear>(&program_.op(value)); linear && is_quantized(linear->weight->format())) {
      require(linear->weight->layout() == kernels_.layout, "a matrix was packed for another kernel set");
      depth = std::max<size_t>(depth, linear->weight->depth());
    } else if (auto* attention = std::get_if<Attention>(&program_.op(value))) {
      require(program_.width(attention->q) / program_.width(attention->k) <= kMaxQueries, "Attention: more than ",
              kMaxQueries, " query heads share a KV head");
      partial_floats = std::max<size_t>(partial_floats, get_head_layout(*attention).partial_floats());
    } else if (auto* rule = std::get_if<DeltaRule>(&program_.op(value))) {
      delta_floats = std::max(delta_floats, DeltaLayout(program_, *rule).scratch_floats());
    }
  }
  const size_t token_count = max_chunk_tokens_;
  const size_t input_row_count = 2 * token_count;
  scratch_.resize(pool_->total_threads());
  size_t offset = 0;
  auto assign_region = [&]<class T>(T*& pointer, size_t count) {
    if (workspace_.data()) pointer = reinterpret_cast<T*>(workspace_.data() + offset);
    offset += round_up(count * sizeof(T), kCacheLine);
  };
  auto assign_regions = [&] {
    assign_region(batch_arena_, max_batch_tokens_ * plan_.batch_floats_per_token);
    assign_region(chunk_arena_, token_count * plan_.chunk_floats_per_token);
    for (Scratch& scratch : scratch_) {
      assign_region(scratch.values, plan_.thread_floats);
      assign_region(scratch.rotated, depth);
      assign_region(scratch.gate, token_count * kPanel);
      assign_region(scratch.attention, 3 * kMaxQueries * partial_floats);
      assign_region(scratch.delta_rule, delta_floats);
      assign_region(scratch.sums, input_row_count * kPanel);
      assign_region(scratch.unpacked_weights, kPanel * kDepthBlock);
    }
    assign_region(quantized_inputs_.info, input_row_count);
    assign_region(quantized_inputs_.codes.data,
                  input_row_count * QuantizedInputs::get_row_bytes(depth, kernels_.layout.extracts_outliers));
    // Sized for the worst case, in which every input is an outlier. Normally only the first pages are committed.
    if (kernels_.layout.extracts_outliers)
      assign_region(quantized_inputs_.outliers.data, (input_row_count | 1) * depth);
  };
  assign_regions();  // the first call only computes the total size
  workspace_ = Buffer(offset);
  offset = 0;
  assign_regions();
  input_row_offsets_.resize(max_batch_tokens_ + 1);
  runs_.reserve(token_count);
}

void CpuExecutor::allocate_cache() {
  for (const CacheSpec& spec : program_.cache_groups()) storages_.emplace_back(spec.is_paged());
  for (Value value = 0; value < program_.size(); ++value) {
    if (!has_category<MixingOp>(program_.op(value))) continue;
    auto add_region = [&](size_t word_count) {
      cache_offsets_[value] = storages_.at(program_.cache_group(value)).add_region(word_count);
    };
    const Overload add_op = {
        [&](const Attention& o) {
          add_region(static_cast<size_t>(program_.width(o.k) / o.head_size) * get_head_layout(o).words());
        },
        [&](const SpanAttention&) {},  // it has no cache
        [&](const DeltaRule& o) { add_region(DeltaLayout(program_, o).floats()); },
    };
    dispatch<MixingOp>(program_.op(value), add_op);
  }

  // Page faults can add 10% to a short prompt, so the first pages are committed now. The limit covers all groups.
  constexpr size_t kPrefaultBytes = 16 << 20, kPrefaultPages = 8;
  size_t page_bytes = 0;
  for (const BlockStorage& storage : storages_) page_bytes += storage.is_paged() ? storage.block_bytes() : 0;
  for (BlockStorage& storage : storages_) {
    if (storage.is_paged()) storage.prefault_blocks(std::min(kPrefaultBytes / page_bytes, kPrefaultPages));
  }
}

Profile CpuExecutor::get_profile() {
  const Pool::Lease lease(*pool_);
  return {{{"tokenwise", stage_seconds_[0]}, {"matmul", stage_seconds_[1]}, {"mixing", stage_seconds_[2]}}};
}

size_t CpuExecutor::get_block_bytes(int group) const {
  check_group(group);
  return storages_[group].block_bytes();
}

void CpuExecutor::reserve_blocks(int group, int count) {
  const Pool::Lease lease(*pool_);  // a running batch reads the list of blocks
  check_reservation(group, count);
  storages_[group].reserve_blocks(count);
  record_reservation(group, count);
}

uint32_t* CpuExecutor::get_block(int group, int block_id) const {
  check_block(group, block_id);
  return storages_[group].blocks()[block_id];
}

void CpuExecutor::read_block(int group, int block_id, uint8_t* data) {
  const Pool::Lease lease(*pool_);
  std::memcpy(data, get_block(group, block_id), get_block_bytes(group));
}

void CpuExecutor::write_block(int group, int block_id, const uint8_t* data, int position) {
  const Pool::Lease lease(*pool_);
  std::memcpy(get_block(group, block_id), data, get_block_bytes(group));
  record_write(group, block_id, position);
}

void CpuExecutor::copy_block(int group, int source_id, int target_id, int position) {
  constexpr size_t kTaskBytes = 256 << 10;
  const Pool::Lease lease(*pool_);
  const auto* source = reinterpret_cast<const uint8_t*>(get_block(group, source_id));
  auto* target = reinterpret_cast<uint8_t*>(get_block(group, target_id));
  const size_t block_bytes = get_block_bytes(group);
  pool_->run(ceil_div(block_bytes, kTaskBytes), [&](size_t task, int) {
    const size_t offset = task * kTaskBytes;
    std::memmove(target + offset, source + offset, std::min(kTaskBytes, block_bytes - offset));
  });
  record_write(group, target_id, position);
}

bool CpuExecutor::run(const Batch& batch, const std::function<void()>& poll) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kPollInterval = std::chrono::milliseconds(100);
  const Pool::Lease lease(*pool_);
  begin_batch(batch, plan_.all_tokens);
  for (const StateRuns::Run& run : state_runs_.runs()) {
    if (run.resets_state) std::memset(get_block(recurrent_group_, run.state), 0, get_block_bytes(recurrent_group_));
  }
  batch_ = &batch;
  pending_accelerator_stage_ = nullptr;
  ran_on_accelerator_ = false;

  Clock::time_point last_update = Clock::now();
  Clock::time_point last_poll = last_update;
  auto poll_if_due = [&] {
    const Clock::time_point now = Clock::now();
    stage_seconds_[plan_.stages[stage_index_].index()] += std::chrono::duration<double>(now - last_update).count();
    last_update = now;
    if (now - last_poll > kPollInterval) {
      poll();
      last_poll = now;
    }
  };
  poll_if_due_ = std::ref(poll_if_due);
  for (const Pass& pass : plan_.passes) {
    const int chunk_count = pass.is_chunked ? ceil_div(batch.token_count, max_chunk_tokens_) : 1;
    for (int chunk_index = 0; chunk_index < chunk_count; ++chunk_index) {
      begin_chunk(Span{0, batch.token_count}.part(chunk_index, chunk_count));
      for (stage_index_ = pass.begin; stage_index_ < pass.end; ++stage_index_) {
        prefetcher_.prefetch_next_stages(stage_index_, *pool_);
        std::visit([this](const auto& stage) { run(stage); }, plan_.stages[stage_index_]);
        poll_if_due();
      }
    }
  }
  state_runs_.finish_batch(batch);

  for (Value output : program_.outputs()) {
    for (int token = get_first_token(false); token < batch.token_count; ++token) {
      if (!kernels_.all_finite(get_rows(output, token).data, program_.width(output))) return false;
    }
  }
  return true;
}

void CpuExecutor::begin_chunk(Span chunk) {
  chunk_ = chunk;
  input_row_offsets_[chunk.begin] = 0;
  for (int token = chunk.begin; token < chunk.end; ++token) {
    input_row_offsets_[token + 1] = input_row_offsets_[token] + (batch_->positions[token] == 0 ? 2 : 1);
  }
}

Rows CpuExecutor::get_rows(Value value, int token, int thread) const {
  if (value == kNoValue) return {};
  const BufferLocation& location = plan_.locations[value];
  switch (location.kind) {
    case BufferLocation::Kind::kInput:
      return Rows{const_cast<float*>(batch_->inputs[location.index]), location.stride}.from(token);
    case BufferLocation::Kind::kOutput:
      return Rows{batch_->outputs[location.index], location.stride}.from(token - get_first_token(false));
    case BufferLocation::Kind::kThread:
      return {scratch_[thread].values + location.index, 0};
    case BufferLocation::Kind::kChunk:
      return Rows{chunk_arena_ + location.index * max_chunk_tokens_, location.stride}.from(token - chunk_.begin);
    default:
      return Rows{batch_arena_ + location.index * max_batch_tokens_, location.stride}.from(token);
  }
}

void CpuExecutor::run(const TokenwiseStage& stage) {
  const TokenwiseStage::Item& last_item = stage.items.back();
  bool extracts_outliers = false;
  if (last_item.action == TokenwiseStage::Action::kQuantizeInput) {
    const Span quantized_tokens = get_chunk_tokens(last_item.all_tokens);
    const int input_row_count = input_row_offsets_[chunk_.end] - input_row_offsets_[quantized_tokens.begin];
    const auto& next_stage = std::get<LinearStage>(plan_.stages[stage_index_ + 1]);
    extracts_outliers = QuantizedInputs::should_extract_outliers(input_row_count) && collect_input_limits(next_stage);
    quantized_inputs_.set_layout(op<Linear>(last_item.op).weight->depth(), extracts_outliers);
    quantized_inputs_.outliers.stride = input_row_offsets_[chunk_.end] | 1;
    begin_accelerator_stage(quantized_tokens);
  }
  const Span tokens = get_chunk_tokens(std::ranges::any_of(stage.items, &TokenwiseStage::Item::all_tokens));
  // The cached keys of 16 consecutive positions share a cache line, so one thread should write them.
  const int tokens_per_task = std::clamp(tokens.size() / pool_->threads(), 1, 16);
  pool_->run(ceil_div(tokens.size(), tokens_per_task), [&](int task, int thread) {
    const int begin = tokens.begin + task * tokens_per_task;
    const int end = std::min(tokens.end, begin + tokens_per_task);
    for (int token = begin; token < end; ++token) {
      for (const TokenwiseStage::Item& item : stage.items) {
        if (token < get_first_token(item.all_tokens)) continue;
        if (item.action == TokenwiseStage::Action::kCompute) {
          compute_token(item.op, token, thread);
        } else if (item.action == TokenwiseStage::Action::kWriteCache) {
          write_kv_cache(item.op, token, thread);
        } else {
          quantize_token(item, token, thread, extracts_outliers);
        }
      }
    }
  });
}

void CpuExecutor::quantize_token(const TokenwiseStage::Item& item, int token, int thread,
                                 bool extracts_outliers) const {
  const Linear& linear = op<Linear>(item.op);
  const Span input_rows = {input_row_offsets_[token], input_row_offsets_[token + 1]};
  kernels_.quantize_input(linear.weight->input_transform(), get_rows(linear.x, token, thread).data, quantized_inputs_,
                          input_rows.begin, input_rows.size(), item.for_int4, scratch_[thread].rotated);
  for (int input_row = input_rows.begin; input_row < input_rows.end; ++input_row) {
    if (extracts_outliers) kernels_.extract_outliers(input_limits_, quantized_inputs_, input_row);
    if (pending_accelerator_stage_)
      pending_accelerator_stage_->set_input(input_row - first_accelerator_row_, quantized_inputs_.codes[input_row]);
  }
}

void CpuExecutor::compute_token(Value value, int token, int thread) const {
  auto get_data = [&](Value operand) { return get_rows(operand, token, thread).data; };
  const int width = program_.width(value);
  float* y = get_data(value);
  const Overload kernels = {
      [&](const Norm& o) { kernels_.norm(o, get_data(o.x), width, y); },
      [&](const Rope& o) {
        kernels_.rope(get_data(o.x), width, o.head_size, get_data(o.cos), get_data(o.sin), program_.width(o.cos), y);
      },
      [&](const Activate& o) { kernels_.activate(o.function, get_data(o.x), get_data(o.factor), width, y); },
      [&](const Add& o) { kernels_.add(get_data(o.x), get_data(o.y), width, y); },
  };
  dispatch<TokenwiseOp>(program_.op(value), kernels);
}

void CpuExecutor::run(const MixingStage& stage) {
  dispatch<MixingOp>(program_.op(stage.op), [&](const auto& typed) { run_op(typed, stage.op); });
}

}  // namespace edgeinfer
