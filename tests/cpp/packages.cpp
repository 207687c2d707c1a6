// Lets a test program find the libraries in the Python environment that it was built against.
#include <sstream>
#include <string>

#include "runtime/library.h"

namespace {

[[gnu::constructor]] void add_package_folders() {
  std::istringstream folders(NG_PACKAGE_FOLDERS);
  for (std::string folder; std::getline(folders, folder, ':');) ng::add_package_folder(folder);
}

}  // namespace
