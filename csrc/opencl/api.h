// The part of OpenCL 1.2 that we use. The loader is opened at run time, so the build needs no header and no library.
#pragma once

#include <memory>
#include <string>

#include "core/common.h"

namespace edgeinfer::opencl {

// A driver error. It is translated to Python's DeviceError or OutOfMemoryError.
struct DeviceError : std::runtime_error {
  explicit DeviceError(const std::string& message, bool is_out_of_memory = false)
      : std::runtime_error(message), is_out_of_memory(is_out_of_memory) {}
  bool is_out_of_memory;
};

using Status = int32_t;
using Object = void*;  // a platform, device, context, queue, buffer, program, kernel or event

enum : uint32_t {
  kPlatformName = 0x902,
  kPlatformVersion = 0x901,
  kDeviceType = 0x1000,
  kDeviceComputeUnits = 0x1002,
  kDeviceMaxGroup = 0x1004,
  kDeviceMaxItems = 0x1005,
  kDeviceMaxBuffer = 0x1010,
  kDeviceMemory = 0x101f,
  kDeviceLocalMemoryType = 0x1022,
  kDeviceLocalMemory = 0x1023,
  kDeviceName = 0x102b,
  kDeviceDriver = 0x102d,
  kDeviceVersion = 0x102f,
  kDeviceExtensions = 0x1030,
  kDeviceUnifiedMemory = 0x1035,
  kProgramBinarySizes = 0x1165,
  kProgramBinaries = 0x1166,
  kProgramBuildLog = 0x1183,
  kKernelMaxGroup = 0x11b0,
  kKernelLocalMemory = 0x11b2,
  kEventStatus = 0x11d3,
  kEventStart = 0x1282,
  kEventEnd = 0x1283,
};
constexpr uint64_t kCpuType = 2, kGpuType = 4, kAnyType = 0xffffffff, kReadWrite = 1, kInHostMemory = 8, kProfiling = 2;
constexpr Status kNoDevice = -1, kNoPlatform = -1001;

// Each entry has a return type, a name and the parameter types.
#define EDGEINFER_OPENCL_FUNCTIONS(F)                                                                                  \
  F(Status, clGetPlatformIDs, uint32_t, Object*, uint32_t*)                                                            \
  F(Status, clGetPlatformInfo, Object, uint32_t, size_t, void*, size_t*)                                               \
  F(Status, clGetDeviceIDs, Object, uint64_t, uint32_t, Object*, uint32_t*)                                            \
  F(Status, clGetDeviceInfo, Object, uint32_t, size_t, void*, size_t*)                                                 \
  F(Object, clCreateContext, const intptr_t*, uint32_t, const Object*, void*, void*, Status*)                          \
  F(Object, clCreateCommandQueue, Object, Object, uint64_t, Status*)                                                   \
  F(Object, clCreateBuffer, Object, uint64_t, size_t, void*, Status*)                                                  \
  F(Object, clCreateProgramWithSource, Object, uint32_t, const char**, const size_t*, Status*)                         \
  F(Object, clCreateProgramWithBinary, Object, uint32_t, const Object*, const size_t*, const char**, Status*, Status*) \
  F(Status, clBuildProgram, Object, uint32_t, const Object*, const char*, void*, void*)                                \
  F(Status, clGetProgramInfo, Object, uint32_t, size_t, void*, size_t*)                                                \
  F(Status, clGetProgramBuildInfo, Object, Object, uint32_t, size_t, void*, size_t*)                                   \
  F(Object, clCreateKernel, Object, const char*, Status*)                                                              \
  F(Status, clGetKernelWorkGroupInfo, Object, Object, uint32_t, size_t, void*, size_t*)                                \
  F(Status, clSetKernelArg, Object, uint32_t, size_t, const void*)                                                     \
  F(Status, clEnqueueNDRangeKernel, Object, Object, uint32_t, const size_t*, const size_t*, const size_t*, uint32_t,   \
    const Object*, Object*)                                                                                            \
  F(Status, clEnqueueWriteBuffer, Object, Object, uint32_t, size_t, size_t, const void*, uint32_t, const Object*,      \
    Object*)                                                                                                           \
  F(Status, clEnqueueReadBuffer, Object, Object, uint32_t, size_t, size_t, void*, uint32_t, const Object*, Object*)    \
  F(Status, clEnqueueCopyBuffer, Object, Object, Object, size_t, size_t, size_t, uint32_t, const Object*, Object*)     \
  F(Status, clEnqueueFillBuffer, Object, Object, const void*, size_t, size_t, size_t, uint32_t, const Object*,         \
    Object*)                                                                                                           \
  F(Status, clGetEventInfo, Object, uint32_t, size_t, void*, size_t*)                                                  \
  F(Status, clGetEventProfilingInfo, Object, uint32_t, size_t, void*, size_t*)                                         \
  F(Status, clFlush, Object)                                                                                           \
  F(Status, clFinish, Object)                                                                                          \
  F(Status, clReleaseContext, Object)                                                                                  \
  F(Status, clReleaseCommandQueue, Object)                                                                             \
  F(Status, clReleaseMemObject, Object)                                                                                \
  F(Status, clReleaseProgram, Object)                                                                                  \
  F(Status, clReleaseKernel, Object)                                                                                   \
  F(Status, clReleaseEvent, Object)

struct Api {
  // The library stays loaded, since drivers leave threads and exit handlers behind.
  explicit Api(const std::string& library);

#define EDGEINFER_DECLARE(Result, name, ...) Result (*name)(__VA_ARGS__);
  EDGEINFER_OPENCL_FUNCTIONS(EDGEINFER_DECLARE)
#undef EDGEINFER_DECLARE
};

// Throws DeviceError unless `status` is success. `operation` is a phrase such as "launch a kernel".
void check(Status status, const char* operation);

// A driver's threads do not survive fork(), so a child that called it would hang.
bool is_forked();
void require_not_forked();

struct Release {
  Status (*function)(Object) = nullptr;
  void operator()(Object object) const {
    if (!is_forked()) function(object);
  }
};
using Handle = std::unique_ptr<void, Release>;

// Calls one of the clCreate functions.
template <class Function, class... Arguments>
Handle create(const char* operation, Status (*release)(Object), Function function, Arguments... arguments) {
  Status status = 0;
  Handle handle(function(arguments..., &status), {release});
  check(status, operation);
  return handle;
}

// These call one of the clGet functions.
template <class T, class Function, class... Arguments>
T query(Function function, Arguments... arguments) {
  T value = {};
  check(function(arguments..., sizeof value, &value, nullptr), "complete a query");
  return value;
}

template <class Function, class... Arguments>
std::string query_bytes(Function function, Arguments... arguments) {
  size_t size = 0;
  check(function(arguments..., 0, nullptr, &size), "complete a query");
  std::string bytes(size, '\0');
  if (size) check(function(arguments..., size, bytes.data(), nullptr), "complete a query");
  return bytes;
}

// Returns ASCII, whatever bytes the driver wrote.
template <class Function, class... Arguments>
std::string query_text(Function function, Arguments... arguments) {
  std::string text = query_bytes(function, arguments...).c_str();
  for (char& c : text) c = c & 0x80 ? '?' : c;
  return text;
}

}  // namespace edgeinfer::opencl
