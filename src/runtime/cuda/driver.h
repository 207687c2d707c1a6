// The CUDA driver, opened on first use.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <string>

#include "runtime/library.h"

namespace ng::cuda {

struct Driver {
  Library library{{"The NVIDIA driver",
                   {"libcuda.so.1"},
                   {},
                   "Install a driver for CUDA 12.1 or later, or use the CPU."}};
  NG_IMPORT(cuInit);
  NG_IMPORT(cuDriverGetVersion);
  NG_IMPORT(cuGetErrorString);
  NG_IMPORT(cuDeviceGetCount);
  NG_IMPORT(cuDeviceGet);
  NG_IMPORT(cuDeviceGetName);
  NG_IMPORT(cuDeviceGetAttribute);
  NG_IMPORT(cuDevicePrimaryCtxRetain);
  NG_IMPORT(cuCtxGetCurrent);
  NG_IMPORT(cuCtxSetCurrent);
  NG_IMPORT(cuModuleLoadData);
  NG_IMPORT(cuModuleGetFunction);
  NG_IMPORT(cuFuncGetAttribute);
  NG_IMPORT(cuFuncSetAttribute);
  NG_IMPORT(cuLaunchKernel);
  NG_IMPORT(cuLaunchKernelEx);
  NG_IMPORT(cuStreamCreate);
  NG_IMPORT(cuStreamDestroy);
  NG_IMPORT(cuStreamSynchronize);
  NG_IMPORT(cuThreadExchangeStreamCaptureMode);
  NG_IMPORT(cuStreamIsCapturing);
  NG_IMPORT(cuStreamBeginCapture);
  NG_IMPORT(cuStreamEndCapture);
  NG_IMPORT(cuGraphInstantiateWithFlags);
  NG_IMPORT(cuGraphLaunch);
  NG_IMPORT(cuGraphDestroy);
  NG_IMPORT(cuGraphExecDestroy);
  NG_IMPORT(cuMemcpyAsync);
  NG_IMPORT(cuMemsetD8Async);
  NG_IMPORT(cuMemsetD2D8Async);
  NG_IMPORT(cuMemAllocAsync);
  NG_IMPORT(cuMemFreeAsync);
};

const Driver& driver();
LibraryInfo driver_info();
// Throws unless `result` is success. `action` completes "failed to".
void check(CUresult result, const char* action);

struct Device {
  CUdevice handle;
  std::string name;
  int architecture;  // 10 * major + minor.
  int multiprocessors;
  int64_t shared_memory;
};

int device_count();
const Device& device(int ordinal);

// Makes a device's primary context current. Every entry needs one, since frameworks call from many threads.
class ContextGuard {
 public:
  explicit ContextGuard(int ordinal);
  ~ContextGuard();
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;

 private:
  CUcontext displaced_ = nullptr;
};

// Zeroes `rows` runs of `row_bytes` that are `pitch` bytes apart.
void fill_zero(void* data, int64_t rows, int64_t row_bytes, int64_t pitch, void* stream);

}  // namespace ng::cuda
