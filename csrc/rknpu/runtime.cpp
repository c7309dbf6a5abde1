#include "rknpu/runtime.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <system_error>
#include <thread>

namespace edgeinfer::rknpu {
namespace {

constexpr char kInstallHint[] =
    "install librknnrt.so 2.1.0 or later from Rockchip's rknn-toolkit2, in /usr/lib or at "
    "EDGEINFER_RKNN_LIBRARY";

std::string format_status(const char* function_name, int status) {
  static const std::map<int, const char*> kStatusNames = {
      {-1, "failure"},     {-2, "timeout"},     {-3, "no device"},        {-4, "out of memory"},
      {-5, "bad request"}, {-7, "bad context"}, {-10, "driver mismatch"}, {-13, "wrong chip"}};
  std::string message = std::string("the NPU's ") + function_name + " returned " + std::to_string(status);
  if (kStatusNames.contains(status)) message += std::string(" (") + kStatusNames.at(status) + ")";
  return message;
}

void check_status(const char* function_name, int status) {
  if (status) throw NpuError(format_status(function_name, status));
}

// The library has no error code for running out of file descriptors, and a context needs several.
void throw_if_out_of_descriptors(const std::string& reason) {
  constexpr int kMinDescriptors = 8;
  if (DescriptorBudget().under_soft_limit >= kMinDescriptors) return;
  throw AllocationError(reason + ", with the process at its limit of open files",
                        "raise that, as with `ulimit -n 65536`");
}

bool has_layout(const abi::TensorAttributes& tensor, int32_t type, size_t size_bytes, std::initializer_list<int> dims) {
  return tensor.type == type && tensor.size_bytes == size_bytes && tensor.rank == dims.size() &&
         std::equal(dims.begin(), dims.end(), tensor.dims, std::equal_to<int64_t>());
}

// Creating a context sets the calling thread's nice value to -19, and threads inherit that from their creator. So the
// call is made on a thread that exits afterwards.
int call_on_temporary_thread(const std::function<int()>& function) {
  int status = 0;
  try {
    std::thread([&] { status = function(); }).join();
  } catch (const std::system_error&) {
    throw NpuError("cannot start a thread to create an NPU context",
                   "raise the system's thread limit, or use device=\"cpu\"");
  }
  return status;
}

}  // namespace

DescriptorBudget::DescriptorBudget() {
  constexpr rlim_t kMaxLimit = 1 << 20;  // also replaces RLIM_INFINITY
  rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  int64_t open_count = 0;
  if (DIR* directory = opendir("/proc/self/fd")) {
    while (readdir(directory)) ++open_count;
    closedir(directory);
  } else if (errno == EMFILE) {
    open_count = limit.rlim_cur;
  }
  under_soft_limit = std::min(limit.rlim_cur, kMaxLimit) - open_count;
  under_hard_limit = std::min(limit.rlim_max, kMaxLimit) - open_count;
}

bool DescriptorBudget::ensure_available(int64_t count) {
  const int64_t increase = std::min(count, under_hard_limit) - under_soft_limit;
  if (increase > 0) {
    rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur += increase;
    if (setrlimit(RLIMIT_NOFILE, &limit) == 0) under_soft_limit += increase;
  }
  return under_soft_limit >= count;
}

Runtime& Runtime::open(const std::string& library, const std::string& lock_path) {
  static std::mutex mutex;
  static auto& runtimes = *new std::map<std::string, Runtime*>;
  std::unique_lock registry_lock(mutex);
  Runtime*& runtime = runtimes[library];
  // A forked child can create a new runtime only if the parent had no live context at the fork.
  if (!runtime || (runtime->is_forked() && std::ranges::none_of(runtime->context_counts_, std::identity()))) {
    runtime = new Runtime(library);
  }
  Runtime& opened = *runtime;
  registry_lock.unlock();
  if (const Lock lock = opened.acquire_lock_unchecked()) opened.lock_path_ = lock_path;
  return opened;
}

Runtime::Runtime(const std::string& library) : process_id_(getpid()) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw NpuError(std::string("the NPU's library does not load: ") + dlerror(), kInstallHint);
  auto load_symbol = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (function) return;
    dlclose(handle);
    throw NpuError(library + " lacks " + name + ", so it is too old or not the NPU's library", kInstallHint);
  };
  // This symbol was added in 2.1.0. Older versions also have another MatmulInfo, without a domain.
  load_symbol(functions_.create_context, "rknn_matmul_create_dynamic_shape");
  load_symbol(functions_.select_shape, "rknn_matmul_set_dynamic_shape");
  load_symbol(functions_.destroy_context, "rknn_matmul_destroy");
  load_symbol(functions_.set_core_mask, "rknn_matmul_set_core_mask");
  load_symbol(functions_.bind_memory, "rknn_matmul_set_io_mem");
  load_symbol(functions_.run_matmul, "rknn_matmul_run");
  load_symbol(functions_.create_memory, "rknn_create_mem");
  load_symbol(functions_.destroy_memory, "rknn_destroy_mem");
  load_symbol(functions_.sync_memory, "rknn_mem_sync");
}

bool Runtime::is_forked() const { return getpid() != process_id_; }

Runtime::Lock Runtime::acquire_lock_unchecked() { return is_forked() ? Lock() : Lock(mutex_); }

Runtime::Lock Runtime::acquire_lock() {
  Lock lock = acquire_lock_unchecked();
  if (!lock) throw NpuError("the NPU was opened before this process forked", "start workers with spawn");
  if (has_abandoned_run()) throw NpuError("the NPU has still not finished a matmul that timed out");
  return lock;
}

void Runtime::remove_abandoned_run() {
  const Lock lock = acquire_lock_unchecked();
  if (--abandoned_run_count_ > 0) return;
  for (const auto& deleter : std::exchange(deferred_deleters_, {})) deleter();
}

void Runtime::free_or_defer(std::function<void()> deleter) {
  const Lock lock = acquire_lock_unchecked();
  if (!lock) return;  // in a forked child, the resource belongs to the parent
  if (has_abandoned_run()) {
    deferred_deleters_.push_back(std::move(deleter));
  } else {
    deleter();
  }
}

// Also updates the file lock. Processes can share domain 0, as all of Rockchip's tools do, so it takes a shared lock.
// Any other domain takes an exclusive lock, because using it concurrently with another process can panic the kernel.
void Runtime::update_context_count(int domain, int delta) {
  context_counts_[domain] += delta;
  const bool uses_other_domains = std::any_of(context_counts_.begin() + 1, context_counts_.end(), std::identity());
  const int required_mode = uses_other_domains ? LOCK_EX : context_counts_[0] ? LOCK_SH : 0;
  if (required_mode == file_lock_mode_) return;
  if (lock_descriptor_ < 0) lock_descriptor_ = ::open(lock_path_.c_str(), O_RDONLY | O_CLOEXEC);
  auto try_set_lock_mode = [&](int mode) {
    const bool would_block = flock(lock_descriptor_, (mode ? mode : LOCK_UN) | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!mode && lock_descriptor_ >= 0) close(std::exchange(lock_descriptor_, -1));
    return !would_block;
  };
  if (try_set_lock_mode(required_mode) || delta < 0) {
    file_lock_mode_ = required_mode;
    return;
  }
  context_counts_[domain] -= delta;
  try_set_lock_mode(file_lock_mode_);  // a failed flock conversion releases the previous lock
  throw NpuError("another process is using the NPU, and a model of over 2 GB needs exclusive access",
                 "stop that process, or use device=\"cpu\"");
}

Context::Context(Runtime& runtime, int domain, int k, int n, std::span<const int> row_counts)
    : runtime_(runtime), domain_(domain), attributes_(row_counts.size() * kOperandCount) {
  for (int m : row_counts) shapes_.push_back({m, k, n});
  abi::MatmulInfo info = {.m = row_counts.back(), .k = k, .n = n, .domain = domain};
  runtime.update_context_count(domain, 1);
  try {
    const int status = call_on_temporary_thread([&] {
      return runtime.functions_.create_context(&handle_, &info, shapes_.size(), shapes_.data(), attributes_.data());
    });
    if (status) {
      const std::string reason =
          format_status("rknn_matmul_create", status) + " for " + MatmulShape{row_counts.back(), k, n}.to_string();
      throw_if_out_of_descriptors(reason);
      throw AllocationError(reason, "check the driver and the memory with `edgeinfer doctor`, or use device=\"cpu\"");
    }
  } catch (...) {
    runtime.update_context_count(domain, -1);
    throw;
  }
  for (size_t i = 0; i < shapes_.size(); ++i) {
    const int m = shapes_[i].m;
    const MatmulShape shape = {m, k, n};
    const abi::TensorAttributes* tensors = &attributes_[i * kOperandCount];
    if (has_layout(tensors[kA], abi::kInt8Tensor, shape.a_bytes(), {k / kInputGroupSize, m, kInputGroupSize}) &&
        has_layout(tensors[kB], abi::kInt8Tensor, shape.b_bytes(),
                   {n / kTileSize, k / kTileSize, kTileSize, kTileSize}) &&
        has_layout(tensors[kC], abi::kInt32Tensor, shape.c_bytes(), {n / kSumGroupSize, m, kSumGroupSize})) {
      continue;
    }
    destroy();
    throw NpuError("the NPU's library lays out a matmul of " + shape.to_string() + " unlike versions 2.1.0 to 2.3.2");
  }
}

Context::~Context() { destroy(); }

void Context::destroy() {
  runtime_.free_or_defer([&runtime = runtime_, handle = handle_, domain = domain_] {
    runtime.functions_.destroy_context(handle);
    runtime.update_context_count(domain, -1);
  });
}

void Context::set_core(int core) {
  if (const int status = runtime_.functions_.set_core_mask(handle_, 1 << core)) {
    throw CoreError(format_status("rknn_matmul_set_core_mask", status) + " for core " + std::to_string(core), core);
  }
  core_ = core;
}

void Context::select_shape(int m) {
  if (shape_index_ != kNoShape && shapes_[shape_index_].m == m) return;
  const auto shape = std::ranges::find(shapes_, m, &abi::Shape::m);
  shape_index_ = kNoShape;  // the selection is unknown if the call fails
  bound_buffer_ids_[kA] = bound_buffer_ids_[kC] = 0;
  check_status("rknn_matmul_set_dynamic_shape", runtime_.functions_.select_shape(handle_, &*shape));
  shape_index_ = shape - shapes_.begin();
}

void Context::bind_buffer(Operand operand, const DeviceBuffer& buffer) {
  if (bound_buffer_ids_[operand] == buffer.id_) return;
  bound_buffer_ids_[operand] = 0;  // the binding is unknown if the call fails
  abi::TensorAttributes& attributes = attributes_[shape_index_ * kOperandCount + operand];
  check_status("rknn_matmul_set_io_mem", runtime_.functions_.bind_memory(handle_, buffer.memory_, &attributes));
  bound_buffer_ids_[operand] = buffer.id_;
}

void Context::bind_weights(const DeviceBuffer& b) {
  if (shape_index_ == kNoShape) select_shape(shapes_.back().m);
  bind_buffer(kB, b);
}

void Context::run(int m, const DeviceBuffer& a, const DeviceBuffer& b, const DeviceBuffer& c) {
  select_shape(m);
  bind_buffer(kA, a);
  bind_buffer(kB, b);
  bind_buffer(kC, c);
  const int status = runtime_.functions_.run_matmul(handle_);
  if (status == abi::kFailure) {
    throw CoreError(format_status("rknn_matmul_run", status) + " on core " + std::to_string(core_), core_);
  }
  check_status("rknn_matmul_run", status);
}

DeviceBuffer::DeviceBuffer(std::shared_ptr<Context> owner, size_t size_bytes)
    : owner_(std::move(owner)), size_bytes_(size_bytes) {
  Runtime& runtime = owner_->runtime_;
  memory_ = runtime.functions_.create_memory(owner_->handle_, size_bytes);
  if (!memory_) {
    const std::string reason = "the NPU's rknn_create_mem could not allocate " + std::to_string(size_bytes) +
                               " bytes in domain " + std::to_string(owner_->domain_);
    throw_if_out_of_descriptors(reason);
    throw AllocationError(reason, "free some memory, or use a smaller model or device=\"cpu\"");
  }
  id_ = ++runtime.last_buffer_id_;
  runtime.used_bytes_[owner_->domain_] += size_bytes;
}

DeviceBuffer::~DeviceBuffer() {
  Runtime& runtime = owner_->runtime_;
  runtime.free_or_defer(
      [&runtime, handle = owner_->handle_, domain = owner_->domain_, memory = memory_, size_bytes = size_bytes_] {
        runtime.functions_.destroy_memory(handle, memory);
        runtime.used_bytes_[domain] -= size_bytes;
      });
}

void DeviceBuffer::sync_to_device() const {
  const abi::FunctionTable& functions = owner_->runtime_.functions_;
  check_status("rknn_mem_sync", functions.sync_memory(owner_->handle_, memory_, abi::kSyncToDevice));
}

}  // namespace edgeinfer::rknpu
