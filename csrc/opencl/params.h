#pragma once

#include "core/batch.h"
#include "core/program.h"

namespace edgeinfer::opencl {

#include "../../cl/params.h"

static_assert(PAGE == kPageSize && BLOCK == kBlock);
static_assert(SILU == int(Function::kSilu) && GELU_TANH == int(Function::kGeluTanh) &&
              SIGMOID == int(Function::kSigmoid) && GELU == int(Function::kGelu) &&
              QUICK_GELU == int(Function::kQuickGelu));
static_assert(FLOAT32 == int(Format::kFloat32) && FLOAT16 == int(Format::kFloat16) &&
              BFLOAT16 == int(Format::kBFloat16) && INT8 == int(Format::kInt8) && INT4 == int(Format::kInt4));

}  // namespace edgeinfer::opencl
