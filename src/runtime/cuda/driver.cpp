#include "runtime/cuda/driver.h"

#include <array>
#include <mutex>
#include <vector>

#include "core/error.h"

namespace ng::cuda {
namespace {

// The first that takes more than 4 KiB of kernel parameters.
constexpr int kOldestDriver = 12010;

const Inventory& inventory() {
  static const Inventory instance;
  return instance;
}

std::string release_of(int version) { return format("{}.{}", version / 1000, version % 1000 / 10); }

std::string explain(CUresult result) {
  const char* reason = nullptr;
  inventory().cuGetErrorString(result, &reason);
  return format("{} (error {})", reason == nullptr ? "unknown" : reason, static_cast<int>(result));
}

void start() {
  const CUresult result = inventory().cuInit(0);
  const char* remedy = "Check that `nvidia-smi` works here.";
  switch (result) {
    case CUDA_SUCCESS:
      return;
    case CUDA_ERROR_NO_DEVICE:
      remedy = "Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` lists a GPU here.";
      break;
    case CUDA_ERROR_STUB_LIBRARY:
      remedy = "That is the toolkit's stub: take its folder off LD_LIBRARY_PATH.";
      break;
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
    case CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
      remedy =
          "It does not match the kernel's module. Reboot if the driver was upgraded, or take CUDA's compat "
          "folder off LD_LIBRARY_PATH.";
      break;
    default:
      break;
  }
  fail(Fault::kRuntime, "The driver for CUDA {} ({}) failed to start: {}. {}", release_of(driver_version()),
       inventory().library.path(), explain(result), remedy);
}

Device query(int ordinal) {
  const Inventory& api = inventory();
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
    start();
    int count = 0;
    check(inventory().cuDeviceGetCount(&count), "count the devices");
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
  static const Driver instance = [] {
    const Inventory& found = inventory();
    if (driver_version() < kOldestDriver) {
      fail(Fault::kMissingLibrary,
           "The NVIDIA driver ({}) is too old: narrowgauge needs one for CUDA {}. {} Install release 530 of "
           "the "
           "driver or a later one, or use the CPU.",
           found.library.path(), release_of(kOldestDriver), describe_machine());
    }
    return Driver{found};
  }();
  return instance;
}

LibraryInfo driver_info() { return {release_of(driver_version()), driver().library.path()}; }

int driver_version() {
  try {
    int version = 0;
    return inventory().cuDriverGetVersion(&version) == CUDA_SUCCESS ? version : 0;
  } catch (const Error&) {
    return 0;
  }
}

std::string describe_machine() {
  if (driver_version() == 0) return "This machine has no NVIDIA driver.";
  std::string gpus;
  try {
    for (const Device& found : devices()) {
      const std::string gpu = format("{} (compute capability {}.{}), ", found.name, found.architecture / 10,
                                     found.architecture % 10);
      if (gpus.find(gpu) == std::string::npos) gpus += gpu;
    }
  } catch (const Error&) {
    gpus.clear();
  }
  return format("This machine has {}and a driver for CUDA {}.", gpus.empty() ? "no usable GPU, " : gpus,
                release_of(driver_version()));
}

void check(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS) fail(Fault::kRuntime, "CUDA failed to {}: {}.", action, explain(result));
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

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has opened the driver.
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
