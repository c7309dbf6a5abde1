#include "rknpu/npu_stage.h"

namespace edgeinfer::rknpu {
namespace {

constexpr int kRowsPerChunk = kMaxRows - 1;  // leaves room for the checksum row

}  // namespace

NpuStage::NpuStage(std::shared_ptr<Npu> npu, const std::shared_ptr<const UploadedStage>& uploaded, bool owns_uploaded,
                   Pool& pool)
    : npu_(std::move(npu)),
      uploaded_(uploaded),
      owned_uploaded_(owns_uploaded ? uploaded : nullptr),
      partition_(uploaded->weights->partition),
      pool_(pool),
      checksum_inputs_(partition_.input_size()) {}

bool NpuStage::begin(int row_count) {
  retained_io_buffers_.reset();
  if (row_count > kMaxChunks * kRowsPerChunk) return false;
  const bool is_available =
      npu_->try_run([&] { retained_io_buffers_ = npu_->get_domain(uploaded_.lock()->domain).io_buffers(); });
  if (!is_available) return false;
  io_buffers_ = retained_io_buffers_.get();
  chunks_.clear();
  for (int first_row = 0; first_row < row_count; first_row += kRowsPerChunk) {
    const Span rows = {first_row, std::min(row_count, first_row + kRowsPerChunk)};
    chunks_.push_back({rows, *std::ranges::upper_bound(kRowBuckets, rows.size()), npu_->next_checksum_factor()});
    write_checksum_row(chunks_.size() - 1);
  }
  return true;
}

void NpuStage::set_input(int row, const int8_t* inputs) { write_row(row / kRowsPerChunk, row % kRowsPerChunk, inputs); }

void NpuStage::write_row(int chunk, int row_in_chunk, const int8_t* inputs) const {
  for (int k_slice = 0; k_slice < partition_.k_slice_count(); ++k_slice) {
    const Span slice = partition_.k_slices[k_slice];
    write_inputs(inputs + slice.begin, slice.size(), row_in_chunk, chunks_[chunk].m,
                 io_buffers_->get_input(k_slice, chunk)->data());
  }
}

void NpuStage::write_checksum_row(int chunk) {
  const int8_t* signs = get_checksum_row();
  const int8_t factor = chunks_[chunk].checksum_factor;
  std::transform(signs, signs + partition_.input_size(), checksum_inputs_.begin(),
                 [factor](int8_t sign) { return sign * factor; });
  write_row(chunk, chunks_[chunk].rows.size(), checksum_inputs_.data());
}

// A shard's chunks are consecutive jobs on one core.
std::vector<MatmulJob> NpuStage::build_jobs(const UploadedStage& uploaded) const {
  std::vector<MatmulJob> jobs;
  jobs.reserve(partition_.shard_count() * chunks_.size());
  for (int shard = 0; shard < partition_.shard_count(); ++shard) {
    for (int chunk = 0; chunk < std::ssize(chunks_); ++chunk) {
      jobs.push_back({
          .context = uploaded.contexts[shard],
          .m = chunks_[chunk].m,
          .a = io_buffers_->get_input(shard % partition_.k_slice_count(), chunk),
          .b = uploaded.weights->shards[shard],
          .c = io_buffers_->outputs[jobs.size() % kOutputBufferCount],
      });
    }
  }
  return jobs;
}

const int32_t* NpuStage::get_shard_sums(int shard, int chunk) const {
  return io_buffers_->outputs[(shard * chunks_.size() + chunk) % kOutputBufferCount]->data<int32_t>();
}

int32_t* NpuStage::get_accumulator(int chunk) const {
  const int n = partition_.get_shard_shape(pending_shards_.begin).n;
  return &npu_->accumulator_[static_cast<size_t>(chunk) * kMaxRows * n];
}

bool NpuStage::run(const std::function<void(Span)>& on_tasks_ready) {
  const std::shared_ptr<const IoBuffers> retained_until_return = std::move(retained_io_buffers_);
  return npu_->try_run([&] {
    const std::shared_ptr<const UploadedStage> uploaded = uploaded_.lock();
    const int chunk_count = chunks_.size();
    expected_checksums_ = uploaded->weights->expected_checksums.data();
    pending_shards_ = {0, 0};
    has_wrong_checksum_ = false;
    npu_->workers_->run(build_jobs(*uploaded), kOutputBufferCount, [&](int completed_job_count) {
      return consume_shards(completed_job_count / chunk_count, on_tasks_ready) * chunk_count;
    });
  });
}

// Finishes the n-blocks that are complete. Returns the number of shards whose output buffers may be reused.
int NpuStage::consume_shards(int completed_shard_count, const std::function<void(Span)>& on_tasks_ready) {
  const int slice_count = partition_.k_slice_count();
  for (int n_block = pending_shards_.begin / slice_count; n_block < completed_shard_count / slice_count; ++n_block) {
    pending_shards_.end = (n_block + 1) * slice_count;
    on_tasks_ready(partition_.n_blocks[n_block].tasks);
    if (has_wrong_checksum_) {
      throw NpuError("the NPU returned a wrong result for a matmul of " +
                     partition_.get_shard_shape(pending_shards_.begin, chunks_[0].m).to_string());
    }
    pending_shards_.begin = pending_shards_.end;
  }
  pending_shards_.end = completed_shard_count;

  // An n-block of several rounds is summed round by round, which shortens the CPU's work after the NPU's last round.
  // That also frees the output buffers if the n-block does not fit their ring.
  const int core_count = npu_->chip().core_count;
  const bool should_accumulate = slice_count >= 2 * core_count || slice_count * chunks_.size() > kOutputBufferCount;
  if (should_accumulate && pending_shards_.size() >= core_count) accumulate_pending_shards();
  return pending_shards_.begin;
}

void NpuStage::accumulate_pending_shards() {
  const int n = partition_.get_shard_shape(pending_shards_.begin).n;
  const size_t accumulator_size = chunks_.size() * kMaxRows * n;
  if (npu_->accumulator_.size() < accumulator_size) npu_->accumulator_.resize(accumulator_size);
  pool_.run(n / kPanel, [&](int panel, int) {
    for (int chunk = 0; chunk < std::ssize(chunks_); ++chunk) {
      int32_t* accumulator = get_accumulator(chunk);
      const SumSources sources = get_sources(chunk);
      accumulate_sums(sources.span(), chunks_[chunk].m, panel, accumulator);
    }
  });
  pending_shards_.begin = pending_shards_.end;
}

NpuStage::SumSources NpuStage::get_sources(int chunk) const {
  SumSources sources;
  if (pending_shards_.begin % partition_.k_slice_count() != 0) sources.add(get_accumulator(chunk));
  for (int shard = pending_shards_.begin; shard < pending_shards_.end; ++shard) {
    sources.add(get_shard_sums(shard, chunk));
  }
  return sources;
}

void NpuStage::read_results(int task, bool is_factor, Span rows, int32_t* sums) const {
  const Partition::TaskLocation location = partition_.task_locations[task];
  const int panel = location.panel + is_factor;
  for (int index = rows.begin / kRowsPerChunk; index <= (rows.end - 1) / kRowsPerChunk; ++index) {
    const Chunk& chunk = chunks_[index];
    const SumSources sources = get_sources(index);
    const Span chunk_rows = {std::max(rows.begin - chunk.rows.begin, 0),
                             std::min(rows.end, chunk.rows.end) - chunk.rows.begin};
    read_sums(sources.span(), chunk.m, panel, chunk_rows, sums);
    sums += chunk_rows.size() * kPanel;
    // The executor reads a suffix of the rows, so it reaches the end of every chunk that it uses.
    if (chunk_rows.end < chunk.rows.size()) continue;

    int32_t actual[kPanel];
    read_sums(sources.span(), chunk.m, panel, {chunk_rows.end, chunk_rows.end + 1}, actual);
    const int32_t* expected = expected_checksums_ + partition_.n_blocks[location.n_block].first_output + panel * kPanel;
    int32_t mismatched_bits = 0;
    for (int i = 0; i < kPanel; ++i) mismatched_bits |= actual[i] ^ (expected[i] * chunk.checksum_factor);
    if (mismatched_bits) has_wrong_checksum_ = true;
  }
}

}  // namespace edgeinfer::rknpu
