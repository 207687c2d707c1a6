// Chooses the team of warps with which a kernel over rows takes channel-last signals where they lie.
#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <string>

#include "ops/conv/conv_params.h"
#include "runtime/program.h"

namespace ng::ops {

bool is_channel_last(const Tensor& signal);

// The most channels, up to a vector, that can move together in all of these channel-last signals. Absent ones
// do not count.
int vector_width(std::initializer_list<Tensor> signals);

struct Team {
  int warps = 1;
  int width = 1;  // The channels that a thread moves.

  // A kernel's dynamic shared memory for a team.
  using Memory = std::function<int64_t(const Team&)>;

  // The largest that fits, of at most `most_warps`, with the widest moves that fit; or else a lone warp,
  // which needs time innermost. `channels` is that of the result.
  static Team choose(const Target& target, const Tensor& x, int64_t channels, int most_warps,
                     const Memory& memory);

  bool alone() const { return warps == 1; }
  // The axis along which its signals must have unit stride.
  int axis() const { return alone() ? 2 : 1; }
  // Narrows the moves to what the signals that the kernel will touch allow.
  void fit(std::initializer_list<Tensor> signals) {
    if (!alone()) width = std::min(width, vector_width(signals));
  }

  std::string kernel_class() const;
  // `copies` warps for each span.
  Launch launch(std::string file, std::string kernel, const ConvExtent& extent, int64_t copies,
                const Memory& memory) const;
};

}  // namespace ng::ops
