// Shared libraries that are opened at run time, so that narrowgauge loads where they are absent.
#pragma once

#include <string>
#include <vector>

namespace ng {

class Library {
 public:
  struct Source {
    const char* name;                        // For messages.
    std::vector<const char*> files;          // In order of preference.
    std::vector<const char*> wheel_folders;  // Where its Python wheels put it, below site-packages.
    const char* remedy;
  };

  // Takes the copy that the process has loaded already; failing that, looks in NARROWGAUGE_LIBRARY_PATH, in
  // Python's package folders, and then where the system's loader does. The library is never closed.
  explicit Library(const Source& source);

  void* handle() const { return handle_; }
  const std::string& path() const { return path_; }

  template <class Function>
  Function* function(const char* symbol) const {
    return reinterpret_cast<Function*>(address(symbol));
  }

 private:
  void* address(const char* symbol) const;

  const char* remedy_;
  void* handle_ = nullptr;
  std::string path_;
};

struct LibraryInfo {
  std::string version;
  std::string path;
};

// Adds a site-packages folder to the search. The one that holds narrowgauge is always searched.
void add_package_folder(const std::string& folder);

}  // namespace ng

// Declares a member that points at the function of that name in the Library member `library`. The second
// expansion follows the header's own renaming, such as cuMemAlloc to cuMemAlloc_v2.
#define NG_QUOTE(symbol) #symbol
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name that is being declared.
#define NG_IMPORT(symbol) decltype(&::symbol) symbol = library.function<decltype(::symbol)>(NG_QUOTE(symbol))
