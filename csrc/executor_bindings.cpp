// Binds Executor and CpuExecutor. Each call validates its arrays and releases the GIL.
#include <pybind11/gil_safe_call_once.h>

#include "bindings.h"
#include "cpu/executor.h"
#include "gil.h"

using namespace py::literals;

namespace edgeinfer {
namespace {

// The fields of edgeinfer.backends.base.Batch, a named tuple.
enum BatchField { kInputs, kSequenceIndices, kPositions, kBlockTables, kOutputCount, kTopK, kBatchFieldCount };

const py::object& get_batch_output_type() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::object> type;
  return type
      .call_once_and_store_result([] { return py::module_::import("edgeinfer.backends.base").attr("BatchOutput"); })
      .get_stored();
}

std::vector<BlockTable> read_block_tables(py::handle source) {
  std::vector<BlockTable> tables;
  for (py::handle item : source) {
    const auto table = convert<Array<int32_t>>(item, "block_tables");
    require(table.ndim() == 2 && std::max({table.size(), table.shape(0), table.shape(1)}) <= kMaxSize,
            "a block table must have shape (sequence_count, column_count)");
    tables.push_back({to_vector(table), static_cast<int>(table.shape(0)), static_cast<int>(table.shape(1))});
  }
  return tables;
}

std::vector<Array<float>> read_inputs(const Program& program, py::handle source, int token_count) {
  const auto inputs = py::dict(py::reinterpret_borrow<py::object>(source));
  const size_t count = program.inputs().size();
  require(inputs.size() == count, "the batch has ", inputs.size(), " inputs, expected ", count);
  std::vector<Array<float>> arrays;
  arrays.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const char* name = program.input_names()[i].c_str();
    const py::handle item = PyDict_GetItemString(inputs.ptr(), name);
    require(bool(item), "input '", name, "' is missing");
    const Array<float>& array = arrays.emplace_back(convert<Array<float>>(item, name));
    const int width = program.width(program.inputs()[i]);
    require(array.ndim() == 2 && array.shape(0) == token_count && array.shape(1) == width, "input '", name,
            "' does not have shape (", token_count, ", ", width, ")");
  }
  return arrays;
}

py::object run_batch(Executor& executor, const py::tuple& fields) {
  require(fields.size() == kBatchFieldCount, "batch is not a Batch");
  const Program& program = executor.program();
  const auto sequence_indices = to_vector(convert<Array<int32_t>>(fields[kSequenceIndices], "sequence_indices"));
  const auto positions = to_vector(convert<Array<int32_t>>(fields[kPositions], "positions"));
  require(positions.size() <= kMaxSize, "positions is too long");
  require(sequence_indices.size() == positions.size(), "sequence_indices and positions differ in length");
  Batch batch = {
      .token_count = static_cast<int>(positions.size()),
      .inputs = {},
      .sequence_indices = sequence_indices.data(),
      .positions = positions.data(),
      .block_tables = read_block_tables(fields[kBlockTables]),
      .output_count = convert<int>(fields[kOutputCount], "output_count"),
      .outputs = {},
      .top_k = convert<int>(fields[kTopK], "top_k"),
  };
  require(batch.output_count >= 0 && batch.output_count <= batch.token_count, "output_count=", batch.output_count,
          " is outside [0, token_count=", batch.token_count, "]");
  const std::vector<Array<float>> inputs = read_inputs(program, fields[kInputs], batch.token_count);
  for (const Array<float>& input : inputs) batch.inputs.push_back(input.data());
  py::dict outputs;
  for (size_t i = 0; i < program.outputs().size(); ++i) {
    Array<float> output({batch.output_count, program.width(program.outputs()[i])});
    batch.outputs.push_back(output.mutable_data());
    outputs[py::str(program.output_names()[i])] = output;
  }
  bool is_finite;
  {
    const WithoutGil released;
    is_finite = executor.run(batch, [&] {
      released.interrupt([] {
        if (PyErr_CheckSignals()) throw py::error_already_set();
      });
    });
  }
  return get_batch_output_type()(outputs, is_finite);
}

Array<uint8_t> read_block(Executor& executor, int group, int block_id) {
  Array<uint8_t> data(executor.get_block_bytes(group));
  uint8_t* bytes = data.mutable_data();
  {
    const WithoutGil released;
    executor.read_block(group, block_id, bytes);
  }
  return data;
}

void write_block(Executor& executor, int group, int block_id, const Array<uint8_t>& data, int position) {
  const py::ssize_t size = executor.get_block_bytes(group);
  require(data.ndim() == 1 && data.size() == size, "data does not have shape (", size, ",)");
  const WithoutGil released;
  executor.write_block(group, block_id, data.data(), position);
}

}  // namespace

KVCacheDtype parse_kv_cache_dtype(const std::string& name) {
  return parse_enum<KVCacheDtype>(
      name, "kv_cache_dtype",
      {{"float32", KVCacheDtype::kFloat32}, {"int16", KVCacheDtype::kInt16}, {"int8", KVCacheDtype::kInt8}});
}

void bind_executor(py::module_& module) {
  using Released = py::call_guard<WithoutGil>;
  module.attr("PAGE_SIZE") = kPageSize;
  py::class_<Profile>(module, "Profile")
      .def_readonly("seconds", &Profile::seconds)
      .def_readonly("launch_count", &Profile::launch_count)
      .def_readonly("wait_count", &Profile::wait_count)
      .def_readonly("uploaded_bytes", &Profile::uploaded_bytes)
      .def_readonly("downloaded_bytes", &Profile::downloaded_bytes);
  py::class_<Executor>(module, "Executor")
      .def_property_readonly("device", &Executor::device)
      .def("run", run_batch)
      .def("get_profile", &Executor::get_profile, Released())
      .def("get_block_bytes", &Executor::get_block_bytes)
      .def("reserve_blocks", &Executor::reserve_blocks)
      .def("read_block", read_block)
      .def("write_block", write_block)
      .def("copy_block", &Executor::copy_block, Released());
  py::class_<CpuExecutor, Executor>(module, "CpuExecutor")
      .def(py::init([](const Program& program, const KernelSet& kernels, std::shared_ptr<Pool> pool,
                       int max_batch_tokens, const std::string& kv_cache_dtype) {
             return std::make_unique<CpuExecutor>(program, kernels, std::move(pool), max_batch_tokens,
                                                  parse_kv_cache_dtype(kv_cache_dtype));
           }),
           "program"_a, "kernels"_a, "pool"_a.none(false), "max_batch_tokens"_a, "kv_cache_dtype"_a);
}

}  // namespace edgeinfer
