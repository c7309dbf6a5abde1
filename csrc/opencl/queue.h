#pragma once

#include <array>

#include "core/profile.h"
#include "opencl/context.h"

namespace edgeinfer::opencl {

// A kernel argument that is local memory.
struct Local {
  size_t bytes;
};

// An in-order command queue. Commands are asynchronous, so host memory that they use must stay valid until `wait`.
class Queue {
 public:
  using Grid = std::array<int, 3>;  // in work-groups

  explicit Queue(std::shared_ptr<Context> context, bool timed = false);

  // Waits in its destructor, also during unwinding, so that the driver has finished with host memory.
  class Scope {
   public:
    explicit Scope(Queue& queue) : queue_(queue) { require_not_forked(); }
    ~Scope();

   private:
    Queue& queue_;
  };

  void write(const Memory& to, size_t offset_bytes, size_t bytes, const void* from);
  void read(const Memory& from, size_t offset_bytes, size_t bytes, void* to);
  void copy(const Memory& from, const Memory& to, size_t bytes);
  void clear(const Memory& memory);
  void wait();

  template <class... Arguments>
  void launch(const Kernel& kernel, Grid grid, const Arguments&... arguments) {
    uint32_t index = 0;
    (check(set(kernel.handle.get(), index++, arguments), "take a kernel's arguments"), ...);
    enqueue(kernel, grid);
  }

  const Profile& get_profile() const { return profile_; }

 private:
  struct Event {
    const char* operation;
    const Kernel* kernel;  // if it is a launch
    Handle handle;
  };

  const Api& api() const { return context_->api(); }
  template <class Function, class... Arguments>
  void submit(const char* operation, const Kernel* kernel, Function function, Arguments... arguments);
  void enqueue(const Kernel& kernel, Grid grid);

  template <class T>
  Status set(Object kernel, uint32_t index, const T& argument) const {
    if constexpr (std::is_same_v<T, Local>) {
      return api().clSetKernelArg(kernel, index, argument.bytes, nullptr);
    } else if constexpr (std::is_same_v<T, Memory>) {
      return set(kernel, index, argument.get());
    } else {
      return api().clSetKernelArg(kernel, index, sizeof argument, &argument);
    }
  }

  std::shared_ptr<Context> context_;
  bool timed_, busy_ = false;
  Handle handle_;
  Profile profile_;
  std::vector<Event> events_;
};

// Returns the bytes per second that a large device copy reads and writes. Allocates at most `max_bytes`.
double measure_bandwidth(const std::shared_ptr<Context>& context, size_t max_bytes);

}  // namespace edgeinfer::opencl
