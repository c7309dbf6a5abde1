// Defines edgeinfer._core and binds matrices, kernel sets and the thread pool. edgeinfer/_core.pyi documents the API.
#include "bindings.h"

#include <pybind11/native_enum.h>

#include <span>

#include "cpu/roofline.h"
#include "gil.h"

using namespace py::literals;

namespace edgeinfer {
namespace {

using OptionalFloats = std::optional<Array<float>>;

void require_shape(const py::array& array, std::initializer_list<py::ssize_t> shape, const char* message) {
  require(std::ranges::equal(shape, std::span(array.shape(), array.ndim())), message);
}

WeightRows view_weight_rows(const Array<uint8_t>& bytes, Format format) {
  require(!is_quantized(format) && bytes.ndim() == 2, "rows must be a 2D uint8 view of a matrix in a float format");
  const py::ssize_t k = bytes.shape(1) / get_stored_bytes(format, 1);
  require(bytes.shape(0) <= kMaxSize && k >= 1 && k <= kMaxDepth, "the shape of rows is out of range");
  require(bytes.shape(1) % get_stored_bytes(format, 1) == 0, "the row size is not a multiple of the size of format");
  return {format, bytes.data(), static_cast<int>(bytes.shape(0)), static_cast<int>(k)};
}

Array<float> measure_columns(const KernelSet& kernels, const Array<uint8_t>& bytes, Format format) {
  const WeightRows weights = view_weight_rows(bytes, format);
  Array<float> moments({2, weights.k});
  float* sums = moments.mutable_data();
  {
    const WithoutGil gil_release;
    std::fill_n(sums, 2 * weights.k, 0);
    kernels.measure_columns(weights, sums, sums + weights.k);
  }
  return moments;
}

py::tuple quantize(const KernelSet& kernels, const Array<uint8_t>& bytes, Format source, Format target,
                   const Array<float>& smoothing_scales, const OptionalFloats& center) {
  const WeightRows weights = view_weight_rows(bytes, source);
  require(is_quantized(target), "target is not a quantized format");
  require_shape(smoothing_scales, {weights.k}, "smoothing_scales must have shape (k,)");
  if (center) require_shape(*center, {weights.k}, "center must have shape (k,)");
  const InputTransform input_transform = {to_vector(smoothing_scales), to_vector(center)};
  const int depth = round_up(weights.k, kBlock);
  Array<uint8_t> codes({weights.rows, static_cast<int>(get_stored_bytes(target, depth))});
  Array<uint8_t> groups({weights.rows, target == Format::kInt4 ? depth / kBlock : 0});
  Array<float> scales(weights.rows);
  {
    const WithoutGil gil_release;
    std::vector<float> scratch(2 * depth);
    kernels.quantize_weights(weights, input_transform, target, codes.mutable_data(), scales.mutable_data(),
                             groups.mutable_data(), scratch.data());
  }
  return py::make_tuple(codes, scales, groups);
}

void set_rows(Matrix& matrix, int first_row, const Array<uint8_t>& codes, const OptionalFloats& scales,
              const std::optional<Array<uint8_t>>& groups) {
  require(codes.ndim() == 2 && codes.shape(0) <= kMaxSize, "codes must be a 2D array of at most 16777216 rows");
  const py::ssize_t row_count = codes.shape(0);
  require_shape(codes, {row_count, static_cast<py::ssize_t>(matrix.row_bytes())},
                "the row size of codes does not match the matrix");
  if (is_quantized(matrix.format())) {
    require(scales && groups, "a quantized matrix requires scales and groups");
    require_shape(*scales, {row_count}, "scales must have one value per row of codes");
    require_shape(*groups, {row_count, matrix.format() == Format::kInt4 ? matrix.depth() / kBlock : 0},
                  "the shape of groups does not match the matrix");
  }
  const WithoutGil gil_release;
  matrix.set_rows(first_row, row_count, codes.data(), scales ? scales->data() : nullptr,
                  groups ? groups->data() : nullptr);
}

Array<float> dequantize(const KernelSet& kernels, const Matrix& matrix, const Array<int64_t>& rows) {
  Array<float> weights({rows.size(), py::ssize_t{matrix.k()}});
  std::vector<int8_t> codes(matrix.depth());
  std::vector<float> scratch(2 * matrix.depth());
  for (py::ssize_t i = 0; i < rows.size(); ++i) {
    const int row = std::clamp<int64_t>(rows.data()[i], -1, kMaxSize);
    matrix.get_row(row, codes.data());
    kernels.dequantize(codes.data(), matrix.scales()[row], matrix.input_transform(), weights.mutable_data(i),
                       scratch.data());
  }
  return weights;
}

void bind_weights(py::module_& module) {
  py::native_enum<Format>(module, "Format", "enum.Enum")
      .value("float32", Format::kFloat32)
      .value("float16", Format::kFloat16)
      .value("bfloat16", Format::kBFloat16)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4)
      .value("int8_planes", Format::kInt8Planes)
      .finalize();
  py::classh<Matrix>(module, "Matrix")
      .def_static("bytes", [](Format format, int n, int k) { return Matrix::get_size_bytes({format, n, k}); })
      .def_property_readonly("format", &Matrix::format)
      .def_property_readonly("shape", [](const Matrix& matrix) { return std::pair(matrix.n(), matrix.k()); })
      .def_property_readonly("smoothing_scales",
                             [](const Matrix& matrix) { return matrix.input_transform().smoothing_scales; })
      .def("set_rows", set_rows, "first_row"_a, "codes"_a, "scales"_a = py::none(), "groups"_a = py::none())
      .def("set_input_transform",
           [](Matrix& matrix, const Array<float>& smoothing_scales, const OptionalFloats& center) {
             matrix.set_input_transform({to_vector(smoothing_scales), to_vector(center)});
           });
  py::class_<KernelSet, std::unique_ptr<KernelSet, py::nodelete>>(module, "KernelSet")
      .def_readonly("name", &KernelSet::name)
      .def("allocate",
           [](const KernelSet& kernels, const std::vector<std::tuple<Format, int, int>>& sizes) {
             std::vector<Matrix::Shape> shapes;
             for (const auto& [format, n, k] : sizes) shapes.push_back({format, n, k});
             return Matrix::allocate(shapes, kernels.layout);
           })
      .def("measure_columns", measure_columns)
      .def("quantize", quantize)
      .def("dequantize", dequantize);
  module.def("kernel_sets", get_supported_kernel_sets, py::return_value_policy::reference);
}

void bind_pool(py::module_& module) {
  py::classh<Pool>(module, "Pool")
      .def(py::init<int, std::vector<int>, std::vector<int>>(), "threads"_a, "cpus"_a,
           "auxiliary_cpus"_a = std::vector<int>())
      .def_property_readonly("auxiliary_task_count", &Pool::auxiliary_task_count)
      .def("stop", &Pool::stop);
  module.def("measure_roofline", [](const KernelSet& kernels, Pool& pool) {
    const WithoutGil gil_release;
    const Roofline roofline = measure_roofline(kernels, pool);
    return std::pair(roofline.bytes_per_second, roofline.int8_macs_per_second);
  });
}

}  // namespace
}  // namespace edgeinfer

PYBIND11_MODULE(_core, module) {
  edgeinfer::bind_weights(module);
  edgeinfer::bind_pool(module);
  edgeinfer::bind_program(module);
  edgeinfer::bind_executor(module);
  edgeinfer::bind_images(module);
  edgeinfer::bind_opencl(module.def_submodule("opencl"));
  edgeinfer::bind_rknpu(module.def_submodule("rknpu"));
}
