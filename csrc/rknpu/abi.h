// Declarations for the subset of librknnrt.so's matmul API that we call. The ABI is the same from 2.1.0 to 2.3.2.
#pragma once

#include <cstddef>
#include <cstdint>

namespace edgeinfer::rknpu::abi {

using Handle = uint64_t;

constexpr int32_t kInt8Matmul = 2;  // int8 times int8, accumulated in int32
constexpr int32_t kInt8Tensor = 2;
constexpr int32_t kInt32Tensor = 6;
constexpr int16_t kNativeLayout = 1;
constexpr int32_t kSyncToDevice = 1;
constexpr int kFailure = -1;

// rknn_matmul_info. The quantization fields must stay zero: if set, some runtimes report success and return zeros.
struct MatmulInfo {
  int32_t m = 0;
  int32_t k = 0;
  int32_t n = 0;
  int32_t type = kInt8Matmul;
  int16_t b_layout = kNativeLayout;
  int16_t b_quantization = 0;
  int16_t ac_layout = kNativeLayout;
  int16_t ac_quantization = 0;
  int32_t domain = 0;
  int16_t group_size = 0;
  int8_t reserved[34] = {};
};

// rknn_matmul_shape
struct Shape {
  int32_t m, k, n;
};

// rknn_matmul_tensor_attr
struct TensorAttributes {
  char name[256];
  uint32_t rank;
  uint32_t dims[16];
  uint32_t size_bytes;
  int32_t type;
};

// rknn_tensor_mem
struct TensorMemory {
  void* address;
  uint64_t physical_address;
  int32_t file_descriptor;
  int32_t offset;
  uint32_t size_bytes;
  uint32_t flags;
  void* private_data;
};

static_assert(sizeof(MatmulInfo) == 64 && offsetof(MatmulInfo, domain) == 24);
static_assert(sizeof(TensorAttributes) == 332 && sizeof(TensorMemory) == 40);

// Each function returns 0 or a negative error code, except `create_memory`, which returns null on failure.
struct FunctionTable {
  int (*create_context)(Handle*, MatmulInfo*, int shape_count, Shape*, TensorAttributes* a_b_c_by_shape);
  int (*select_shape)(Handle, Shape*);
  int (*destroy_context)(Handle);
  int (*set_core_mask)(Handle, int32_t);
  int (*bind_memory)(Handle, TensorMemory*, TensorAttributes*);
  int (*run_matmul)(Handle);
  TensorMemory* (*create_memory)(Handle, uint32_t size_bytes);
  int (*destroy_memory)(Handle, TensorMemory*);
  int (*sync_memory)(Handle, TensorMemory*, int32_t direction);
};

}  // namespace edgeinfer::rknpu::abi
