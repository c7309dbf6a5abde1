// Binds Program. One generic function fills any op struct from the fields of its Python schema.
#include <map>

#include "bindings.h"
#include "core/program.h"

using namespace py::literals;

namespace edgeinfer {
namespace {

// None becomes the zero value of an attribute: 0, an empty vector or a null pointer.
template <class T>
void read_field(py::handle source, const char* name, T& field) {
  field = source.is_none() ? T{} : convert<T>(source, name);
}

template <std::derived_from<Operand> T>
void read_field(py::handle source, const char* name, T& field) {
  field.value = source.is_none() ? kNoValue : convert<Value>(source, name);
}

void read_field(py::handle source, const char* name, std::vector<float>& field) {
  if (!source.is_none()) field = to_vector(convert<Array<float>>(source, name));
}

void read_field(py::handle source, const char* name, std::shared_ptr<const Matrix>& field) {
  if (!source.is_none()) field = convert<std::shared_ptr<Matrix>>(source, name);
}

void read_field(py::handle source, const char* name, Function& field) {
  field = parse_enum<Function>(convert<std::string>(source, name), name,
                               {{"silu", Function::kSilu},
                                {"gelu_tanh", Function::kGeluTanh},
                                {"sigmoid", Function::kSigmoid},
                                {"gelu", Function::kGelu},
                                {"quick_gelu", Function::kQuickGelu}});
}

template <class T>
Op read_op(const py::dict& fields) {
  T op = {};
  size_t field_count = 0;
  T::for_each_field(op, [&](const char* name, auto& field) {
    require(fields.contains(name), T::kName, " lacks the field ", name);
    read_field(py::object(fields[name]), name, field);
    ++field_count;
  });
  require(field_count == fields.size(), T::kName, " has fields that its C++ struct does not list");
  return op;
}

using OpReaders = std::map<std::string, Op (*)(const py::dict&)>;

template <class... Types>
OpReaders make_op_readers(std::type_identity<std::variant<Input, Types...>>) {
  return {{Types::kName, read_op<Types>}...};
}

const OpReaders kOpReaders = make_op_readers(std::type_identity<Op>());

Value add_op(Program& program, const std::string& type_name, int width, const py::dict& fields,
             const std::vector<std::string>& context_fields, const std::optional<std::pair<std::string, int>>& cache) {
  require(kOpReaders.contains(type_name), "op type '", type_name, "' has no native kernel");
  OpSchema schema = {width, context_fields, {}};
  if (cache) {
    const auto kind = parse_enum<CacheKind>(
        cache->first, "cache kind",
        {{"full", CacheKind::kFull}, {"window", CacheKind::kWindow}, {"recurrent", CacheKind::kRecurrent}});
    const int window = cache->second;
    require(kind == CacheKind::kWindow ? window > 0 : window == 0, "window=", window, " is out of range");
    schema.cache = {kind, window};
  }
  return program.add_op(kOpReaders.at(type_name)(fields), schema);
}

}  // namespace

void bind_program(py::module_& module) {
  py::set type_names;
  for (const auto& [name, reader] : kOpReaders) type_names.add(name);
  module.attr("OP_TYPES") = py::frozenset(type_names);
  py::class_<Program>(module, "Program")
      .def(py::init())
      .def("add_input", &Program::add_input)
      .def("add_op", add_op)
      .def("add_output", &Program::add_output);
}

}  // namespace edgeinfer
