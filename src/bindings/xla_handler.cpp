// The one handler through which XLA runs every pass, on the CPU and on CUDA.
//
// A call's results are the pass's outputs, its saved arena, its workspace, and then aliases of the operands
// that it writes. It makes plain launches on XLA's stream. It is not marked for command buffers, since a
// first run makes choices that no capture allows, and it captures no graph of its own.
#include <algorithm>
#include <cfenv>
#include <new>
#include <optional>

#include "bindings/xla_frame.h"
#include "bindings/xla_plans.h"
#include "runtime/profiler.h"

namespace ng::bindings {
namespace {

std::span<const int64_t> shape_of(const XLA_FFI_Buffer& buffer) {
  return {buffer.dims, static_cast<size_t>(buffer.rank)};
}

// XLA's threads flush denormals to zero, and MXFP8's least scale is one.
class StandardArithmetic {
 public:
  StandardArithmetic() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardArithmetic() { std::fesetenv(&callers_); }
  StandardArithmetic(const StandardArithmetic&) = delete;
  StandardArithmetic& operator=(const StandardArithmetic&) = delete;

 private:
  std::fenv_t callers_{};
};

// Serves a program that was traced where the pass needed less workspace than it does here.
class SpareWorkspace {
 public:
  SpareWorkspace(const XlaFrame& frame, const Program& program)
      : frame_(frame), bytes_(program.workspace_bytes()), on_device_(program.target().cuda) {
    if (!on_device_) {
      data_ = ::operator new(bytes_, kAlignment);
      return;
    }
    XLA_FFI_DeviceMemory_Allocate_Args args{XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE, nullptr,
                                            frame.context(), bytes_, kVectorBytes};
    frame.check(frame.api().XLA_FFI_DeviceMemory_Allocate(&args), format("allocate {} bytes", bytes_));
    data_ = args.data;
  }
  // XLA reuses device memory in the order of its stream, so the launches need not have finished.
  ~SpareWorkspace() {
    if (!on_device_) {
      ::operator delete(data_, kAlignment);
      return;
    }
    XLA_FFI_DeviceMemory_Free_Args args{XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, nullptr, frame_.context(),
                                        bytes_, data_};
    frame_.api().XLA_FFI_DeviceMemory_Free(&args);
  }
  SpareWorkspace(const SpareWorkspace&) = delete;
  SpareWorkspace& operator=(const SpareWorkspace&) = delete;

  void* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{Program::kArenaAlignment};

  const XlaFrame& frame_;
  size_t bytes_;
  bool on_device_;
  void* data_ = nullptr;
};

std::byte* address_of(const XLA_FFI_Buffer& buffer, int64_t alignment) {
  ensure(
      reinterpret_cast<intptr_t>(buffer.data) % alignment == 0 || std::ranges::count(shape_of(buffer), 0) > 0,
      "XLA aligns its buffers");
  return static_cast<std::byte*>(buffer.data);
}

void run(const XlaFrame& frame, const XlaPlan& plan, Stream stream) {
  const Program& program = plan.pass.program;
  const Target& target = program.target();
  const int64_t alignment = target.cuda ? Program::kArenaAlignment : kVectorBytes;
  const auto suits = [&](bool holds) {
    if (!holds) fail_as_traced_elsewhere(plan.pass.op, target);
  };
  int64_t taken = 0;
  const auto next_result = [&]() -> const XLA_FFI_Buffer& {
    suits(taken < frame.result_count());
    return frame.result(taken++);
  };

  std::vector<void*> slots;
  slots.reserve(program.slot_count());
  const std::vector<void*> operands = frame.operands_in_place(target.cuda);
  for (const auto& [operand, offset] : plan.places) {
    XLA_FFI_Buffer buffer = frame.operand(operand);
    buffer.data = operands[operand];
    slots.push_back(address_of(buffer, kVectorBytes) + offset);
  }
  for (const Tensor& output : program.outputs()) {
    const XLA_FFI_Buffer& buffer = next_result();
    suits(std::ranges::equal(shape_of(buffer), stored_shape(output)));
    slots.push_back(address_of(buffer, kVectorBytes));
  }
  const XLA_FFI_Buffer& saved = next_result();
  const XLA_FFI_Buffer& workspace = next_result();
  suits(saved.rank == 1 && workspace.rank == 1 && saved.dims[0] >= program.saved_bytes());
  slots.push_back(address_of(saved, alignment));
  std::optional<SpareWorkspace> spare;
  slots.push_back(workspace.dims[0] >= program.workspace_bytes() ? address_of(workspace, alignment)
                                                                 : spare.emplace(frame, program).data());
  const ProfileRange range(plan.pass.title.c_str());
  program.run(slots, stream);
}

template <bool kCuda>
void run_pass(const XlaFrame& frame) {
  const StandardArithmetic arithmetic;
  Stream stream = kCuda ? frame.stream() : nullptr;
  const auto plan = xla_plan(frame.text("request"), kCuda ? Target::gpu(frame.device()) : Target::cpu());
  if (frame.executes()) run(frame, *plan, stream);
}

}  // namespace
}  // namespace ng::bindings

extern "C" {

[[gnu::visibility("default")]] XLA_FFI_Error* ng_xla_run_on_cpu(const XLA_FFI_CallFrame* frame) {
  return ng::bindings::XlaFrame(*frame).serve(ng::bindings::run_pass<false>);
}

[[gnu::visibility("default")]] XLA_FFI_Error* ng_xla_run_on_cuda(const XLA_FFI_CallFrame* frame) {
  return ng::bindings::XlaFrame(*frame).serve(ng::bindings::run_pass<true>);
}
}
