// Python bindings for edgeinfer._core.rknpu. edgeinfer/_rknpu.pyi documents them.
#include "bindings.h"

#include "cpu/executor.h"
#include "gil.h"
#include "rknpu/npu.h"

using namespace py::literals;

namespace edgeinfer {
namespace rknpu {
namespace {

std::shared_ptr<Npu> open_npu(const KernelSet& kernels, std::string library, std::string lock_path, std::string chip,
                              int domain_count, double timeout_seconds, bool allow_cpu_fallback) {
  const WithoutGil released;
  const Npu::Settings settings = {library, lock_path, chip, domain_count, timeout_seconds, allow_cpu_fallback};
  return std::make_shared<Npu>(settings, kernels);
}

void attach_executor(Npu& npu, CpuExecutor& executor, int min_rows) {
  const WithoutGil released;
  executor.attach_accelerator(npu, min_rows, [&] {
    released.interrupt([] {
      if (PyErr_CheckSignals()) throw py::error_already_set();
    });
  });
}

py::tuple convert_layouts(const Array<int8_t>& a, const Array<int8_t>& b, const Array<int32_t>& c) {
  require(a.ndim() == 2 && b.ndim() == 2 && a.size() <= kMaxSize && b.size() <= kMaxSize && c.size() <= kMaxSize,
          "a and b must be two-dimensional, and no array may exceed the maximum size");
  const int m = a.shape(0), k = a.shape(1), n = b.shape(0);
  require(m && k && b.shape(1) == k && k % kTileSize == 0 && n == kPanel && c.size() == m * n,
          "expected a of (m, k), b of (64, k) and c of m * 64 elements, with k a multiple of 32");
  Array<int8_t> native_a(a.size()), native_b(b.size());
  Array<int32_t> sums({m, n});
  for (int row = 0; row < m; ++row) write_inputs(a.data(row), k, row, m, native_a.mutable_data());
  for (int output = 0; output < n; ++output) write_weights(b.data(output), k, output, native_b.mutable_data());
  const int32_t* source = c.data();
  read_sums({&source, 1}, m, 0, {0, m}, sums.mutable_data());
  return py::make_tuple(native_a, native_b, sums);
}

void translate_exception(std::exception_ptr exception) {
  try {
    if (exception) std::rethrow_exception(exception);
  } catch (const NpuError& error) {
    // The message may contain a path that is not valid UTF-8.
    const auto message = py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(error.what()));
    py::set_error(py::module_::import("edgeinfer.common.errors").attr("DeviceError"), message);
  }
}

}  // namespace
}  // namespace rknpu

void bind_rknpu(py::module_ module) {
  using namespace rknpu;
  py::register_local_exception_translator(translate_exception);
  py::classh<Npu>(module, "Npu")
      .def(py::init(&open_npu), "kernels"_a, "library"_a, "lock_path"_a, "chip"_a, "domain_count"_a,
           "timeout_seconds"_a, "allow_cpu_fallback"_a)
      .def_property_readonly("chip", [](const Npu& npu) { return npu.chip().name; })
      .def_property_readonly("core_count", [](const Npu& npu) { return npu.chip().core_count; })
      .def_property_readonly("fallback_reason", &Npu::fallback_reason)
      .def("attach_executor", attach_executor, "executor"_a, "min_rows"_a)
      .def("close", [](Npu& npu) {
        const WithoutGil released;
        npu.close();
      });
  module.def("convert_layouts", convert_layouts);
}

}  // namespace edgeinfer
