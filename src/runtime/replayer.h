// Runs a program again and again at the least cost to the host.
//
// A framework's allocator soon hands a pass the same addresses in every step. When a set of addresses keeps
// coming back, the program's launches are captured as a CUDA graph, and from then on that set costs one
// launch. The kernels and their arguments are the same, so results are too. NARROWGAUGE_GRAPHS=0 turns this
// off.
#pragma once

#include "runtime/program.h"

namespace ng {

class Replayer {
 public:
  Replayer();

  // As program.run(). Every call must pass the same program. Returns true when it is time to record().
  bool run(const Program& program, std::span<void* const> slots, Stream stream) const;
  // Captures the graph for these addresses, runs nothing, and says whether that worked. While it does, CUDA
  // fails any other thread's call to synchronise the whole device, so the caller should keep those out.
  bool record(const Program& program, std::span<void* const> slots) const;

 private:
  uint64_t id_;
};

}  // namespace ng
