// A modal filter is a sum of real exponentials: h[d, t] = sum over s of residues[d, s] * exp(log_poles[d, s]
// * t).
#pragma once

#include <limits>
#include <string_view>
#include <vector>

#include "ops/modal/modes_params.h"
#include "runtime/program.h"

namespace ng::ops {

// Both are [groups, modes]. The same struct holds their gradients, either of which may be absent.
struct Modes {
  Tensor log_poles;
  Tensor residues;
};

// Checks them as the parameters of an op on tensors of the type of `signal`.
void check_modes(std::string_view op, const Modes& modes, const Tensor& signal);
void check_gradients(std::string_view op, const Modes& gradients, const Modes& modes);

// Takes a matrix, or a vector as one column.
template <class Params>
void bind_parameter(Arguments<Params>& args, ParameterRef& field, const Tensor& tensor, int64_t channels) {
  if (!tensor || tensor.numel() == 0) return;
  ensure(channels <= std::numeric_limits<int>::max(), "a signal has fewer than 2^31 channels");
  field = {nullptr, tensor.stride(0), tensor.stride(-1), Divisor::of(channels / tensor.size(0)),
           tensor.dtype};
  args.bind(field.data, tensor);
}

template <class Params>
void bind_modes(Arguments<Params>& args, ModesRef& field, const Modes& modes, int64_t channels) {
  bind_parameter(args, field.log_poles, modes.log_poles, channels);
  bind_parameter(args, field.residues, modes.residues, channels);
  field.count = modes.log_poles.cols();
}

struct GradientShares {
  Tensor shares;    // Contiguous [terms, channels, cols], in the accumulator type.
  Tensor gradient;  // [groups, cols], or absent.
};

// Sums each over its terms and its groups of channels, in a fixed order and in one launch.
void sum_gradients(Program& program, const std::vector<GradientShares>& parameters);

}  // namespace ng::ops
