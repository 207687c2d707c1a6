// Python's entry to what the library knows of the machine.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>

#include "bindings/errors.h"
#include "bindings/specs.h"
#include "ops/attention/attention.h"
#include "ops/attention/cudnn.h"
#include "ops/gemm/gemm.h"
#include "ops/gemm/tensor_cores.h"
#include "runtime/cpu/blas.h"
#include "runtime/cpu/threads.h"
#include "runtime/cuda/compiler.h"
#include "runtime/cuda/disk_cache.h"
#include "runtime/cuda/driver.h"

namespace ng::bindings {
namespace {

Fields library_info(const std::string& name) {
  const LibraryInfo info = translating_errors([&] {
    if (name == "OpenBLAS") return cpu::blas_info();
    if (name == "CUDA driver") return cuda::driver_info();
    if (name == "NVRTC") return cuda::nvrtc_info();
    if (name == "cuBLASLt") return ops::cublas_info();
    ensure(name == "cuDNN", "a library has a known name");
    return ops::cudnn_info();
  });
  return {{"version", info.version}, {"path", info.path}};
}

int device_count() { return translating_errors(cuda::device_count); }

Fields device_info(int ordinal) {
  const Target target = translating_errors([&] { return Target::gpu(ordinal); });
  return {{"name", cuda::device(ordinal).name},    {"architecture", target.architecture},
          {"capability", target.capability},       {"multiprocessors", target.multiprocessors},
          {"shared_memory", target.shared_memory}, {"fp8_tensor_cores", target.has_fp8_tensor_cores()}};
}

void check_compiler(int ordinal) {
  translating_errors([&] { cuda::check_compiler(Target::gpu(ordinal).architecture); });
}

// The back end of the forward pass at a typical training shape.
std::string attention_path(int ordinal) {
  return translating_errors([&] {
    Program program(Target::gpu(ordinal));
    const auto at_size = [&](int64_t size) {
      const Tensor heads = program.temporary(DType::kBFloat16, {2, 4096, 8, size});
      return ops::attention_backend(program.target(), "attention", {heads, heads, heads}, false);
    };
    const std::string usual = at_size(128);
    const std::string other = at_size(96);  // No pipelined kernel takes it.
    return usual == other ? usual : format("{}, or else {}", usual, other);
  });
}

// The tensor cores for a quantizer's products, by their place in TensorCores, and why they are not used.
Fields tensor_cores(int ordinal, const Fields& description) {
  return translating_errors([&]() -> Fields {
    const Target target = Target::gpu(ordinal);
    const ops::Quantizer quantizer = read_quantizer({description, {}});
    const ops::TensorCores cores = ops::tensor_cores_for(target, quantizer.blocks(), quantizer.power_of_two);
    return {{"kind", static_cast<int>(cores)}, {"fault", ops::self_check(target, cores)}};
  });
}

void limit_device(int capability, int64_t shared_memory) {
  translating_errors([&] { set_device_limits({capability, shared_memory}); });
}

std::string kernel_cache_folder() { return cuda::DiskCache::default_folder(); }

}  // namespace
}  // namespace ng::bindings

TVM_FFI_DLL_EXPORT_TYPED_FUNC(library_info, ng::bindings::library_info);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(device_count, ng::bindings::device_count);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(device_info, ng::bindings::device_info);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(check_compiler, ng::bindings::check_compiler);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(attention_path, ng::bindings::attention_path);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cudnn_graphs_built, ng::ops::cudnn::graphs_built);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(tensor_cores, ng::bindings::tensor_cores);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(limit_device, ng::bindings::limit_device);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(kernel_cache_folder, ng::bindings::kernel_cache_folder);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(thread_count, ng::cpu::thread_count);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_package_folder, ng::add_package_folder);
