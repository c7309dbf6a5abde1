#include "rknpu/self_test.h"

#include <numeric>
#include <random>

namespace edgeinfer::rknpu {
namespace {

// Several tiles in each dimension, because a single tile would hide a wrong layout.
constexpr int kInputSize = 192;

// `weights` is [kPanel][kK].
void verify_matmul_output(const MatmulJob& job, const int8_t* inputs, const int8_t* weights) {
  std::vector<int32_t> sums(job.m * kPanel);
  const int32_t* c = job.c->data<int32_t>();
  read_sums({&c, 1}, job.m, 0, {0, job.m}, sums.data());
  for (int i = 0; i < job.m * kPanel; ++i) {
    const int8_t* input_row = inputs + i / kPanel * kInputSize;
    const int32_t expected =
        std::inner_product(input_row, input_row + kInputSize, weights + i % kPanel * kInputSize, 0);
    if (sums[i] == expected) continue;
    throw NpuError("the NPU's core " + std::to_string(job.context->core()) +
                   " failed its self-test with a wrong result: " + std::to_string(sums[i]) + " instead of " +
                   std::to_string(expected));
  }
}

}  // namespace

void run_self_test(Runtime& runtime, CoreWorkers& workers, int core_count) {
  std::vector<int8_t> inputs(kMaxRows * kInputSize);
  std::vector<int8_t> weights(core_count * kPanel * kInputSize);
  std::minstd_rand random;
  std::ranges::generate(inputs, [&] { return static_cast<int>(random() % 255) - 127; });
  std::ranges::generate(weights, [&] { return static_cast<int>(random() % 256) - 128; });
  // The first sum would overflow an int16 accumulator.
  std::fill_n(inputs.begin(), kInputSize, 127);
  std::fill_n(weights.begin(), kInputSize, -128);

  // Each NPU core computes kPanel output columns.
  const Partition partition({.input_size = kInputSize, .panels_per_task = std::vector<int>(core_count, 1)}, 1,
                            core_count);
  const MatmulShape shape = partition.get_max_shard_shape();
  Domain domain(runtime, 0);
  const std::shared_ptr<const DeviceBuffer> a = domain.allocate_buffer(shape.a_bytes());
  std::vector<MatmulJob> jobs;
  for (std::shared_ptr<Context>& context : domain.create_contexts(partition, core_count, /*share_contexts=*/false)) {
    MatmulJob job = {.context = std::move(context), .m = 0, .a = a, .b = nullptr, .c = nullptr};
    job.b = domain.allocate_buffer(shape.b_bytes());
    job.c = domain.allocate_buffer(shape.c_bytes());
    for (int output = 0; output < kPanel; ++output) {
      write_weights(&weights[(jobs.size() * kPanel + output) * kInputSize], kInputSize, output, job.b->data());
    }
    job.b->sync_to_device();
    jobs.push_back(std::move(job));
  }

  // The second m checks that the weights stay bound when the shape changes, and that a run syncs its input and output.
  for (int m : {kRowBuckets.front(), kRowBuckets.back()}) {
    for (int row = 0; row < m; ++row) write_inputs(&inputs[row * kInputSize], kInputSize, row, m, a->data());
    for (MatmulJob& job : jobs) job.m = m;
    workers.run(jobs, jobs.size(), std::identity());
    for (int core = 0; core < core_count; ++core)
      verify_matmul_output(jobs[core], inputs.data(), &weights[core * kPanel * kInputSize]);
  }
}

}  // namespace edgeinfer::rknpu
