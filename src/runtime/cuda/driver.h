// The CUDA driver, opened on first use.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <string>

#include "runtime/library.h"

namespace ng::cuda {

// What a driver of any age can say of itself and its devices.
struct Inventory {
  Library library{
      {"The NVIDIA driver",
       {"libcuda.so.1"},
       {},
       "Install a driver for CUDA 12.1 or later, pass the GPU into the container, or use the CPU."}};
  NG_IMPORT(cuInit);
  NG_IMPORT(cuDriverGetVersion);
  NG_IMPORT(cuGetErrorString);
  NG_IMPORT(cuDeviceGetCount);
  NG_IMPORT(cuDeviceGet);
  NG_IMPORT(cuDeviceGetName);
  NG_IMPORT(cuDeviceGetAttribute);
};

struct Driver : Inventory {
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

// These two throw if the driver is absent or too old.
const Driver& driver();
LibraryInfo driver_info();
// 1000 * major + 10 * minor of the newest CUDA that the driver serves, or 0 if there is none. It does not
// start the driver.
int driver_version();
// For messages, a sentence that names the GPUs and the driver's version.
std::string describe_machine();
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
