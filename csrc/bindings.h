// Helpers shared by the files that define edgeinfer._core.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/executor.h"

namespace py = pybind11;

namespace edgeinfer {

// pybind11 copies an argument that is not C-contiguous or not aligned.
template <class T>
using Array = py::array_t<T, py::array::c_style | int{py::detail::npy_api::NPY_ARRAY_ALIGNED_}>;

// Index arrays must be copied: once the GIL is released, another thread could modify them after validation.
template <class T>
std::vector<T> to_vector(const Array<T>& array) {
  return {array.data(), array.data() + array.size()};
}

template <class T>
std::vector<T> to_vector(const std::optional<Array<T>>& array) {
  return array ? to_vector(*array) : std::vector<T>();
}

// Like py::cast, but a failure raises TypeError that names the parameter.
template <class T>
T convert(py::handle source, const char* name) {
  py::detail::make_caster<T> caster;
  if (!caster.load(source, true)) throw py::type_error(std::string(name) + " has the wrong type or is out of range");
  return py::detail::cast_op<T>(std::move(caster));
}

template <class Enum>
Enum parse_enum(const std::string& text, const char* name, std::initializer_list<std::pair<const char*, Enum>> values) {
  for (const auto& [value_name, value] : values) {
    if (text == value_name) return value;
  }
  throw_invalid_argument(name, "='", text, "' is not a known value");
}

KVCacheDtype parse_kv_cache_dtype(const std::string& name);

void bind_program(py::module_& module);
void bind_executor(py::module_& module);
void bind_images(py::module_& module);
void bind_opencl(py::module_ module);
void bind_rknpu(py::module_ module);

}  // namespace edgeinfer
