// Loads librknnrt.so, and wraps its matmul contexts and buffers in RAII classes.
#pragma once

#include <sys/types.h>

#include <functional>
#include <mutex>

#include "rknpu/abi.h"
#include "rknpu/layout.h"

namespace edgeinfer::rknpu {

// A failed call or a wrong result from the NPU or its library. The bindings translate it to DeviceError.
struct NpuError : std::runtime_error {
  explicit NpuError(const std::string& reason,
                    const std::string& hint = "use device=\"cpu\", and send us the output of `edgeinfer report`")
      : std::runtime_error(reason + "; " + hint) {}
};
// A buffer or context could not be created. A retry may succeed after freeing others, or in another domain.
struct AllocationError : NpuError {
  using NpuError::NpuError;
};

// The library or the driver rejected a core, as they do one that the chip does not have.
struct CoreError : NpuError {
  CoreError(const std::string& reason, int core) : NpuError(reason), core(core) {}
  int core;
};

// A domain is an IOMMU address space. One is active at a time, for all of the NPU's cores and all processes.
constexpr int kMaxDomains = 16;

// How many more file descriptors the process can open, measured at construction.
struct DescriptorBudget {
  DescriptorBudget();
  // Returns whether `count` more can be opened, after raising the soft limit if that is needed and allowed.
  bool ensure_available(int64_t count);

  int64_t under_soft_limit;
  int64_t under_hard_limit;
};

// One instance per library and process, shared by all models. The library is never unloaded, because a worker thread
// may be blocked inside it.
class Runtime {
 public:
  // `lock_path` is a file that all users of this NPU can open, for locking between processes. It may be empty.
  static Runtime& open(const std::string& library, const std::string& lock_path);

  // Held around all library calls, so that calls in different domains never overlap. The worker threads run on behalf
  // of the thread that holds it.
  using Lock = std::unique_lock<std::recursive_mutex>;
  Lock acquire_lock();            // throws if the library must not be called
  Lock acquire_lock_unchecked();  // returns an empty lock in a forked child
  bool is_forked() const;

  // A run that timed out is abandoned. Until it returns, the library is not called, and frees are deferred.
  bool has_abandoned_run() const { return abandoned_run_count_ > 0; }
  void add_abandoned_run() { ++abandoned_run_count_; }
  void remove_abandoned_run();

  size_t used_bytes(int domain) const { return used_bytes_[domain]; }

 private:
  friend class Context;
  friend class DeviceBuffer;

  explicit Runtime(const std::string& library);
  void free_or_defer(std::function<void()> deleter);
  void update_context_count(int domain, int delta);

  abi::FunctionTable functions_;
  const pid_t process_id_;
  std::string lock_path_;  // opened when the first context is created
  int lock_descriptor_ = -1;
  int file_lock_mode_ = 0;  // 0, LOCK_SH or LOCK_EX
  std::recursive_mutex mutex_;
  int abandoned_run_count_ = 0;
  std::vector<std::function<void()>> deferred_deleters_;
  std::array<int, kMaxDomains> context_counts_ = {};
  std::array<size_t, kMaxDomains> used_bytes_ = {};
  uint64_t last_buffer_id_ = 0;
};

class DeviceBuffer;

// A matmul context for one k and n, and several values of m. Creating one takes milliseconds.
class Context {
 public:
  Context(Runtime& runtime, int domain, int k, int n, std::span<const int> row_counts);
  Context(const Context&) = delete;
  ~Context();

  void set_core(int core);
  int core() const { return core_; }
  // Flushes all of `b` from the CPU's caches, unless it is already bound. It stays bound when m changes.
  void bind_weights(const DeviceBuffer& b);
  // Computes c = a * b, and blocks until the CPU can read `c`. The library syncs `a` and `c`.
  void run(int m, const DeviceBuffer& a, const DeviceBuffer& b, const DeviceBuffer& c);

 private:
  friend class DeviceBuffer;
  enum Operand { kA, kB, kC, kOperandCount };
  static constexpr int kNoShape = -1;

  void select_shape(int m);
  void bind_buffer(Operand operand, const DeviceBuffer& buffer);
  void destroy();

  Runtime& runtime_;
  const int domain_;
  abi::Handle handle_ = 0;
  int core_ = 0;
  std::vector<abi::Shape> shapes_;
  std::vector<abi::TensorAttributes> attributes_;  // by shape, then by operand
  int shape_index_ = kNoShape;
  uint64_t bound_buffer_ids_[kOperandCount] = {};  // 0 if unbound
};

// A buffer that any context in its owner's domain can bind. The CPU's mapping is cached.
class DeviceBuffer {
 public:
  DeviceBuffer(std::shared_ptr<Context> owner, size_t size_bytes);
  DeviceBuffer(const DeviceBuffer&) = delete;
  ~DeviceBuffer();

  template <class T = int8_t>
  T* data() const {
    return static_cast<T*>(memory_->address);
  }
  // Flushes the CPU's writes, so that the NPU sees them.
  void sync_to_device() const;

 private:
  friend class Context;

  const std::shared_ptr<Context> owner_;  // the library crashes if a buffer outlives the context that allocated it
  const size_t size_bytes_;
  abi::TensorMemory* memory_;
  uint64_t id_;  // unlike an address, never reused
};

}  // namespace edgeinfer::rknpu
