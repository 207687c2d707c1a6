// NVTX ranges in the domain "narrowgauge", which name a pass and its stages in a profile.
//
// NVTX is headers alone: it opens the library that a profiler names in the environment, if there is one.
#pragma once

#include <string>

#include "runtime/program.h"

namespace ng {

// Covers a run, for as long as it lives. It also ends the stages that an exception has left open.
class ProfileRange {
 public:
  explicit ProfileRange(const char* name);
  ~ProfileRange();
  ProfileRange(const ProfileRange&) = delete;
  ProfileRange& operator=(const ProfileRange&) = delete;

 private:
  int outer_depth_ = -1;
};

// Covers the steps that are planned while it lives. Without a profiler it adds nothing to the program.
class ProfileStage {
 public:
  ProfileStage(Program& program, std::string name);
  ~ProfileStage();
  ProfileStage(const ProfileStage&) = delete;
  ProfileStage& operator=(const ProfileStage&) = delete;

 private:
  Program& program_;
};

}  // namespace ng
