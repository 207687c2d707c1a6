// The one handler through which XLA runs every pass, on the CPU and on CUDA.
//
// A call's results are the pass's outputs, its saved arena, its workspace, and then aliases of the operands
// that it writes. It makes plain launches on XLA's stream. It is not marked for command buffers, since a
// first run makes choices that no capture allows, and it captures no graph of its own.
//
// XLA's C interface is used alone: it is all that a handler without a fixed signature needs.
#include <xla/ffi/api/c_api.h>

#include <algorithm>
#include <cfenv>
#include <new>
#include <optional>

#include "bindings/xla_plans.h"
#include "runtime/cuda/driver.h"
#include "runtime/profiler.h"

namespace ng::bindings {
namespace {

using Frame = XLA_FFI_CallFrame;

// That of JAX 0.10. XLA refuses a handler that is newer than itself, so newer headers must not raise it.
constexpr int kMinorVersion = 3;
static_assert(XLA_FFI_API_MAJOR == 0 && XLA_FFI_API_MINOR >= kMinorVersion);

void check(const Frame& frame, XLA_FFI_Error* error, std::string_view action) {
  if (error == nullptr) return;
  XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  frame.api->XLA_FFI_Error_Destroy(&args);
  fail(Fault::kRuntime, "XLA failed to {}.", action);
}

XLA_FFI_Error* error_of(const Frame& frame, const char* message, XLA_FFI_Error_Code code) {
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
  return frame.api->XLA_FFI_Error_Create(&args);
}

Stream stream_of(const Frame& frame) {
  XLA_FFI_Stream_Get_Args args{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx};
  check(frame, frame.api->XLA_FFI_Stream_Get(&args), "give its stream");
  return args.stream;
}

// XLA numbers only the devices that it was told to use, so the stream says which this is.
int device_of(Stream stream) {
  struct Api {
    const Library& library = cuda::driver().library;
    NG_IMPORT(cuStreamGetCtx);
    NG_IMPORT(cuCtxPushCurrent);
    NG_IMPORT(cuCtxPopCurrent);
    NG_IMPORT(cuCtxGetDevice);
  };
  static const Api api;
  CUcontext context = nullptr;
  CUdevice device = 0;
  cuda::check(api.cuStreamGetCtx(static_cast<CUstream>(stream), &context),
              "find the context of XLA's stream");
  cuda::check(api.cuCtxPushCurrent(context), "bind a context");
  const CUresult found = api.cuCtxGetDevice(&device);
  api.cuCtxPopCurrent(&context);
  cuda::check(found, "find the device of XLA's stream");
  return device;
}

std::string_view request_of(const Frame& frame) {
  ensure(frame.attrs.size == 1 && frame.attrs.types[0] == XLA_FFI_AttrType_STRING, "a call has its request");
  const auto& text = *static_cast<const XLA_FFI_ByteSpan*>(frame.attrs.attrs[0]);
  return {text.ptr, text.len};
}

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
  SpareWorkspace(const Frame& frame, const Program& program)
      : frame_(frame), bytes_(program.workspace_bytes()), on_device_(program.target().cuda) {
    if (!on_device_) {
      data_ = ::operator new(bytes_, kAlignment);
      return;
    }
    XLA_FFI_DeviceMemory_Allocate_Args args{XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE, nullptr,
                                            frame.ctx, bytes_, kVectorBytes};
    check(frame, frame.api->XLA_FFI_DeviceMemory_Allocate(&args), format("allocate {} bytes", bytes_));
    data_ = args.data;
  }
  // XLA reuses device memory in the order of its stream, so the launches need not have finished.
  ~SpareWorkspace() {
    if (!on_device_) {
      ::operator delete(data_, kAlignment);
      return;
    }
    XLA_FFI_DeviceMemory_Free_Args args{XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, nullptr, frame_.ctx,
                                        bytes_, data_};
    frame_.api->XLA_FFI_DeviceMemory_Free(&args);
  }
  SpareWorkspace(const SpareWorkspace&) = delete;
  SpareWorkspace& operator=(const SpareWorkspace&) = delete;

  void* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{Program::kArenaAlignment};

  const Frame& frame_;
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

void run(const Frame& frame, const XlaPlan& plan, Stream stream) {
  const Program& program = plan.pass.program;
  const Target& target = program.target();
  const int64_t alignment = target.cuda ? Program::kArenaAlignment : kVectorBytes;
  const auto suits = [&](bool holds) {
    if (!holds) fail_as_traced_elsewhere(plan.pass.op, target);
  };
  int64_t taken = 0;
  const auto next_result = [&]() -> const XLA_FFI_Buffer& {
    suits(taken < frame.rets.size);
    return *static_cast<const XLA_FFI_Buffer*>(frame.rets.rets[taken++]);
  };

  std::vector<void*> slots;
  slots.reserve(program.slot_count());
  for (const auto& [operand, offset] : plan.places) {
    ensure(operand < frame.args.size, "a request names its call's operands");
    slots.push_back(address_of(*static_cast<const XLA_FFI_Buffer*>(frame.args.args[operand]), kVectorBytes) +
                    offset);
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

void serve(const Frame& frame, bool cuda) {
  const StandardArithmetic arithmetic;
  Stream stream = cuda ? stream_of(frame) : nullptr;
  const auto plan = xla_plan(request_of(frame), cuda ? Target::gpu(device_of(stream)) : Target::cpu());
  // Before it executes, XLA initializes every call on every device. Planning there keeps the loading of a
  // kernel, which waits for the device, from meeting a collective that waits for this thread.
  if (frame.stage == XLA_FFI_ExecutionStage_EXECUTE) run(frame, *plan, stream);
}

XLA_FFI_Error* handle(const Frame& frame, bool cuda) {
  if (frame.extension_start != nullptr && frame.extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame.extension_start)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, kMinorVersion};
    metadata.traits = 0;
    metadata.state_type_id = {0};
    return nullptr;
  }
  try {
    serve(frame, cuda);
    return nullptr;
  } catch (const Error& error) {
    const bool callers = error.fault() == Fault::kInvalidArgument || error.fault() == Fault::kUnsupported;
    return error_of(frame, error.what(),
                    callers ? XLA_FFI_Error_Code_INVALID_ARGUMENT : XLA_FFI_Error_Code_INTERNAL);
  } catch (const std::exception& error) {
    return error_of(frame, error.what(), XLA_FFI_Error_Code_INTERNAL);
  }
}

}  // namespace
}  // namespace ng::bindings

extern "C" {

[[gnu::visibility("default")]] XLA_FFI_Error* ng_xla_run_on_cpu(XLA_FFI_CallFrame* frame) {
  return ng::bindings::handle(*frame, false);
}

[[gnu::visibility("default")]] XLA_FFI_Error* ng_xla_run_on_cuda(XLA_FFI_CallFrame* frame) {
  return ng::bindings::handle(*frame, true);
}
}
