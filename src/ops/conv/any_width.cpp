#include "ops/conv/any_width.h"

#include <algorithm>

#include "ops/conv/combine.h"
#include "ops/conv/signal.h"
#include "ops/fft_conv/fft_conv.h"

namespace ng::ops {
namespace {

// A direct sum costs in proportion to the taps, and an FFT hardly does. These are where the two meet.
int64_t most_direct_taps(const Target& target, DType dtype) {
  if (!target.cuda) return 128;
  return size_of(dtype) == 2 ? 512 : 32;
}

bool prefers_fft(const Target& target, const Conv& problem) {
  ensure(!problem.bias && !problem.silu && !problem.seq_idx && !problem.cu_seqlens,
         "causal_conv only convolves");
  // Taps past the length meet only the state, and the FFT would transform all of that for a few results.
  return problem.x.numel() > 0 &&
         std::min(problem.weight.size(1), problem.x.size(2)) > most_direct_taps(target, problem.x.dtype);
}

}  // namespace

void causal_conv(Program& program, std::string_view op, const Conv& problem, const Tensor& y,
                 const Tensor& final_state) {
  check_conv(op, problem, y, final_state);
  if (!prefers_fft(program.target(), problem)) return causal_conv1d(program, op, problem, y, final_state);
  const Tensor x = joined(program, problem.state, problem.x);
  const Tensor all = problem.state ? program.temporary(x.dtype, x.shape) : y;
  fft_conv(program, op, {x, problem.weight}, all);
  if (problem.state) copy_tail(program, {}, all, y);
  copy_tail(program, problem.state, problem.x, final_state);
}

void causal_conv_backward(Program& program, std::string_view op, const Conv& problem, const Tensor& grad_y,
                          const Tensor& grad_final_state, const ConvGradients& gradients) {
  check_conv_backward(op, problem, grad_y, grad_final_state, gradients);
  if (!prefers_fft(program.target(), problem)) {
    return causal_conv1d_backward(program, op, problem, grad_y, grad_final_state, gradients);
  }
  if (problem.state) {
    const Tensor x = joined(program, problem.state, problem.x);
    const Tensor grad_all = program.temporary(x.dtype, x.shape);
    copy_tail(program, {}, grad_y, grad_all);
    const Tensor grad_x = gradients.x || gradients.state ? program.temporary(x.dtype, x.shape) : Tensor{};
    fft_conv_backward(program, op, {x, problem.weight}, grad_all, grad_x, gradients.weight);
    split(program, grad_x, gradients.state, gradients.x);
  } else {
    fft_conv_backward(program, op, {problem.x, problem.weight}, grad_y, gradients.x, gradients.weight);
  }
  add_tail_gradient(program, grad_final_state, grad_y.size(2), gradients.state, gradients.x);
}

}  // namespace ng::ops
