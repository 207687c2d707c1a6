#include "runtime/cuda/driver.h"

#include <array>
#include <mutex>
#include <vector>

#include "core/error.h"

namespace ng::cuda {
namespace {

Device query(int ordinal) {
  const Driver& api = driver();
  CUdevice handle = 0;
  check(api.cuDeviceGet(&handle, ordinal), "open the device");
  std::array<char, 256> name{};
  check(api.cuDeviceGetName(name.data(), name.size(), handle), "read the device's name");
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(api.cuDeviceGetAttribute(&value, which, handle), "read a device attribute");
    return value;
  };
  return {handle, name.data(),
          10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
              attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
}

const std::vector<Device>& devices() {
  static const std::vector<Device> all = [] {
    check(driver().cuInit(0), "start");
    int count = 0;
    check(driver().cuDeviceGetCount(&count), "count the devices");
    std::vector<Device> found;
    found.reserve(count);
    for (int ordinal = 0; ordinal < count; ++ordinal) found.push_back(query(ordinal));
    return found;
  }();
  return all;
}

// A context costs hundreds of megabytes, so only a device that is used gets one.
CUcontext primary_context(int ordinal) {
  struct Entry {
    std::once_flag retained;
    CUcontext context = nullptr;
  };
  static std::vector<Entry> entries(devices().size());
  const CUdevice handle = device(ordinal).handle;
  Entry& entry = entries[ordinal];
  std::call_once(entry.retained, [&] {
    check(driver().cuDevicePrimaryCtxRetain(&entry.context, handle), "create a context");
  });
  return entry.context;
}

}  // namespace

const Driver& driver() {
  static const Driver instance;
  return instance;
}

LibraryInfo driver_info() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "report its version");
  return {format("{}.{}", version / 1000, version % 1000 / 10), driver().library.path()};
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver().cuGetErrorString(result, &reason);
  fail(Fault::kRuntime, "CUDA failed to {}: {} (error {}).", action, reason == nullptr ? "unknown" : reason,
       static_cast<int>(result));
}

int device_count() { return static_cast<int>(devices().size()); }

const Device& device(int ordinal) {
  require(ordinal >= 0 && ordinal < device_count(),
          "There is no CUDA device {}: {} are visible. Check CUDA_VISIBLE_DEVICES.", ordinal, device_count());
  return devices()[ordinal];
}

ContextGuard::ContextGuard(int ordinal) {
  CUcontext wanted = primary_context(ordinal);
  CUcontext current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "read the current context");
  if (current == wanted) return;
  check(driver().cuCtxSetCurrent(wanted), "bind a context");
  displaced_ = current;
}

ContextGuard::~ContextGuard() {
  if (displaced_ != nullptr) driver().cuCtxSetCurrent(displaced_);
}

// NOLINTNEXTLINE(misc-const-correctness): the device writes through `data`.
void fill_zero(void* data, int64_t rows, int64_t row_bytes, int64_t pitch, void* stream) {
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  auto* queue = static_cast<CUstream>(stream);
  check(rows == 1 ? driver().cuMemsetD8Async(address, 0, row_bytes, queue)
                  : driver().cuMemsetD2D8Async(address, pitch, 0, row_bytes, rows, queue),
        "zero memory");
}

}  // namespace ng::cuda
