#include "opencl/queue.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace edgeinfer::opencl {

Queue::Queue(std::shared_ptr<Context> context, bool timed) : context_(std::move(context)), timed_(timed) {
  require_not_forked();
  handle_ = create("create a queue", api().clReleaseCommandQueue, api().clCreateCommandQueue, context_->get(),
                   context_->device().id, timed ? kProfiling : 0);
}

Queue::Scope::~Scope() {
  if (std::exchange(queue_.busy_, false)) queue_.api().clFinish(queue_.handle_.get());
  queue_.events_.clear();
}

// clFinish need not report a command that was aborted after it was queued, so `wait` checks each event.
template <class Function, class... Arguments>
void Queue::submit(const char* operation, const Kernel* kernel, Function function, Arguments... arguments) {
  busy_ = true;
  Object event = nullptr;
  check(function(handle_.get(), arguments..., 0, nullptr, &event), operation);
  events_.push_back({operation, kernel, Handle(event, {api().clReleaseEvent})});
  // A driver may defer commands until clFlush, which would leave the device idle while a step is queued.
  constexpr size_t kFlushCommands = 32;
  if (events_.size() % kFlushCommands == 0) check(api().clFlush(handle_.get()), "start its work");
}

void Queue::write(const Memory& to, size_t offset_bytes, size_t bytes, const void* from) {
  submit("copy to the device", nullptr, api().clEnqueueWriteBuffer, to.get(), false, offset_bytes, bytes, from);
  profile_.uploaded_bytes += bytes;
}

void Queue::read(const Memory& from, size_t offset_bytes, size_t bytes, void* to) {
  submit("copy from the device", nullptr, api().clEnqueueReadBuffer, from.get(), false, offset_bytes, bytes, to);
  profile_.downloaded_bytes += bytes;
}

void Queue::copy(const Memory& from, const Memory& to, size_t bytes) {
  submit("copy a buffer", nullptr, api().clEnqueueCopyBuffer, from.get(), to.get(), 0, 0, bytes);
}

void Queue::clear(const Memory& memory) {
  const uint32_t zero = 0;
  submit("fill a buffer", nullptr, api().clEnqueueFillBuffer, memory.get(), &zero, sizeof zero, 0, memory.bytes());
}

void Queue::enqueue(const Kernel& kernel, Grid grid) {
  const size_t group[] = {static_cast<size_t>(kernel.group), 1, 1};
  const size_t items[] = {grid[0] * group[0], static_cast<size_t>(grid[1]), static_cast<size_t>(grid[2])};
  submit("launch a kernel", &kernel, api().clEnqueueNDRangeKernel, kernel.handle.get(), 3, nullptr, items, group);
  ++profile_.launch_count;
}

void Queue::wait() {
  if (!busy_) return;
  check(api().clFinish(handle_.get()), "finish its work");
  busy_ = false;
  ++profile_.wait_count;
  for (const auto& [operation, kernel, event] : std::exchange(events_, {})) {
    check(std::min(query<Status>(api().clGetEventInfo, event.get(), kEventStatus), 0), operation);
    if (!kernel || !timed_) continue;
    const auto get_info = api().clGetEventProfilingInfo;
    const uint64_t nanoseconds =
        query<uint64_t>(get_info, event.get(), kEventEnd) - query<uint64_t>(get_info, event.get(), kEventStart);
    profile_.seconds[kernel->name] += nanoseconds * 1e-9;
  }
}

double measure_bandwidth(const std::shared_ptr<Context>& context, size_t max_bytes) {
  constexpr int kRounds = 3, kCopies = 4;
  const Device& device = context->device();
  // Larger than any cache, and on a discrete GPU large enough to amortize the launch.
  const size_t target_bytes = device.shares_memory ? 128 << 20 : 1 << 30;
  const size_t bytes =
      std::min({target_bytes, max_bytes / 2, device.max_buffer_bytes, device.memory_bytes / 8}) / 4 * 4;
  const Memory from(context, bytes, "measuring the memory's speed"), to(context, bytes, "measuring the memory's speed");
  Queue queue(context);
  const Queue::Scope scope(queue);
  queue.clear(from);
  queue.clear(to);
  queue.wait();
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCopies; ++i) queue.copy(from, to, bytes);
    queue.wait();
    best = std::max(
        best, 2 * kCopies * bytes / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

}  // namespace edgeinfer::opencl
