// The executor's memory management and step loop.
#include "opencl/executor.h"

#include <algorithm>
#include <bit>

namespace edgeinfer::opencl {
namespace {

constexpr double kTimeSliceSeconds = 0.2;

bool is_float(KVCacheDtype dtype) { return dtype == KVCacheDtype::kFloat32; }

bool all_finite(const float* values, size_t count) {
  uint32_t carries = 0;  // an exponent of all ones carries into the sign
  for (size_t i = 0; i < count; ++i) carries |= (std::bit_cast<uint32_t>(values[i]) & 0x7fffffff) + 0x800000;
  return carries >> 31 == 0;
}

}  // namespace

// Locks the executor for one call. Another thread blocks; reentry from a signal handler throws.
class OpenClExecutor::CallGuard {
 public:
  explicit CallGuard(OpenClExecutor& executor) : executor_(executor) {
    require_not_forked();
    lock_ = std::unique_lock(executor.mutex_);
    require(!executor.in_call_, "the executor is already running a step");
    scope_.emplace(executor.queue_);
    executor.in_call_ = true;
  }
  ~CallGuard() { executor_.in_call_ = false; }

 private:
  OpenClExecutor& executor_;
  std::unique_lock<std::recursive_mutex> lock_;
  std::optional<Queue::Scope> scope_;
};

OpenClExecutor::OpenClExecutor(Program program, std::shared_ptr<Context> context,
                               const std::vector<std::shared_ptr<Weights>>& weights, std::string name,
                               int max_batch_tokens, KVCacheDtype kv_cache_dtype, bool timed)
    : Executor(std::move(program), max_batch_tokens),
      context_(std::move(context)),
      name_(std::move(name)),
      plan_(program_),
      kernels_(*context_, program_, is_float(kv_cache_dtype)),
      queue_(context_, timed),
      layout_(program_, plan_, kernels_, is_float(kv_cache_dtype), context_->device().compute_units) {
  for (const std::shared_ptr<Weights>& matrix : weights) {
    require(matrix && matrix->context == context_, "a matrix is on another device");
    weights_[matrix->metadata.get()] = matrix;
  }
  for (Value value = 0; value < program_.size(); ++value) {
    if (auto* linear = std::get_if<Linear>(&program_.op(value))) {
      require(weights_.contains(linear->weight.get()), "a matrix is not on the device");
    }
  }
  upload_constants();  // first, because make_delta_rule_job reads the constant offsets
  allocate_cache(is_float(kv_cache_dtype));
}

void OpenClExecutor::allocate_cache(bool is_float_cache) {
  for (const CacheSpec& spec : program_.cache_groups()) {
    cache_storage_.emplace_back(spec.is_paged() ? "the cache" : "the recurrent states");
  }
  for (Value value = 0; value < program_.size(); ++value) {
    if (!has_category<MixingOp>(program_.op(value))) continue;
    auto add_layer = [&](size_t bytes) { cache_storage_.at(program_.cache_group(value)).add(value, bytes); };
    const Overload add_op = {
        [&](const Attention&) {
          const AttentionParams params(program_, value);
          require(params.group <= 1 << 14, "a query group is too large");
          add_layer(params.page_bytes(is_float_cache));
        },
        [&](const SpanAttention&) {},  // it has no cache
        [&](const DeltaRule&) { add_layer(sizeof(float) * make_delta_rule_job(value).state_words); },
    };
    dispatch<MixingOp>(program_.op(value), add_op);
  }
}

// Uploads every vector attribute of every op, and the input transform of every matrix, as one buffer.
void OpenClExecutor::upload_constants() {
  std::vector<float> constants(BLOCK);
  // Each vector is padded with zeros to a multiple of BLOCK, which input quantization relies on.
  auto add_vector = [&](const char*, const std::vector<float>& vector) {
    if (vector.empty() || !constant_offsets_.emplace(&vector, constants.size()).second) return;
    require(constants.size() + vector.size() < INT32_MAX, "the program's vectors are too large");
    constants.insert(constants.end(), vector.begin(), vector.end());
    constants.resize(round_up(constants.size(), BLOCK));
  };
  auto add_input_transform = [&](const char* name, const std::shared_ptr<const Matrix>& weight) {
    add_vector(name, weight->input_transform().smoothing_scales);
    add_vector(name, weight->input_transform().center);
  };
  for (Value value = 0; value < program_.size(); ++value) {
    for_each_field_of_type<std::vector<float>>(program_.op(value), add_vector);
    for_each_field_of_type<std::shared_ptr<const Matrix>>(program_.op(value), add_input_transform);
  }
  const CallGuard call(*this);
  constants_ = Memory(context_, sizeof(float) * constants.size(), "the model's vectors");
  queue_.write(constants_, 0, constants_.bytes(), constants.data());
  queue_.wait();
}

size_t OpenClExecutor::get_block_bytes(int group) const {
  check_group(group);
  return cache_storage_[group].bytes();
}

void OpenClExecutor::reserve_blocks(int group, int count) {
  const CallGuard call(*this);
  check_reservation(group, count);
  cache_storage_[group].reserve(context_, queue_, count);
  record_reservation(group, count);
}

void OpenClExecutor::read_block(int group, int block_id, uint8_t* data) {
  const CallGuard call(*this);
  check_block(group, block_id);
  cache_storage_[group].read(queue_, block_id, data);
}

void OpenClExecutor::write_block(int group, int block_id, const uint8_t* data, int position) {
  const CallGuard call(*this);
  check_block(group, block_id);
  cache_storage_[group].write(queue_, block_id, data);
  record_write(group, block_id, position);
}

Profile OpenClExecutor::get_profile() {
  const CallGuard call(*this);
  return queue_.get_profile();
}

// Reallocation discards the contents.
void OpenClExecutor::ensure_capacity(Memory& memory, size_t bytes, const char* purpose) {
  if (bytes <= memory.bytes()) return;
  constexpr int kStepBytes = 1 << 18;  // so that a growing block table rarely reallocates
  memory = {};
  memory = Memory(context_, std::max(bytes, std::min(round_up(bytes, kStepBytes), context_->device().max_buffer_bytes)),
                  purpose);
}

bool OpenClExecutor::run(const Batch& batch, const std::function<void()>& poll) {
  const CallGuard call(*this);
  begin_batch(batch, plan_.all_tokens);
  layout_.layout_batch(batch, state_runs_.runs());
  ensure_capacity(arena_, 4 * layout_.words, "a step");
  ensure_capacity(span_cache_, layout_.span_cache_bytes, "an encoder's attention");
  rows_ = batch.token_count, poll_ = &poll, work_ = 0, time_slice_start_ = Clock::now();

  queue_.write(arena_, 0, 4 * layout_.upload.size(), layout_.upload.data());
  for (const Stage& stage : plan_.stages) std::visit([this](const auto& kind) { run(kind); }, stage);
  const std::vector<Value>& outputs = program_.outputs();
  auto floats = [&](size_t i) { return static_cast<size_t>(batch.output_count) * program_.width(outputs[i]); };
  for (size_t i = 0; i < outputs.size() && batch.output_count; ++i) {
    const View view = layout_.view(outputs[i]);
    const unsigned offset = view.offset + layout_.first_row(false) * view.stride;
    queue_.read(arena_, sizeof(float) * offset, sizeof(float) * floats(i), batch.outputs[i]);
  }
  queue_.wait();
  state_runs_.finish_batch(batch);

  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!all_finite(batch.outputs[i], floats(i))) return false;
  }
  return true;
}

// Called before each large launch. Calibrates the work per time slice from the slice that has just ended.
void OpenClExecutor::poll_if_due(double work) {
  if (work_ >= time_slice_work_) {
    queue_.wait();
    const double seconds = std::chrono::duration<double>(Clock::now() - time_slice_start_).count();
    time_slice_work_ = work_ * kTimeSliceSeconds / std::max(seconds, 1e-4);
    (*poll_)();
    work_ = 0, time_slice_start_ = Clock::now();
  }
  work_ += work;
}

}  // namespace edgeinfer::opencl
