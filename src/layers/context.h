// Context parallelism: the ranks that share each sequence, in the order of ops/context/share_params.h.
#pragma once

#include "ops/collective/ranks.h"
#include "ops/quantize/quantize.h"

namespace ng::layers {

// There are two levels, and either may be absent.
struct Context {
  ops::Ranks heads;      // Neighbours, which trade their tokens of all heads for all their tokens of some.
  ops::Ranks keys;       // Those that then have the same heads, and show each other their keys and values.
  bool gathers = false;  // They do so all at once, and not rank by rank.

  explicit operator bool() const { return heads || keys; }
  int64_t size() const { return heads.size * keys.size; }
  int64_t rank() const { return keys.rank * heads.size + heads.rank; }

  // A quantizer that gives `part` the codes that the whole would get.
  ops::Quantizer sharing(Program& program, ops::Producer& part, const ops::Quantizer& quantizer) const;
};

}  // namespace ng::layers
