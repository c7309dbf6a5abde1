#include "opencl/weights.h"

#include <algorithm>
#include <cstring>

namespace edgeinfer::opencl {
namespace {

using Line = uint32_t __attribute__((vector_size(4 * STRIP), aligned(1), may_alias));  // a word of each output

constexpr size_t kUploadBytes = 4 << 20;
static_assert(kGroupScales == GroupScales{6, 7, 8, 9, 10, 11, 13, 15, -6, -7, -8, -9, -10, -11, -13, -15},
              "cl/matmul.cl hard-codes these values");

size_t strip_bytes(const Matrix& matrix) {
  const size_t scales = is_quantized(matrix.format()) ? sizeof(Line) : 0;
  const size_t indices = matrix.format() == Format::kInt4 ? matrix.depth() / kBlock : 0;
  return round_up(scales + STRIP * (matrix.row_bytes() + indices), sizeof(Line));
}

void pack_floats(const Matrix& matrix, int output, uint8_t* to) {
  const size_t size = get_stored_bytes(matrix.format(), 1);
  const uint8_t* from = matrix.data(output - output % kPanel) + output % kPanel * size;
  for (int k = 0; k < matrix.k(); ++k) std::memcpy(to + k * STRIP * size, from + k * kPanel * size, STRIP * size);
}

void pack_integers(const Matrix& matrix, int output, uint8_t* to) {
  const int strip = matrix.layout().strip, within = output % strip, depth = matrix.depth();
  const uint32_t xor_mask_i8 = matrix.layout().xor_mask_i8 * 0x01010101u,
                 xor_mask_i4 = matrix.layout().xor_mask_i4 * 0x01010101u;
  std::memcpy(to, matrix.scales() + output, sizeof(Line));
  Line* lines = reinterpret_cast<Line*>(to) + 1;
  auto line = [&](const uint8_t* start, int index) {
    return reinterpret_cast<const Line*>(start + 4 * (index * strip + within));
  };
  if (matrix.format() == Format::kInt8) {
    for (int quad = 0; quad < depth / 4; ++quad) lines[quad] = *line(matrix.data(output - within), quad) ^ xor_mask_i8;
    return;
  }
  auto block = [&](int octet, int plane) {
    return matrix.data(output - within, plane) + octet / 8 * strip * (kBlock / 2 + 1);
  };
  for (int octet = 0; octet < depth / 8; ++octet) {
    const Line codes = *line(block(octet, 0) + strip, octet % 8) ^ xor_mask_i4;
    if (matrix.format() == Format::kInt4) {
      lines[octet] = codes ^ 0x88888888;
      if (octet % 8) continue;
      std::memcpy(reinterpret_cast<uint8_t*>(lines + depth / 8) + octet / 8 * STRIP, block(octet, 0) + within, STRIP);
    } else {  // recombine the two planes into int8
      const Line low = *line(block(octet, 1) + strip, octet % 8) ^ xor_mask_i4 ^ 0x88888888;
      lines[2 * octet] = (codes << 4 & 0xf0f0f0f0) | (low & 0x0f0f0f0f);
      lines[2 * octet + 1] = (codes & 0xf0f0f0f0) | (low >> 4 & 0x0f0f0f0f);
    }
  }
}

}  // namespace

Weights::Weights(const std::shared_ptr<Context>& context, const Matrix& matrix)
    : context(context),
      metadata(matrix.clone_metadata()),
      format(matrix.format() == Format::kInt8Planes ? INT8 : static_cast<int>(matrix.format())) {
  require(matrix.data(0) && !matrix.external_storage(), "the matrix has moved to a device");
  const bool quantized = is_quantized(matrix.format());
  const size_t bytes = strip_bytes(matrix), max_row_bytes = (quantized ? 1 : 4) * matrix.depth() + 4;
  strip_words = bytes / 4;
  chunk_outputs =
      std::clamp<size_t>(context->device().max_buffer_bytes / max_row_bytes, kPanel, kMaxSize) / kPanel * kPanel;
  const int outputs = matrix.panels() * kPanel,
            strips_per_upload = std::min<int>(outputs / STRIP, ceil_div(kUploadBytes, bytes));
  std::vector<uint8_t> staged(strips_per_upload * bytes);
  Queue queue(context);
  const Queue::Scope scope(queue);
  for (int first = 0; first < outputs; first += chunk_outputs) {
    const int strips = std::min(chunk_outputs, outputs - first) / STRIP;
    chunks.emplace_back(context, strips * bytes, "a matrix");
    for (int start = 0; start < strips; start += strips_per_upload) {
      const int count = std::min(strips_per_upload, strips - start);
      for (int i = 0; i < count; ++i) {
        (quantized ? pack_integers : pack_floats)(matrix, first + (start + i) * STRIP, &staged[i * bytes]);
      }
      queue.write(chunks.back(), start * bytes, count * bytes, staged.data());
      queue.wait();
    }
  }
}

}  // namespace edgeinfer::opencl
