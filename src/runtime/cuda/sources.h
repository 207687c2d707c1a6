// The kernel sources, which the build embeds in the library (cmake/embed.cmake).
#pragma once

#include <span>

namespace ng::cuda {

struct Source {
  const char* path;  // Below src/.
  const char* text;
  const char* digest;  // SHA-256 of the text.
};

std::span<const Source> embedded_sources();

}  // namespace ng::cuda
