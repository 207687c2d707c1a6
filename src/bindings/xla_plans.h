// Plans for the passes of a program that XLA compiles.
//
// A call carries its whole request as JSON (python/narrowgauge/jax/_request.py), and never a handle. So an
// executable means the same in any process, and each process plans a request when it first meets it.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "layers/pass.h"

namespace ng::bindings {

struct XlaPlan {
  // Where a slot lies among the call's operands.
  struct Place {
    int64_t operand;
    int64_t offset;  // In bytes.
  };

  layers::Pass pass;
  std::vector<Place> places;  // Of the inherited slots and the arguments.
};

// Any thread may ask. One that plans holds up only those that want the same plan on the same device.
std::shared_ptr<const XlaPlan> xla_plan(std::string_view request, const Target& target);

// The shape of the row-major array that holds an output, whose axes may lie in any order or repeat.
Dims stored_shape(const Tensor& output);

// For a program whose buffers do not suit the plan that this device and this release make.
[[noreturn]] void fail_as_traced_elsewhere(std::string_view op, const Target& target);

}  // namespace ng::bindings
