// The libraries of the CUDA toolkit, in whichever release suits the driver. One build serves CUDA 12 and 13.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>

#include "runtime/library.h"

namespace ng::cuda {

enum class Component : uint8_t { kNvrtc, kCublasLt, kCudnn, kRuntime };

struct Version {
  int major = 0;
  int minor = 0;
  std::optional<int> patch;

  auto operator<=>(const Version&) const = default;
};

std::ostream& operator<<(std::ostream& out, const Version& version);

class ToolkitLibrary : public Library {
 public:
  // If none that suits is found, the error names the GPU, the versions found and the remedy.
  static ToolkitLibrary open(Component component);

  const Version& version() const { return version_; }
  LibraryInfo info() const;

  // The message that this copy is too old. `need` says what for, as in "MXFP8 needs 12.8".
  std::string too_old(std::string_view need) const;

 private:
  ToolkitLibrary(Component component, const Source& source);
  std::string too_new() const;

  Component component_;
  Version version_;
  int release_;  // The major version of the CUDA that it was built for.
};

}  // namespace ng::cuda
