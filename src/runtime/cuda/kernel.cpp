#include "runtime/cuda/kernel.h"

#include <atomic>
#include <future>
#include <limits>
#include <thread>
#include <vector>

#include "core/error.h"
#include "runtime/cache.h"
#include "runtime/cuda/driver.h"
#include "runtime/immortal.h"

namespace ng::cuda {
namespace {

// See overlap.cuh. Older drivers cannot put such a launch into a graph.
bool can_start_early() {
  static const bool kSupported = driver_version() >= 12030;
  return kSupported;
}

CUresult launch_early(CUfunction function, const Geometry& geometry, void** arguments, CUstream stream) {
  CUlaunchAttribute early{};
  early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{geometry.blocks, 1,      1, geometry.threads, 1, 1, geometry.shared_memory,
                              stream,          &early, 1};
  return driver().cuLaunchKernelEx(&config, function, arguments, nullptr);
}

}  // namespace

std::shared_ptr<Kernel> Kernel::get(const std::string& file, const std::string& name, const Target& target) {
  // Unbounded: a captured graph may launch a kernel at any later time, and no kernel depends on a length.
  static auto& kernels = immortal<Cache<Kernel>>(std::numeric_limits<size_t>::max());
  return kernels.get(
      format("{} {} {} {} {}", name, file, target.device, target.architecture, target.capability),
      [&] { return std::make_shared<Kernel>(file, name, target); });
}

void Kernel::prepare(std::span<const std::shared_ptr<Kernel>> kernels) {
  std::vector<Kernel*> uncompiled;
  for (const auto& kernel : kernels) {
    const std::scoped_lock lock(kernel->mutex_);
    if (kernel->binary_.cubin.empty()) uncompiled.push_back(kernel.get());
  }

  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < uncompiled.size(); i = next++) {
      Kernel& kernel = *uncompiled[i];
      const std::scoped_lock lock(kernel.mutex_);
      if (kernel.binary_.cubin.empty()) kernel.binary_ = compile(kernel.file_, kernel.name_, kernel.target_);
    }
  };
  std::vector<std::future<void>> workers;
  const size_t threads = std::min<size_t>(uncompiled.size(), std::thread::hardware_concurrency());
  for (size_t i = 1; i < threads; ++i) workers.push_back(std::async(std::launch::async, work));
  work();
  for (auto& worker : workers) worker.get();

  for (const auto& kernel : kernels) kernel->load();
}

void Kernel::load() {
  const std::scoped_lock lock(mutex_);
  if (function_ != nullptr || !target_.has_device()) return;
  const Driver& api = driver();
  const ContextGuard context(target_.device);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  check(api.cuModuleLoadData(&module, binary_.cubin.data()), "load a kernel");
  check(api.cuModuleGetFunction(&function, module, binary_.symbol.c_str()), "find a kernel");
  int fixed = 0;
  check(api.cuFuncGetAttribute(&fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), "inspect a kernel");
  const int most = static_cast<int>(device(target_.device).shared_memory) - fixed;
  check(api.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most),
        "raise a kernel's shared memory limit");
  function_ = function;
}

void Kernel::launch(const Geometry& geometry, void** arguments, void* stream) const {
  const CUresult result = geometry.early && can_start_early()
                              ? launch_early(function_, geometry, arguments, static_cast<CUstream>(stream))
                              : driver().cuLaunchKernel(function_, geometry.blocks, 1, 1, geometry.threads, 1,
                                                        1, geometry.shared_memory,
                                                        static_cast<CUstream>(stream), arguments, nullptr);
  if (result != CUDA_SUCCESS) check(result, ("launch " + name_).c_str());
}

}  // namespace ng::cuda
