// Compiles embedded CUDA source with NVRTC, through the disk cache. Needs no GPU and no toolkit.
#pragma once

#include <string>

#include "runtime/library.h"
#include "runtime/target.h"

namespace ng::cuda {

struct Binary {
  std::string symbol;  // The kernel's mangled name.
  std::string cubin;
};

// Instantiates `kernel`, a name with template arguments, from the embedded `file`. The source sees the
// capability that dispatch may use as NG_CAPABILITY, and tests that in place of __CUDA_ARCH__.
Binary compile(const std::string& file, const std::string& kernel, const Target& target);

// Throws, with the remedy, unless NVRTC is there and knows the architecture.
void check_compiler(int architecture);
LibraryInfo nvrtc_info();

}  // namespace ng::cuda
