#include "runtime/library.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <sstream>

#include "core/error.h"
#include "runtime/fork.h"

namespace ng {
namespace {

namespace fs = std::filesystem;

Mutex folders_mutex;

std::vector<fs::path>& package_folders() {
  static std::vector<fs::path> folders = [] {
    Dl_info self{};
    dladdr(&folders_mutex, &self);  // site-packages/narrowgauge/lib/libnarrowgauge.so
    return std::vector{fs::path(self.dli_fname).parent_path() / ".." / ".."};
  }();
  return folders;
}

// The last is empty, which leaves the search to the system's loader.
std::vector<fs::path> search_folders(const Library::Source& source) {
  std::vector<fs::path> folders;
  const char* given = std::getenv("NARROWGAUGE_LIBRARY_PATH");
  std::istringstream list(given == nullptr ? "" : given);
  for (std::string folder; std::getline(list, folder, ':');) {
    if (!folder.empty()) folders.emplace_back(folder);
  }
  const std::scoped_lock lock(folders_mutex);
  for (const fs::path& packages : package_folders()) {
    for (const char* folder : source.wheel_folders) folders.push_back(packages / folder);
  }
  folders.emplace_back();
  return folders;
}

void* open(const Library::Source& source) {
  for (const char* file : source.files) {
    if (void* loaded = dlopen(file, RTLD_LAZY | RTLD_NOLOAD)) return loaded;
  }
  std::string reason;
  for (const fs::path& folder : search_folders(source)) {
    for (const char* file : source.files) {
      if (void* opened = dlopen((folder / file).c_str(), RTLD_LAZY | RTLD_LOCAL)) return opened;
      // Why a file that exists would not load says more than that the others are absent.
      std::error_code ignored;
      if (reason.empty() && (folder.empty() || fs::exists(folder / file, ignored))) reason = dlerror();
    }
  }
  fail(Fault::kMissingLibrary, "{} could not be opened ({}). {}", source.name, reason, source.remedy);
}

}  // namespace

Library::Library(const Source& source) : remedy_(source.remedy), handle_(open(source)) {
  link_map* map = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0) {
    path_ = fs::path(map->l_name).lexically_normal();
  }
}

void* Library::address(const char* symbol) const {
  void* found = dlsym(handle_, symbol);
  if (found == nullptr)
    fail(Fault::kMissingLibrary, "{} is too old: it lacks {}. {}", path_, symbol, remedy_);
  return found;
}

void add_package_folder(const std::string& folder) {
  const std::scoped_lock lock(folders_mutex);
  package_folders().emplace_back(folder);
}

}  // namespace ng
