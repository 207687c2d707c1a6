// A folder of compiled kernels that many processes can share.
//
// An entry is written under a private name and renamed into place, so readers see all of it or none. It holds
// its whole key and a checksum, so a damaged entry or a collision of names is a miss. No failure is an error:
// without a usable folder, kernels are compiled by each process.
//
// Each release and each NVRTC has keys of its own, so entries that have long gone unused make room for new
// ones.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace ng::cuda {

class DiskCache {
 public:
  // An empty path turns the cache off. Its entries take `capacity` bytes at most, and each a sixteenth of
  // that.
  explicit DiskCache(std::filesystem::path folder, uintmax_t capacity = uintmax_t{1} << 30)
      : folder_(std::move(folder)), capacity_(capacity) {}
  // NARROWGAUGE_CACHE_DIR, or else narrowgauge/ in XDG_CACHE_HOME or ~/.cache.
  static std::filesystem::path default_folder();

  std::optional<std::string> read(std::string_view key) const;
  void write(std::string_view key, std::string_view value) const;
  // The entry, which `make` gives if there is none. A job's ranks all miss at once, so one makes it and the
  // others wait. They make it too when that one fails, dies, or takes longer than `patience`.
  std::string read_or_make(std::string_view key, const std::function<std::string()>& make,
                           std::chrono::milliseconds patience = std::chrono::seconds(30)) const;

 private:
  std::filesystem::path path_of(std::string_view key) const;

  std::filesystem::path folder_;
  uintmax_t capacity_;
};

}  // namespace ng::cuda
