#pragma once

#include "opencl/params.h"
#include "opencl/queue.h"

namespace edgeinfer::opencl {

// A matrix on the device, in the layout that cl/matmul.cl describes. It has no reference to the host's copy.
struct Weights {
  Weights(const std::shared_ptr<Context>& context, const Matrix& matrix);

  std::shared_ptr<Context> context;
  std::shared_ptr<const Matrix> metadata;  // represents it in a program
  int format, strip_words;
  // A matrix above the device's buffer size limit is split into chunks. Matrices of equal depth are split at the same
  // outputs, whatever their format.
  int chunk_outputs;
  std::vector<Memory> chunks;
};

}  // namespace edgeinfer::opencl
