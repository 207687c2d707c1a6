// A modal filter is a sum of real exponentials:
//
//   h[d, t] = sum over s of residues[d, s] * exp(log_poles[d, s] * t)
#pragma once

#include <string_view>

#include "ops/conv/operands.h"
#include "ops/modal/modes_params.h"

namespace ng::ops {

// Both are [groups, modes]. The same struct holds their gradients, either of which may be absent.
struct Modes {
  Tensor log_poles;
  Tensor residues;
};

// Checks them as the parameters of an op on tensors of the type of `signal`.
void check_modes(std::string_view op, const Modes& modes, const Tensor& signal);
void check_gradients(std::string_view op, const Modes& gradients, const Modes& modes);

template <class Params>
void bind(Arguments<Params>& args, ModesRef& field, const Modes& modes, int64_t channels) {
  bind(args, field.log_poles, modes.log_poles, channels);
  bind(args, field.residues, modes.residues, channels);
}

// The shares of both gradients.
class ModePartialSums {
 public:
  ModePartialSums(Program& program, const Modes& gradients, const ConvExtent& extent)
      : log_poles_(program, gradients.log_poles, extent.channels.value, extent),
        residues_(program, gradients.residues, extent.channels.value, extent) {}

  template <class Params>
  void bind(Arguments<Params>& args, ModePartialsRef& field) const {
    log_poles_.bind(args, field.log_poles);
    residues_.bind(args, field.residues);
  }

  void finish(Program& program) const {
    log_poles_.finish(program);
    residues_.finish(program);
  }

 private:
  PartialSums log_poles_;
  PartialSums residues_;
};

}  // namespace ng::ops
