// What planning knows of the device that a program will run on.
#pragma once

#include <cstdint>
#include <string>

namespace ng {

struct Target {
  bool cuda = false;
  // The CUDA device's ordinal. Negative for a GPU that is only described: its programs compile, but cannot
  // run.
  int device = -1;
  int architecture = 0;  // What kernels are compiled for, as 10 * major + minor.
  int capability = 0;    // What dispatch may use: `architecture`, or less under DeviceLimits.
  int multiprocessors = 0;
  int64_t shared_memory = 0;  // The most bytes that dispatch may give one block.

  bool has_device() const { return device >= 0; }
  bool has_fp8_tensor_cores() const { return capability >= 89; }
  // Hopper alone has it: later architectures do not.
  bool has_wgmma() const { return architecture == 90 && capability == 90; }
  // How many blocks with `bytes` of shared memory each fit on a multiprocessor.
  int64_t blocks_that_fit(int64_t bytes) const {
    constexpr int64_t kReserved = 1024;  // By the driver, for each block.
    return (shared_memory + kReserved) / (bytes + kReserved);
  }
  bool operator==(const Target&) const = default;
  // This target under the caps of set_device_limits().
  Target limited() const;

  static Target cpu() { return {}; }
  static Target gpu(int device);
  // A GPU that need not be present, with the least shared memory that any supported one has.
  static Target described_gpu(int architecture);
};

// Caps on what dispatch sees, so that one GPU can run the paths of a lesser one. Zero means no cap.
struct DeviceLimits {
  int capability = 0;
  int64_t shared_memory = 0;
};

// Applies to programs planned from now on.
void set_device_limits(DeviceLimits limits);

}  // namespace ng
