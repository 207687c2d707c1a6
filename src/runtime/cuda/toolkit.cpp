#include "runtime/cuda/toolkit.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "runtime/cuda/driver.h"

namespace ng::cuda {
namespace {

constexpr int kOldestRelease = 12;
constexpr int kNewestRelease = 13;

// How a component comes in one release of CUDA.
struct Edition {
  const char* file;
  const char* wheel_folder;
  const char* package;
};

struct Description {
  const char* name;
  Version least;
  std::array<Edition, 2> editions;  // From the oldest release on.
  const char* obsolete_file;        // Opened only to say what was found.

  const Edition& edition(int release) const { return editions.at(release > kOldestRelease ? 1 : 0); }
};

// In the order of Component.
constexpr std::array<Description, 4> kDescriptions{{
    {"NVRTC",
     {12, 6},
     {{{"libnvrtc.so.12", "nvidia/cuda_nvrtc/lib", "nvidia-cuda-nvrtc-cu12"},
       {"libnvrtc.so.13", "nvidia/cu13/lib", "nvidia-cuda-nvrtc"}}},
     "libnvrtc.so.11.2"},
    {"cuBLASLt",
     {12, 6},
     {{{"libcublasLt.so.12", "nvidia/cublas/lib", "nvidia-cublas-cu12"},
       {"libcublasLt.so.13", "nvidia/cu13/lib", "nvidia-cublas"}}},
     "libcublasLt.so.11"},
    {"cuDNN",
     {9, 0},
     {{{"libcudnn.so.9", "nvidia/cudnn/lib", "nvidia-cudnn-cu12"},
       {"libcudnn.so.9", "nvidia/cudnn/lib", "nvidia-cudnn-cu13"}}},
     "libcudnn.so.8"},
    {"The CUDA runtime",
     {12, 0},
     {{{"libcudart.so.12", "nvidia/cuda_runtime/lib", "nvidia-cuda-runtime-cu12"},
       {"libcudart.so.13", "nvidia/cu13/lib", "nvidia-cuda-runtime"}}},
     "libcudart.so.11.0"},
}};

const Description& describe(Component component) { return kDescriptions.at(static_cast<size_t>(component)); }

// A driver runs its own release and earlier ones. Without a driver, kernels can still be compiled.
int newest_usable_release() {
  const int version = driver_version();
  return version == 0 ? kNewestRelease : std::clamp(version / 1000, kOldestRelease, kNewestRelease);
}

Library::Source source_of(const Description& description, int newest_release) {
  Library::Source source{
      description.name, {}, {}, "If it is installed, add its folder to NARROWGAUGE_LIBRARY_PATH."};
  for (int release = newest_release; release >= kOldestRelease; --release) {
    source.files.push_back(description.edition(release).file);
    source.wheel_folders.push_back(description.edition(release).wheel_folder);
  }
  return source;
}

Version read_version(Component component, const Library& library) {
  const auto number = [&](const char* symbol) {
    return static_cast<int>(library.function<size_t()>(symbol)());
  };
  const auto split = [](int value, int major) -> Version {
    return {value / major, value % major / 100, value % 100};
  };
  Version version;
  switch (component) {
    case Component::kNvrtc:
      library.function<int(int*, int*)>("nvrtcVersion")(&version.major, &version.minor);
      return version;
    case Component::kCublasLt:
      return split(number("cublasLtGetVersion"), 10000);
    case Component::kCudnn: {
      const int value = number("cudnnGetVersion");
      return split(value, value < 10000 ? 1000 : 10000);  // Version 9 gave the minor version two digits.
    }
    default: {
      int value = 0;
      library.function<int(int*)>("cudaRuntimeGetVersion")(&value);
      return {value / 1000, value % 1000 / 10};
    }
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Version& version) {
  out << version.major << '.' << version.minor;
  return version.patch ? out << '.' << *version.patch : out;
}

ToolkitLibrary::ToolkitLibrary(Component component, const Source& source)
    : Library(source),
      component_(component),
      version_(read_version(component, *this)),
      release_(component == Component::kCudnn
                   ? static_cast<int>(function<size_t()>("cudnnGetCudartVersion")() / 1000)
                   : version_.major) {}

ToolkitLibrary ToolkitLibrary::open(Component component) {
  const Description& description = describe(component);
  const int release = newest_usable_release();
  std::string absence;
  const auto attempt = [&](const Source& source) -> std::optional<ToolkitLibrary> {
    try {
      return ToolkitLibrary(component, source);
    } catch (const Error& error) {
      if (absence.empty()) absence = error.what();
      return std::nullopt;
    }
  };
  std::optional<ToolkitLibrary> found = attempt(source_of(description, release));
  if (!found) {
    Source any = source_of(description, kNewestRelease);
    any.files.push_back(description.obsolete_file);
    found = attempt(any);
  }
  if (!found) {
    fail(Fault::kMissingLibrary, "{} Otherwise run `pip install {}`. {}", absence,
         description.edition(release).package, describe_machine());
  }
  if (found->version_ < description.least)
    fail(Fault::kMissingLibrary, "{}", found->too_old(format("narrowgauge needs {}", description.least)));
  if (found->release_ > release) fail(Fault::kMissingLibrary, "{}", found->too_new());
  return *found;
}

LibraryInfo ToolkitLibrary::info() const { return {format("{}", version_), path()}; }

std::string ToolkitLibrary::too_old(std::string_view need) const {
  const Description& description = describe(component_);
  // A later copy of the same release replaces this one. One of another release would lie beside it.
  const int release = release_ < kOldestRelease ? newest_usable_release() : release_;
  return format(
      "{} {} ({}) is too old: {}. {} Install a framework that was built for a later CUDA, or run "
      "`pip install --upgrade {}`.",
      description.name, version_, path(), need, describe_machine(), description.edition(release).package);
}

std::string ToolkitLibrary::too_new() const {
  const Description& description = describe(component_);
  return format("{} {} ({}) needs a driver for CUDA {}. {} Upgrade the driver, or run `pip install {}`.",
                description.name, version_, path(), release_, describe_machine(),
                description.edition(newest_usable_release()).package);
}

}  // namespace ng::cuda
