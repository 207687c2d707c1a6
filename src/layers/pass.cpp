#include "layers/pass.h"

#include <algorithm>

#include "ops/copy/copy.h"

namespace ng::layers {

Pass Pass::after(const Pass& earlier) {
  Pass pass(earlier.op, earlier.program.target(), earlier.differentiated_);
  pass.program = Program::after(earlier.program);
  pass.title += earlier.title == earlier.op ? " backward" : " weight gradients";
  pass.calls_back = earlier.calls_back;
  return pass;
}

// A forward pass declares its arguments before anything else, so their buffers are numbered as their slots.
bool Pass::wants_gradient(const Tensor& argument) const {
  return argument && argument.buffer < std::ssize(differentiated_) && differentiated_[argument.buffer];
}

bool Pass::wants_gradient(std::span<const Tensor> arguments) const {
  return std::ranges::any_of(arguments, [&](const Tensor& argument) { return wants_gradient(argument); });
}

void Pass::add_gradient(const Tensor& argument, const Tensor& value) {
  if (!wants_gradient(argument)) return;
  const int output = program.publish(ops::cast(program, value, argument.dtype).view(argument.shape));
  gradients.push_back({argument.buffer, output, 0, -1});
}

Tensor Pass::room_for_gradient(const Tensor& like, bool wanted) {
  return wanted ? program.temporary(like.dtype, like.shape) : Tensor{};
}

Tensor Pass::new_gradient(const Tensor& argument) {
  Tensor gradient = room_for_gradient(argument, wants_gradient(argument));
  add_gradient(argument, gradient);
  return gradient;
}

void Pass::add_gradient(std::span<const Tensor> parts, const Tensor& value) {
  if (parts.size() == 1) return add_gradient(parts.front(), value);
  const int output = program.publish(value);
  int64_t first_row = 0;
  for (const Tensor& part : parts) {
    if (wants_gradient(part)) gradients.push_back({part.buffer, output, first_row, part.size(0)});
    first_row += part.size(0);
  }
}

}  // namespace ng::layers
