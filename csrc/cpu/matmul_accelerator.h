// The CPU executor's interface to an accelerator that only runs int8 matmuls. The accelerator returns exact int32
// accumulators and the executor applies its own epilogue, so results do not depend on which device computed them.
#pragma once

#include <functional>

#include "core/pool.h"
#include "cpu/kernel_set.h"

namespace edgeinfer {

class MatmulAccelerator {
 public:
  // A linear stage's tasks are the panels of its matmuls, in order. A task also covers the same panel of `factor`.
  struct Matmul {
    std::shared_ptr<const Matrix> weight, factor;  // `factor` may be null
    bool operator==(const Matmul&) const = default;
  };
  using Matmuls = std::vector<Matmul>;

  // One linear stage on the accelerator. Call `begin`, then `set_input` for every slot (quantized row), then `run`.
  // After a device fault, `begin` and `run` throw or return false. If they return false, the CPU runs the whole stage.
  class Stage {
   public:
    virtual ~Stage() = default;
    virtual bool begin(int input_row_count) = 0;
    // Copies a slot's codes while they are in L1. Threads may set different slots concurrently.
    virtual void set_input(int slot, const int8_t* codes) = 0;
    // Calls `finish` for each range of tasks whose results are ready, while the accelerator computes the next range.
    virtual bool run(const std::function<void(Span tasks)>& finish) = 0;
    // Copies a task's accumulators to `sums`, as [slots][kPanel]. Any thread may call it during `finish`.
    virtual void read_results(int task, bool is_factor, Span slots, int32_t* sums) const = 0;
  };

  virtual ~MatmulAccelerator() = default;
  virtual std::string name() const = 0;
  // Uploads the matrices using `pool`, which the caller has leased. Returns one entry per stage, which is null for a
  // stage that stays on the CPU, including every stage without matmuls.
  virtual std::vector<std::unique_ptr<Stage>> upload_stages(const std::vector<Matmuls>& stages, Pool& pool,
                                                            const std::function<void()>& poll) = 0;
};

}  // namespace edgeinfer
