// The kernel sources, which the build embeds in the library (cmake/embed.cmake).
#pragma once

#include <span>

namespace ng::cuda {

struct Source {
  const char* path;  // Below src/.
  const char* text;
};

std::span<const Source> embedded_sources();
// SHA-256 of all paths and texts.
const char* embedded_sources_digest();

}  // namespace ng::cuda
