#include "runtime/cuda/disk_cache.h"

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <random>

#include "core/error.h"

namespace ng::cuda {
namespace {

namespace fs = std::filesystem;

// FNV-1a, in hexadecimal.
std::string fingerprint(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325U;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3U;
  std::string text(16, '0');
  for (char& digit : text) {
    digit = "0123456789abcdef"[hash >> 60];
    hash <<= 4;
  }
  return text;
}

std::string header(std::string_view key, std::string_view value) {
  return format("narrowgauge kernel cache 1\n{}\n{}\n", key, fingerprint(value));
}

}  // namespace

fs::path DiskCache::default_folder() {
  if (const char* given = std::getenv("NARROWGAUGE_CACHE_DIR")) return given;
  const char* caches = std::getenv("XDG_CACHE_HOME");
  if (caches != nullptr && *caches != '\0') return fs::path(caches) / "narrowgauge";
  const char* home = std::getenv("HOME");
  return home == nullptr || *home == '\0' ? fs::path() : fs::path(home) / ".cache" / "narrowgauge";
}

fs::path DiskCache::path_of(std::string_view key) const { return folder_ / (fingerprint(key) + ".kernel"); }

std::optional<std::string> DiskCache::read(std::string_view key) const {
  const fs::path path = path_of(key);
  std::error_code ignored;
  if (folder_.empty() || !fs::is_regular_file(path, ignored)) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string entry = std::move(contents).str();
  const size_t header_size = header(key, "").size();
  if (entry.size() < header_size) return std::nullopt;
  std::string value = entry.substr(header_size);
  if (!entry.starts_with(header(key, value))) return std::nullopt;
  return value;
}

void DiskCache::write(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  std::error_code error;
  fs::create_directories(folder_, error);
  const fs::path path = path_of(key);
  // Random, since process ids repeat among containers and hosts that share a folder.
  std::random_device random;
  const fs::path draft = format("{}.{}-{}.draft", path.string(), random(), random());
  std::ofstream file(draft, std::ios::binary);
  file << header(key, value) << value;
  file.close();
  if (file) fs::rename(draft, path, error);
  fs::remove(draft, error);
}

}  // namespace ng::cuda
