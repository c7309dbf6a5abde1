// edgeinfer._core.opencl. _opencl.pyi documents the names.
#include "bindings.h"

#include <pybind11/functional.h>

#include "gil.h"
#include "opencl/executor.h"

using namespace py::literals;

namespace edgeinfer {
namespace {

using namespace opencl;
using ReleaseGil = py::call_guard<WithoutGil>;

void translate_exception(std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const DeviceError& device_error) {
    const char* kind = device_error.is_out_of_memory ? "OutOfMemoryError" : "DeviceError";
    const std::string_view message = device_error.what();
    py::set_error(py::module_::import("edgeinfer.common.errors").attr(kind),
                  py::bytes(message).attr("decode")("utf-8", "replace"));
  }
}

using GetSource = std::function<std::string(const std::string&)>;
using LoadBinary = std::function<std::optional<std::string>(const std::string&)>;
using SaveBinary = std::function<void(const std::string&, const py::bytes&)>;

std::shared_ptr<Context> open_context(const Device& device, int group, const std::string& options, bool warp_tiles,
                                      GetSource get_source, LoadBinary load_binary, SaveBinary save_binary) {
  auto save_bytes = [save_binary = std::move(save_binary)](const std::string& key, const std::string& binary) {
    const py::gil_scoped_acquire gil;
    save_binary(key, py::bytes(binary));
  };
  return std::make_shared<Context>(device, Tuning{group, options, warp_tiles},
                                   KernelCallbacks{get_source, load_binary, save_bytes});
}

// Allocates and fills `bytes`, to test that they are available: another process may be using the device.
void probe_memory(const std::shared_ptr<Context>& context, size_t bytes) {
  std::vector<Memory> buffers;
  Queue queue(context);
  const Queue::Scope scope(queue);
  const size_t limit = std::min<size_t>(context->device().max_buffer_bytes, 1 << 30) / 4;
  for (size_t words = ceil_div(bytes, 4); words > 0; words -= std::min(words, limit)) {
    queue.clear(buffers.emplace_back(context, 4 * std::min(words, limit), "the model"));
  }
  queue.wait();
}

}  // namespace

void bind_opencl(py::module_ module) {
  py::register_local_exception_translator(translate_exception);
  py::class_<Device>(module, "Device")
      .def_readonly("platform", &Device::platform)
      .def_readonly("name", &Device::name)
      .def_readonly("version", &Device::version)
      .def_readonly("driver", &Device::driver)
      .def_readonly("extensions", &Device::extensions)
      .def_readonly("is_gpu", &Device::is_gpu)
      .def_readonly("is_cpu", &Device::is_cpu)
      .def_readonly("shares_memory", &Device::shares_memory)
      .def_readonly("compute_units", &Device::compute_units)
      .def_readonly("max_group", &Device::max_group)
      .def_readonly("memory_bytes", &Device::memory_bytes);
  module.def("find_devices", find_devices, ReleaseGil());
  py::classh<Context>(module, "Context")
      .def(py::init(&open_context), "device"_a, "group"_a, "options"_a, "warp_tiles"_a, "get_source"_a.none(false),
           "load_binary"_a.none(false), "save_binary"_a.none(false))
      .def_property_readonly("used_bytes", &Context::used_bytes)
      .def("probe_memory", probe_memory, ReleaseGil())
      .def("measure_bandwidth", measure_bandwidth, "max_bytes"_a = SIZE_MAX, ReleaseGil())
      .def(
          "upload",
          [](const std::shared_ptr<Context>& context, const Matrix& matrix) {
            return std::make_shared<Weights>(context, matrix);
          },
          ReleaseGil());
  py::classh<Weights>(module, "Weights").def_property_readonly("metadata", [](const Weights& weights) {
    return std::const_pointer_cast<Matrix>(weights.metadata);
  });
  py::class_<OpenClExecutor, Executor>(module, "Executor")
      .def(py::init([](const Program& program, std::shared_ptr<Context> context,
                       const std::vector<std::shared_ptr<Weights>>& weights, const std::string& name,
                       int max_batch_tokens, const std::string& kv_cache_dtype, bool timed) {
             const KVCacheDtype dtype = parse_kv_cache_dtype(kv_cache_dtype);
             require(dtype != KVCacheDtype::kInt8, "kv_cache_dtype is int8, which OpenCL does not support");
             Program copy = program;
             const WithoutGil released;
             return std::make_unique<OpenClExecutor>(std::move(copy), context, weights, name, max_batch_tokens, dtype,
                                                     timed);
           }),
           "program"_a, "context"_a.none(false), "weights"_a, "name"_a, "max_batch_tokens"_a, "kv_cache_dtype"_a,
           "timed"_a = false);
}

}  // namespace edgeinfer
