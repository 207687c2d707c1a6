// Launches a kernel that Triton compiled (python/narrowgauge/jax/triton_extensions.py).
//
// The call carries the binary. Its last result is the kernel's scratch memory.
#include <limits>
#include <vector>

#include "bindings/xla_frame.h"
#include "core/error.h"
#include "runtime/cache.h"
#include "runtime/cuda/driver.h"
#include "runtime/immortal.h"

namespace ng::bindings {
namespace {

enum LaunchField : uint8_t { kBlocksX, kBlocksY, kBlocksZ, kThreads, kSharedMemory, kCluster, kFieldCount };

CUfunction load(const XlaFrame& frame, int shared_memory) {
  const cuda::Driver& api = cuda::driver();
  const std::string binary(frame.text("binary"));  // The copy is aligned.
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  cuda::check(api.cuModuleLoadData(&module, binary.data()), "load a Triton kernel");
  cuda::check(api.cuModuleGetFunction(&function, module, std::string(frame.text("name")).c_str()),
              "find a Triton kernel");
  cuda::check(
      api.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_memory),
      "give a Triton kernel the shared memory that its blocks and stages need");
  return function;
}

void launch(const XlaFrame& frame) {
  static auto& functions = immortal<Cache<CUfunction>>(std::numeric_limits<size_t>::max());
  const std::span<const int32_t> fields = frame.integers("launch");
  ensure(fields.size() == kFieldCount, "a Triton kernel has its grid");
  const auto field = [&](LaunchField which) { return static_cast<unsigned>(fields[which]); };
  const int device = frame.device();
  const cuda::ContextGuard context(device);
  CUfunction function = *functions.get(std::to_string(device).append(" ").append(frame.text("digest")), [&] {
    return std::make_shared<CUfunction>(load(frame, fields[kSharedMemory]));
  });
  if (!frame.executes() || field(kBlocksX) == 0 || field(kBlocksY) == 0 || field(kBlocksZ) == 0) return;

  std::vector<void*> addresses;
  const std::vector<void*> operands = frame.operands_in_place(true);
  const int64_t count = frame.operand_count();
  for (const int32_t index : frame.integers("buffers"))
    addresses.push_back(index < count ? operands[index] : frame.result(index - count).data);
  addresses.push_back(nullptr);  // The profiler's scratch memory.
  std::vector<void*> arguments;
  arguments.reserve(addresses.size());
  for (void*& address : addresses) arguments.push_back(static_cast<void*>(&address));

  CUlaunchAttribute cluster{};
  cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  cluster.value.clusterDim = {field(kCluster), 1, 1};
  const CUlaunchConfig config{field(kBlocksX) * field(kCluster),
                              field(kBlocksY),
                              field(kBlocksZ),
                              field(kThreads),
                              1,
                              1,
                              field(kSharedMemory),
                              static_cast<CUstream>(frame.stream()),
                              &cluster,
                              field(kCluster) > 1 ? 1U : 0U};
  cuda::check(cuda::driver().cuLaunchKernelEx(&config, function, arguments.data(), nullptr),
              "launch a Triton kernel");
}

}  // namespace
}  // namespace ng::bindings

extern "C" [[gnu::visibility("default")]] XLA_FFI_Error* ng_xla_launch_triton(
    const XLA_FFI_CallFrame* frame) {
  return ng::bindings::XlaFrame(*frame).serve(ng::bindings::launch);
}
