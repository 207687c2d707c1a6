// Compiles several kernels of one file at once, which reads the file and NVRTC's own headers only once.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/target.h"

namespace ng::cuda {

struct Module {
  std::vector<std::string> symbols;  // The kernels' mangled names, in their order.
  std::string cubin;
};

// As compile(). The disk cache keeps the kernels as one entry, which serves that same list alone.
Module compile_together(const std::string& file, std::span<const std::string> kernels, const Target& target);

}  // namespace ng::cuda
