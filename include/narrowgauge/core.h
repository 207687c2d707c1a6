// What every entry of the C API shares: status codes, errors, streams and the version.
//
// Tensors are DLPack's DLTensor, on the CPU or on one CUDA device, with any strides and any size, zero
// included. The caller owns them, outputs too, and no call keeps a pointer. "Wide" means float32, float16 or
// bfloat16, and "FP8" means float8_e4m3fn or float8_e5m2. An argument marked optional may be NULL. An output
// shares no memory with another argument, unless its entry says so.
//
// A struct begins with its own size, and zero is the default of every other member:
//
//   ng_gemm_options options = {.struct_size = sizeof options, .bias = &bias};
//
// Members are only ever appended, so a program keeps working with later versions of the library, and with
// earlier ones as long as the members that they lack are zero. Flags are 0 or 1.
//
// Any thread may call any entry.
#ifndef NARROWGAUGE_CORE_H_
#define NARROWGAUGE_CORE_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

#define NG_VERSION_MAJOR 0
#define NG_VERSION_MINOR 1
#define NG_VERSION_PATCH 0
#define NG_VERSION (NG_VERSION_MAJOR * 1000000 + NG_VERSION_MINOR * 1000 + NG_VERSION_PATCH)

// Later versions may add codes: treat any that is not NG_OK as a failure.
typedef int32_t ng_status;
enum {
  NG_OK = 0,
  NG_INVALID_ARGUMENT = 1,  // A shape, dtype, device or option is wrong. Nothing was written.
  NG_UNSUPPORTED = 2,       // The request makes sense, but this version or device does not serve it.
  NG_MISSING_LIBRARY = 3,   // A library that is opened at run time is absent or too old.
  NG_RUNTIME_ERROR = 4,     // The driver or a library reported a failure.
  NG_OUT_OF_MEMORY = 5      // There was no room for scratch memory.
};

// A cudaStream_t or CUstream of the device's primary context, or NULL for its default stream. A call queues
// its work there and does not wait for it. With CPU tensors it is NULL, and the call returns when it is done.
typedef void* ng_stream;

// The NG_VERSION that the library was built with.
int32_t ng_version(void);

// Why this thread's latest failed call failed, or "" if none has. Valid until its next failure.
const char* ng_last_error(void);

// Makes later calls, in the whole process, choose the paths of a lesser GPU. `compute_capability` is
// 10 * major + minor, and `shared_memory` the bytes that one block may use. Zero lifts a cap.
ng_status ng_limit_device(int32_t compute_capability, int64_t shared_memory);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_CORE_H_
