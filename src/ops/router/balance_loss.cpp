#include "ops/router/balance_loss.h"

#include <array>
#include <cmath>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/reduce/reduce.h"
#include "ops/router/balance_loss_params.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/sums.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

constexpr int64_t kMostColumns = 1 << 30;

void balance_loss_cpu(const BalanceLossParams& p) {
  cpu::parallel_for(ceil_div(p.elements, kBalanceTile), [&](int64_t index) {
    const BalanceTile tile(p, index);
    std::array<float, kBalanceTile> terms{};
    cpu::load(p.probs, 0, tile.first, tile.size, terms.data());
    for (int i = 0; i < tile.size; ++i) terms[i] *= tile.count(p, i);
    p.partials[index] =
        static_cast<float>(cpu::sum_of(tile.size, [&](int64_t i) { return terms[i]; }) * p.factor);
  });
}

void balance_loss_backward_cpu(const BalanceLossParams& p) {
  cpu::parallel_for(ceil_div(p.elements, kBalanceTile), [&](int64_t index) {
    const BalanceTile tile(p, index);
    const float factor = p.factor * load_any<float>(p.grad_loss, 0);
    std::array<float, kBalanceTile> values{};
    for (int i = 0; i < tile.size; ++i) values[i] = factor * tile.count(p, i);
    cpu::store(p.probs, 0, tile.first, tile.size, values.data());
  });
}

Arguments<BalanceLossParams> arguments(Program& program, std::string_view op, const BalanceLoss& problem,
                                       const char* name, const Tensor& probs) {
  Check(op, name, probs).present().wide().min_rank(1);
  const Tensor& counts = problem.counts;
  Check(op, "tokens_per_expert", counts).present();
  require(
      is_real(counts.dtype) || is_integer(counts.dtype),
      "{}: tokens_per_expert has dtype {}. Pass int32, int64, or a floating-point type of 16 bits or more.",
      op, counts.dtype);
  require(counts.numel() == probs.cols() && probs.cols() <= kMostColumns,
          "{}: tokens_per_expert has shape {}, and {} has {}. Pass a count for each of at most {} columns.",
          op, counts.shape, name, probs.shape, kMostColumns);
  require(problem.tokens >= (probs.numel() > 0 ? 1 : 0),
          "{}: total_num_tokens is {}, and {} has shape {}. Pass the number of tokens that were counted.", op,
          problem.tokens, name, probs.shape);
  require(problem.experts >= 1, "{}: num_experts is {}. Pass one or more.", op, problem.experts);
  require(problem.topk >= 1 && problem.topk <= problem.experts,
          "{}: topk is {}, and num_experts {}. Pass from 1 to {}.", op, problem.topk, problem.experts,
          problem.experts);
  require(std::isfinite(problem.coefficient), "{}: coeff is {}. Pass a finite number.", op,
          problem.coefficient);
  Arguments<BalanceLossParams> args;
  args->elements = probs.numel();
  if (args->elements == 0) return args;
  const auto tokens = static_cast<double>(problem.tokens);
  args->cols = Divisor::of(probs.cols());
  args->factor = static_cast<float>(problem.coefficient * static_cast<double>(problem.experts) /
                                    (static_cast<double>(problem.topk) * tokens * tokens));
  args.bind(args->counts, reshape(program, counts, {counts.numel(), 1}));
  return args;
}

Tensor one_number(std::string_view op, const char* name, const Tensor& tensor) {
  Check(op, name, tensor).present().wide();
  require(tensor.numel() == 1, "{}: {} has shape {}. Pass a tensor with one element.", op, name,
          tensor.shape);
  return tensor.view({1});
}

Launch over_tiles(const char* kernel, const Tensor& probs) {
  return {"ops/router/balance_loss.cu", format("ng::{}<{}>", kernel, kernel_type(probs)),
          ceil_div(probs.numel(), kBalanceTile), kBalanceThreads};
}

}  // namespace

void balance_loss(Program& program, std::string_view op, const BalanceLoss& problem, const Tensor& probs,
                  const Tensor& loss) {
  Arguments<BalanceLossParams> args = arguments(program, op, problem, "probs", probs);
  const Tensor total = one_number(op, "loss", loss);
  const Tensor partials = program.temporary(DType::kFloat32, {ceil_div(probs.numel(), kBalanceTile), 1});
  args.bind(args->probs, dense(program, probs).view({probs.numel()}));
  args.bind(args->partials, partials);
  if (program.target().cuda) {
    program.launch(over_tiles("balance_loss", probs), {args});
  } else {
    program.call(args, balance_loss_cpu);
  }
  sum_partials(program, partials, total);
}

void balance_loss_backward(Program& program, std::string_view op, const BalanceLoss& problem,
                           const Tensor& grad_loss, const Tensor& grad_probs) {
  Arguments<BalanceLossParams> args = arguments(program, op, problem, "grad_probs", grad_probs);
  Check(op, "grad_probs", grad_probs).writable();
  args.bind(args->grad_loss, one_number(op, "grad_loss", grad_loss));
  const Tensor result =
      grad_probs.is_contiguous() ? grad_probs : program.temporary(grad_probs.dtype, grad_probs.shape);
  args.bind(args->probs, result.view({result.numel()}));
  if (program.target().cuda) {
    program.launch(over_tiles("balance_loss_backward", result), {args});
  } else {
    program.call(args, balance_loss_backward_cpu);
  }
  if (!grad_probs.is_contiguous()) copy(program, result, grad_probs);
}

}  // namespace ng::ops
