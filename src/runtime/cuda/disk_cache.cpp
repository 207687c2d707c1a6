#include "runtime/cuda/disk_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <random>
#include <thread>
#include <vector>

#include "core/error.h"

namespace ng::cuda {
namespace {

namespace fs = std::filesystem;

// Entries whose names begin with one digit share a part of the capacity, so a write looks at those alone.
constexpr std::string_view kDigits = "0123456789abcdef";
constexpr size_t kNameLength = 16;
// An entry's time is that of its last use, to within this. A draft or a lock so old has lost its process.
constexpr std::chrono::hours kDay(24);

// FNV-1a, in hexadecimal.
std::string fingerprint(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325U;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3U;
  std::string text(kNameLength, '0');
  for (char& digit : text) {
    digit = kDigits[hash >> 60];
    hash <<= 4;
  }
  return text;
}

std::string header(std::string_view key, std::string_view value) {
  return format("narrowgauge kernel cache 1\n{}\n{}\n", key, fingerprint(value));
}

bool is_stale(fs::file_time_type time) { return fs::file_time_type::clock::now() - kDay > time; }

// Removes the least recently used of the entries that share `room` with `newest`. The folder may hold
// others' files too, and other processes may be removing the same ones.
void make_room(const fs::path& newest, uintmax_t room) {
  struct Entry {
    fs::file_time_type used;
    uintmax_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  const char digit = newest.filename().native().front();
  std::error_code listing;
  std::error_code error;
  for (fs::directory_iterator file(newest.parent_path(), listing), end; !listing && file != end;
       file.increment(listing)) {
    const std::string name = file->path().filename();
    if (name.front() != digit || name.find_first_not_of(kDigits) != kNameLength) continue;
    const std::string_view ending = std::string_view(name).substr(kNameLength);
    const uintmax_t bytes = file->file_size(error);
    if (error) continue;
    const fs::file_time_type used = file->last_write_time(error);
    if (error) continue;
    if (ending == ".kernel") {
      entries.push_back({file->path() == newest ? fs::file_time_type::max() : used, bytes, file->path()});
    } else if (is_stale(used) &&
               (ending == ".lock" || (ending.starts_with(".kernel.") && ending.ends_with(".draft")))) {
      fs::remove(file->path(), error);
    }
  }
  std::ranges::sort(entries, std::greater<>(), &Entry::used);
  for (const Entry& entry : entries) {
    if (entry.bytes <= room) {
      room -= entry.bytes;
    } else {
      fs::remove(entry.path, error);
    }
  }
}

// A turn at making an entry. It only saves work, so it is given up wherever the folder cannot be locked.
class Turn {
 public:
  Turn(fs::path path, std::chrono::milliseconds patience)
      : path_(std::move(path)), file_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (file_ >= 0 && flock(file_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    if (file_ < 0) return;
    unlink(path_.c_str());
    flock(file_, LOCK_UN);  // Closing would not do, if a process was forked meanwhile.
    close(file_);
  }

 private:
  fs::path path_;
  int file_;
};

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
  // What is no regular file has the largest size there is.
  if (folder_.empty() || fs::file_size(path, ignored) > capacity_ / kDigits.size()) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string entry = std::move(contents).str();
  const size_t header_size = header(key, "").size();
  if (entry.size() < header_size) return std::nullopt;
  std::string value = entry.substr(header_size);
  if (!entry.starts_with(header(key, value))) return std::nullopt;
  if (is_stale(fs::last_write_time(path, ignored)))
    fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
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
  make_room(path, capacity_ / kDigits.size());
}

std::string DiskCache::read_or_make(std::string_view key, const std::function<std::string()>& make,
                                    std::chrono::milliseconds patience) const {
  if (folder_.empty()) return make();
  if (std::optional<std::string> value = read(key)) return *std::move(value);
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  const Turn turn(path_of(key).replace_extension(".lock"), patience);
  if (std::optional<std::string> value = read(key)) return *std::move(value);
  std::string value = make();
  write(key, value);
  return value;
}

}  // namespace ng::cuda
