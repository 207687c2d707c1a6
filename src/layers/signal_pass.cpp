#include "layers/signal_pass.h"

#include "ops/conv/signal.h"

namespace ng::layers {

Tensor new_result(Pass& pass, const Tensor& x, const Dims& shape) {
  Tensor result = ops::laid_out_like(pass.program, x, shape);
  pass.add_result(result);
  return result;
}

Tensor new_signal_gradient(Pass& pass, const Tensor& signal) {
  if (!pass.wants_gradient(signal)) return {};
  Tensor gradient = ops::laid_out_like(pass.program, signal, signal.shape);
  pass.add_gradient(signal, gradient);
  return gradient;
}

bool keep_for_backward(Pass& pass, const std::vector<Tensor>& arguments) {
  if (!pass.wants_gradient(arguments)) return false;
  for (const Tensor& argument : arguments) pass.program.keep(argument);
  return true;
}

}  // namespace ng::layers
