// A pass, recorded once and run many times.
//
// Planning an op checks its arguments, chooses its kernels and appends steps to a Program. finish() then lays
// the temporaries out in two arenas, and run() fills in pointers and makes the launches. The caller owns all
// memory: run() neither allocates device memory nor waits for the device.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/arguments.h"
#include "runtime/target.h"

namespace ng {

namespace cuda {
class Kernel;
}

// A CUstream; ignored on the CPU.
using Stream = void*;

struct Launch {
  std::string file;    // The embedded source, such as "ops/norm/norm.cu".
  std::string kernel;  // An instance of a kernel in it. Never specialise on a length or a row count.
  int64_t blocks = 0;  // Grids have one dimension, the only one that is not limited to 65,535.
  int threads = 0;
  int64_t shared_memory = 0;  // Dynamic, in bytes.
  bool early = false;         // It may start before the kernel ahead of it has ended: see cuda/overlap.cuh.
};

class Program {
 public:
  // `arguments` holds the address of each of the step's parameter structs.
  using Body = std::function<void(void** arguments, Stream stream)>;

  explicit Program(const Target& target) : target_(target) {}
  // A program that can use the tensors which the finished program `earlier` kept. Its first slots are
  // earlier.kept_slots().
  static Program after(const Program& earlier);

  const Target& target() const { return target_; }

  // Memory that the caller supplies, to be read or written. Each call takes the next slot.
  Tensor argument(DType dtype, const Dims& shape, const Dims& strides, int64_t alignment);
  // Contiguous memory that lives from the first step that uses it to the last.
  Tensor temporary(DType dtype, const Dims& shape);
  // A temporary that is zero when the program starts. One fill serves them all.
  Tensor zeros(DType dtype, const Dims& shape);
  // Makes a temporary an output for the caller to allocate, and returns its index. `tensor` covers all of it,
  // with its axes in any order, or repeats its one element.
  int publish(const Tensor& tensor);
  // Preserves a tensor for a later program: a temporary moves to the saved arena. Absent tensors are ignored.
  void keep(const Tensor& tensor);

  // Appends a CUDA kernel with these parameters. An empty grid appends nothing.
  void launch(const Launch& launch, std::vector<ArgumentBytes> arguments);
  // Appends a CPU kernel, `function(params)`, or a library call, `function(params, stream)`.
  template <class Params, class Function>
  void call(const Arguments<Params>& arguments, Function function) {
    add({arguments}, [function = std::move(function)](void** pointers, Stream stream) {
      const Params& params = *static_cast<const Params*>(*pointers);
      if constexpr (std::is_invocable_v<Function, const Params&>) {
        function(params);
      } else {
        function(params, stream);
      }
    });
  }
  void add(std::vector<ArgumentBytes> arguments, Body body);
  // Says that the last two steps may run at the same time, so that their temporaries share no memory.
  void overlap_last_steps();

  // Ends planning: places the temporaries, and compiles the kernels side by side.
  void finish();

  // Slots come in this order: inherited ones, arguments, outputs, the saved arena, the workspace.
  int slot_count() const { return given_slots_ + static_cast<int>(outputs_.size()) + 2; }
  size_t step_count() const { return steps_.size(); }
  const std::vector<Tensor>& outputs() const { return outputs_; }
  int64_t saved_bytes() const { return saved_bytes_; }
  int64_t workspace_bytes() const { return workspace_bytes_; }
  const std::vector<int>& kept_slots() const { return kept_slots_; }
  const std::vector<std::shared_ptr<cuda::Kernel>>& kernels() const { return kernels_; }

  // Outputs and arenas must be aligned to kVectorBytes, and on a GPU to kArenaAlignment.
  void run(std::span<void* const> slots, Stream stream) const;

  static constexpr int64_t kArenaAlignment = 256;

 private:
  enum class Home : uint8_t { kGiven, kOutput, kTemporary, kZeros, kGone };

  struct Buffer {
    Home home;
    int64_t bytes = 0;
    int slot = -1;
    int64_t offset = 0;
    bool kept = false;
    int first_step = -1;
    int last_step = -1;
  };

  struct Step {
    std::vector<ArgumentBytes> arguments;
    Body body;
  };

  Tensor allocate(Home home, DType dtype, const Dims& shape);
  void place_buffers();
  void place_in_workspace(std::vector<Buffer*> buffers);
  Body body_of(const Launch& launch);
  void plan_clearing();
  void run_steps(std::span<void* const> slots, Stream stream) const;

  Target target_;
  std::vector<Buffer> buffers_;
  std::vector<Step> steps_;
  std::vector<Tensor> outputs_;
  std::vector<int> kept_slots_;
  std::vector<std::shared_ptr<cuda::Kernel>> kernels_;
  Body clear_;  // Fills in the zeros on a GPU. Its argument is the workspace.
  int given_slots_ = 0;
  int64_t zero_bytes_ = 0;  // At the start of the workspace.
  int64_t saved_bytes_ = 0;
  int64_t workspace_bytes_ = 0;
};

}  // namespace ng
