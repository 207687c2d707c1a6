#include "ops/modal/modes.h"

#include <limits>

#include "core/checks.h"
#include "ops/conv/filter.h"

namespace ng::ops {

void check_modes(std::string_view op, const Modes& modes, const Tensor& signal) {
  const Tensor& log_poles = modes.log_poles;
  Check(op, "log_poles", log_poles).present().rank(2);
  Check(op, "residues", modes.residues).present().shape(log_poles.shape);
  check_parameter(op, "log_poles", log_poles, signal);
  check_parameter(op, "residues", modes.residues, signal);
  require(log_poles.cols() > 0, "{}: log_poles has shape {}. Pass one mode or more.", op, log_poles.shape);
  require(log_poles.numel() <= std::numeric_limits<int>::max(),
          "{}: log_poles has shape {}, which is 2^31 modes or more. Pass fewer at a time.", op,
          log_poles.shape);
}

void check_gradients(std::string_view op, const Modes& gradients, const Modes& modes) {
  check_gradient(op, "log_poles", gradients.log_poles, modes.log_poles);
  check_gradient(op, "residues", gradients.residues, modes.residues);
}

}  // namespace ng::ops
