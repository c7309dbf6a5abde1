#include "opencl/api.h"

#include <dlfcn.h>
#include <pthread.h>

#include <map>

namespace edgeinfer::opencl {
namespace {

bool process_is_forked = false;

}  // namespace

Api::Api(const std::string& library) {
  require_not_forked();
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw DeviceError(dlerror());
  [[maybe_unused]] static const int registration = pthread_atfork(nullptr, nullptr, [] { process_is_forked = true; });
#define EDGEINFER_LOAD_FUNCTION(Result, name, ...)               \
  name = reinterpret_cast<decltype(name)>(dlsym(handle, #name)); \
  if (!name) throw DeviceError(library + " has no " #name);
  EDGEINFER_OPENCL_FUNCTIONS(EDGEINFER_LOAD_FUNCTION)
#undef EDGEINFER_LOAD_FUNCTION
}

void check(Status status, const char* operation) {
  if (status == 0) return;
  static const std::map<Status, const char*> names = {
      {-2, "CL_DEVICE_NOT_AVAILABLE"}, {-3, "CL_COMPILER_NOT_AVAILABLE"}, {-4, "CL_MEM_OBJECT_ALLOCATION_FAILURE"},
      {-5, "CL_OUT_OF_RESOURCES"},     {-6, "CL_OUT_OF_HOST_MEMORY"},     {-11, "CL_BUILD_PROGRAM_FAILURE"},
      {-30, "CL_INVALID_VALUE"},       {-36, "CL_INVALID_COMMAND_QUEUE"}, {-54, "CL_INVALID_WORK_GROUP_SIZE"},
      {-61, "CL_INVALID_BUFFER_SIZE"},
  };
  const std::string name = names.contains(status) ? names.at(status) : "error " + std::to_string(status);
  const bool is_out_of_memory = status == -4 || status == -6 || status == -61;
  throw DeviceError(std::string("the OpenCL driver could not ") + operation + " (" + name + "); " +
                        (is_out_of_memory ? "close other programs, or use weights=\"int4\" or a smaller model"
                                          : "update the driver, or use device=\"cpu\""),
                    is_out_of_memory);
}

bool is_forked() { return process_is_forked; }

void require_not_forked() {
  if (process_is_forked)
    throw DeviceError("OpenCL cannot run in a forked process; start it with multiprocessing's \"spawn\" method");
}

}  // namespace edgeinfer::opencl
