#include "c_api/structs.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace ng::c_api {

void copy_struct(std::string_view op, std::string_view name, const void* given, size_t least, void* result,
                 size_t size) {
  constexpr size_t kMost = 4096;  // Anything larger is an uninitialised member.
  const size_t given_size = *static_cast<const size_t*>(given);
  require(given_size >= least && given_size <= kMost && given_size % sizeof(size_t) == 0,
          "{}: {}.struct_size is {}. Set it to the struct's sizeof, which is {} in this version.", op, name,
          given_size, size);
  const auto* bytes = static_cast<const char*>(given);
  const size_t known = std::min(given_size, size);
  if (std::any_of(bytes + known, bytes + given_size, [](char byte) { return byte != 0; })) {
    fail(Fault::kUnsupported,
         "{}: {} has {} bytes, and sets a member past the {} that version {}.{}.{} knows. Leave that member "
         "zero, or upgrade the library.",
         op, name, given_size, size, NG_VERSION_MAJOR, NG_VERSION_MINOR, NG_VERSION_PATCH);
  }
  std::memcpy(result, given, known);
}

}  // namespace ng::c_api
