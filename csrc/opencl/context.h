// A device, and what its executors share: its memory and its compiled kernels.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "core/buffer.h"
#include "opencl/api.h"

namespace edgeinfer::opencl {

struct Device {
  Api api;
  Object id;
  std::string platform, name, version, driver, extensions;
  bool is_gpu, is_cpu, shares_memory, has_fast_local_memory;
  size_t compute_units, max_group, memory_bytes, max_buffer_bytes, local_bytes;
};

// Returns the devices of every platform.
std::vector<Device> find_devices(const std::string& library);

// A device's kernel build parameters. No result depends on them.
struct Tuning {
  int group;            // maximum work-group size: 1 on a CPU, where a work-item uses a full vector register
  std::string options;  // for the compiler
  bool warp_tiles;      // whether kernels use the warp-level mma instruction
};

// Kernel sources and the binary cache. These are called without the GIL.
struct KernelCallbacks {
  std::function<std::string(const std::string& kernel)> get_source;
  std::function<std::optional<std::string>(const std::string& key)> load_binary;  // nullopt on a cache miss
  std::function<void(const std::string& key, const std::string& binary)> save_binary;
};

// One build of a kernel.
struct Variant {
  std::string name, options;
  int vector, group;
};

struct Kernel {
  std::string name;
  Handle handle;
  int group = 0;                // may be smaller than requested
  size_t free_local_bytes = 0;  // available for kernel arguments
};

class Context;

// A buffer on the device. It must outlive the commands that use it.
class Memory {
 public:
  Memory() = default;
  Memory(std::shared_ptr<Context> context, size_t bytes, const char* purpose);
  Memory(Memory&&) = default;
  Memory& operator=(Memory other) {
    std::swap(reservation_, other.reservation_), std::swap(host_, other.host_), std::swap(handle_, other.handle_);
    return *this;
  }

  Object get() const { return handle_.get(); }
  size_t bytes() const { return reservation_ ? reservation_.get_deleter().bytes : 0; }

 private:
  struct ReleaseReservation {
    std::shared_ptr<Context> context;
    size_t bytes;
    void operator()(std::atomic<size_t>* used) const { *used -= bytes; }
  };
  std::unique_ptr<std::atomic<size_t>, ReleaseReservation> reservation_ = {nullptr, ReleaseReservation()};
  Buffer host_;  // the storage if the device is a CPU; it outlives the handle
  Handle handle_;
};

// Thread-safe.
class Context {
 public:
  Context(Device device, Tuning tuning, KernelCallbacks callbacks);

  const Device& device() const { return device_; }
  const Api& api() const { return device_.api; }
  const Tuning& tuning() const { return tuning_; }
  Object get() const { return handle_.get(); }
  size_t used_bytes() const { return used_bytes_; }

  // Creates a kernel object with the largest work-group size, up to variant.group, that the device can run.
  Kernel create_kernel(const Variant& variant);

 private:
  friend class Memory;
  Buffer allocate_host_memory(size_t bytes);
  Object get_program(const std::string& name, const std::string& options);
  Handle build(const std::string& name, const std::string& text, const std::string& options) const;
  Handle build_from_binary(const std::string& binary, const std::string& options) const;

  const Device device_;
  const Tuning tuning_;
  const KernelCallbacks callbacks_;
  Handle handle_;
  std::atomic<size_t> used_bytes_ = 0;
  std::mutex mutex_;
  std::map<std::string, Handle> programs_;
  Buffer host_chunk_;
  size_t host_chunk_free_bytes_ = 0;
};

}  // namespace edgeinfer::opencl
