#include "runtime/target.h"

#include <algorithm>
#include <mutex>

#include "core/error.h"
#include "runtime/cuda/driver.h"
#include "runtime/fork.h"

namespace ng {
namespace {

constexpr int kOldestCapability = 80;
constexpr int64_t kLeastSharedMemory = int64_t{99} << 10;

Mutex limits_mutex;
DeviceLimits current_limits;

}  // namespace

Target Target::gpu(int device) {
  const cuda::Device& found = cuda::device(device);
  if (found.architecture < kOldestCapability) {
    fail(Fault::kUnsupported,
         "CUDA device {} ({}) has compute capability {}.{}, and the kernels need 8.0. Use a newer GPU or the "
         "CPU.",
         device, found.name, found.architecture / 10, found.architecture % 10);
  }
  const Target whole{
      true, device, found.architecture, found.architecture, found.multiprocessors, found.shared_memory};
  return whole.limited();
}

Target Target::limited() const {
  Target target = *this;
  const std::scoped_lock lock(limits_mutex);
  if (current_limits.capability > 0)
    target.capability = std::min(target.capability, current_limits.capability);
  if (current_limits.shared_memory > 0) {
    target.shared_memory = std::min(target.shared_memory, current_limits.shared_memory);
  }
  return target;
}

Target Target::described_gpu(int architecture) {
  return {true, -1, architecture, architecture, 128, kLeastSharedMemory};
}

void set_device_limits(DeviceLimits limits) {
  require(limits.capability == 0 || limits.capability >= kOldestCapability,
          "limit_device: compute_capability is {}.{}. Pass 8.0 or more, the oldest that is supported.",
          limits.capability / 10, limits.capability % 10);
  require(limits.shared_memory == 0 || limits.shared_memory >= kLeastSharedMemory,
          "limit_device: shared_memory is {} bytes. Pass {} or more, the least that a supported GPU has.",
          limits.shared_memory, kLeastSharedMemory);
  const std::scoped_lock lock(limits_mutex);
  current_limits = limits;
}

}  // namespace ng
