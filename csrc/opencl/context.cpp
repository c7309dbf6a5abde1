#include "opencl/context.h"

#include <algorithm>
#include <cstring>
#include <sstream>
#include <utility>

namespace edgeinfer::opencl {
namespace {

template <class Function, class... Arguments>
std::vector<Object> list_objects(Function function, Arguments... arguments) {
  uint32_t count = 0;
  const Status status = function(arguments..., 0, nullptr, &count);
  if (status == kNoPlatform || status == kNoDevice) return {};
  check(status, "list its devices");
  std::vector<Object> objects(count);
  if (count) check(function(arguments..., count, objects.data(), nullptr), "list its devices");
  return objects;
}

Device query_device(const Api& api, Object platform, Object id) {
  const auto get_info = api.clGetDeviceInfo;
  const uint64_t type = query<uint64_t>(get_info, id, kDeviceType);
  size_t max_items;
  std::memcpy(&max_items, query_bytes(get_info, id, kDeviceMaxItems).data(), sizeof max_items);
  return {
      .api = api,
      .id = id,
      .platform = query_text(api.clGetPlatformInfo, platform, kPlatformName),
      .name = query_text(get_info, id, kDeviceName),
      .version = query_text(get_info, id, kDeviceVersion),
      .driver = query_text(get_info, id, kDeviceDriver),
      .extensions = query_text(get_info, id, kDeviceExtensions),
      .is_gpu = (type & kGpuType) != 0,
      .is_cpu = (type & kCpuType) != 0,
      .shares_memory = query<uint32_t>(get_info, id, kDeviceUnifiedMemory) != 0,
      .has_fast_local_memory = query<uint32_t>(get_info, id, kDeviceLocalMemoryType) == 1,
      .compute_units = query<uint32_t>(get_info, id, kDeviceComputeUnits),
      .max_group = std::min(query<size_t>(get_info, id, kDeviceMaxGroup), max_items),
      .memory_bytes = query<uint64_t>(get_info, id, kDeviceMemory),
      .max_buffer_bytes = query<uint64_t>(get_info, id, kDeviceMaxBuffer),
      .local_bytes = query<uint64_t>(get_info, id, kDeviceLocalMemory),
  };
}

std::string format_mib(size_t bytes) { return std::to_string(ceil_div(bytes, 1 << 20)) + " MiB"; }

std::string collapse_whitespace(const std::string& text) {
  constexpr size_t kMaxLength = 2000;
  std::string line;
  std::istringstream words(text);
  for (std::string word; line.size() < kMaxLength && words >> word;) line += (line.empty() ? "" : " ") + word;
  return line;
}

}  // namespace

std::vector<Device> find_devices(const std::string& library) {
  const Api api(library);
  std::vector<Device> devices;
  std::optional<DeviceError> last_error;  // one broken driver must not hide the others
  for (Object platform : list_objects(api.clGetPlatformIDs)) {
    try {
      for (Object id : list_objects(api.clGetDeviceIDs, platform, kAnyType))
        devices.push_back(query_device(api, platform, id));
    } catch (const DeviceError& error) {
      last_error = error;
    }
  }
  if (devices.empty() && last_error) throw *last_error;
  return devices;
}

Memory::Memory(std::shared_ptr<Context> context, size_t bytes, const char* purpose) {
  require_not_forked();
  const Device& device = context->device();
  auto throw_out_of_memory = [&](const std::string& reason) {
    throw DeviceError(std::string(purpose) + " needs " + format_mib(bytes) + " on " + device.name + ", " + reason +
                          "; use a shorter prompt, a smaller image or a smaller model, or device=\"cpu\"",
                      true);
  };
  if (bytes > device.max_buffer_bytes)
    throw_out_of_memory("whose largest buffer has " + format_mib(device.max_buffer_bytes));
  // Drivers overcommit, and fail or swap later.
  const size_t before = context->used_bytes_.fetch_add(bytes);
  reservation_ = {&context->used_bytes_, {context, bytes}};
  if (before + bytes > device.memory_bytes) {
    throw_out_of_memory("which has " + format_mib(device.memory_bytes - std::min(before, device.memory_bytes)) +
                        " left");
  }
  if (device.is_cpu && !device.is_gpu) host_ = context->allocate_host_memory(bytes);
  handle_ = create("allocate a buffer", device.api.clReleaseMemObject, device.api.clCreateBuffer, context->get(),
                   kReadWrite | (host_.data() ? kInHostMemory : 0), bytes, host_.data());
}

Context::Context(Device device, Tuning tuning, KernelCallbacks callbacks)
    : device_(std::move(device)), tuning_(std::move(tuning)), callbacks_(std::move(callbacks)) {
  require(tuning_.group == 1 || (tuning_.group >= 16 && (tuning_.group & (tuning_.group - 1)) == 0),
          "a group has 1 work-item, or a power of two from 16");
  require_not_forked();
  handle_ = create("open the device", api().clReleaseContext, api().clCreateContext, nullptr, 1, &device_.id, nullptr,
                   nullptr);
}

// A CPU driver allocates buffers in small pages, which are read at about half the speed of huge pages.
Buffer Context::allocate_host_memory(size_t bytes) {
  constexpr size_t kChunkBytes = 64 << 20, kAlignment = 4096;
  bytes = round_up(bytes, kAlignment);
  if (bytes > kChunkBytes / 4) return Buffer(bytes);
  const std::lock_guard lock(mutex_);
  if (bytes > host_chunk_free_bytes_) host_chunk_ = Buffer(kChunkBytes), host_chunk_free_bytes_ = kChunkBytes;
  return host_chunk_.slice(kChunkBytes - std::exchange(host_chunk_free_bytes_, host_chunk_free_bytes_ - bytes), bytes);
}

Kernel Context::create_kernel(const Variant& variant) {
  require_not_forked();
  constexpr int kMinGroupSize = 16;
  for (int group = std::min(variant.group, tuning_.group);; group /= 2) {
    const std::string options = tuning_.options + " " + variant.options + " -DGROUP=" + std::to_string(group) +
                                " -DVECTOR=" + std::to_string(variant.vector);
    Handle handle = create("create a kernel", api().clReleaseKernel, api().clCreateKernel,
                           get_program(variant.name, options), variant.name.c_str());
    // A kernel that needs many registers fits fewer work-items than the device's limit.
    const auto get_info = api().clGetKernelWorkGroupInfo;
    const size_t limit = query<size_t>(get_info, handle.get(), device_.id, kKernelMaxGroup);
    const size_t local_bytes = query<uint64_t>(get_info, handle.get(), device_.id, kKernelLocalMemory);
    if (static_cast<size_t>(group) <= limit && local_bytes <= device_.local_bytes) {
      return {variant.name, std::move(handle), group, device_.local_bytes - local_bytes};
    }
    if (group <= kMinGroupSize) {
      throw DeviceError(device_.name + " has too few registers or too little local memory for the kernel " +
                        variant.name + "; use device=\"cpu\"");
    }
  }
}

Object Context::get_program(const std::string& name, const std::string& options) {
  const std::lock_guard lock(mutex_);
  Handle& program = programs_[name + " " + options];
  if (program) return program.get();
  const std::string text = callbacks_.get_source(name);
  std::string key;
  for (const std::string& field : {device_.platform, device_.name, device_.version, device_.driver, options, text}) {
    key += field + "\n";
  }
  if (const std::optional<std::string> binary = callbacks_.load_binary(key))
    program = build_from_binary(*binary, options);
  if (program) return program.get();
  program = build(name, text, options);
  size_t size = 0;
  if (api().clGetProgramInfo(program.get(), kProgramBinarySizes, sizeof size, &size, nullptr) == 0 && size > 0) {
    std::string binary(size, '\0');
    char* data = binary.data();
    if (api().clGetProgramInfo(program.get(), kProgramBinaries, sizeof data, &data, nullptr) == 0) {
      callbacks_.save_binary(key, binary);
    }
  }
  return program.get();
}

Handle Context::build(const std::string& name, const std::string& text, const std::string& options) const {
  const char* data = text.c_str();
  Handle program = create("take a kernel's source", api().clReleaseProgram, api().clCreateProgramWithSource, get(), 1,
                          &data, nullptr);
  if (const Status status = api().clBuildProgram(program.get(), 1, &device_.id, options.c_str(), nullptr, nullptr)) {
    const std::string log =
        collapse_whitespace(query_text(api().clGetProgramBuildInfo, program.get(), device_.id, kProgramBuildLog));
    check(status, ("build the kernel " + name + " for " + device_.name + ": " + log).c_str());
  }
  return program;
}

// Returns an empty handle if the driver rejects the binary.
Handle Context::build_from_binary(const std::string& binary, const std::string& options) const {
  const char* data = binary.data();
  const size_t size = binary.size();
  Status status = 0;
  Handle program(api().clCreateProgramWithBinary(get(), 1, &device_.id, &size, &data, nullptr, &status),
                 {api().clReleaseProgram});
  if (status || api().clBuildProgram(program.get(), 1, &device_.id, options.c_str(), nullptr, nullptr)) return {};
  return program;
}

}  // namespace edgeinfer::opencl
