// The files of this folder plan enough ops to reach every CUDA kernel, and every branch that a template
// argument chooses. An instance takes most of a second to compile, five times over. So each case varies
// several template arguments at once, and no product of them is spelled out.
#pragma once

#include <map>
#include <string>

#include "runtime/program.h"

namespace ng {

// A constant of this type adds a family of ops.
struct KernelPlans {
  using Planner = void (*)(Program&);

  KernelPlans(const char* family, Planner planner) noexcept { all().emplace(family, planner); }

  static std::map<std::string, Planner>& all() {
    static std::map<std::string, Planner> families;
    return families;
  }
};

}  // namespace ng
