#include "ops/dropout/dropout.h"

#include <algorithm>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/dropout/dropout_params.h"
#include "runtime/cpu/convert.h"

namespace ng::ops {
namespace {

void bias_dropout_add_cpu(const DropoutParams& p, const Run& run) {
  float* y = run.values[0];
  cpu::load(p.x, run.row, run.col, run.count, y);
  cpu::accumulate(p.bias, 0, run.col, run.count, y);
  for (int64_t first = 0; p.random_state != nullptr && first < run.count; first += kDrawsPerCall) {
    const RandomBits draws = draws_at(p, run.row, run.col + first);
    for (int i = 0; i < std::min<int64_t>(kDrawsPerCall, run.count - first); ++i) {
      y[first + i] = drop(p.rate, draws.half(i), y[first + i]);
    }
  }
  cpu::accumulate(p.residual, run.row, run.col, run.count, y);
}

}  // namespace

Producer bias_dropout_add(Program& program, std::string_view op, const Tensor& x, const Tensor& bias,
                          const Dropout& dropout, const Tensor& residual) {
  Check(op, "x", x).present().wide().min_rank(1);
  Check(op, "bias", bias).wide().shape({x.cols()});
  Check(op, "residual", residual).wide().shape(x.shape);
  check_probability(op, "dropout", dropout.probability);
  if (dropout) Check(op, "random_state", dropout.random_state).present().random_state();
  if (!bias && !dropout && !residual) return identity(program, x);

  const Tensor x_matrix = as_matrix(program, x);
  const Tensor residual_matrix = as_matrix(program, residual);
  Arguments<DropoutParams> args;
  args.bind(args->x, x_matrix);
  args.bind(args->bias, dense(program, bias));
  args.bind(args->residual, residual_matrix);
  if (dropout) args.bind(args->random_state, dropout.random_state);
  args->calls_per_row = ceil_div(x.cols(), kDrawsPerCall);
  args->rate = drop_rate(dropout.probability);
  Producer producer{
      .rows = x.rows(),
      .cols = x.cols(),
      .dtype = x.dtype,
      .file = "ops/dropout/dropout.cu",
      .template_prefix = format("ng::BiasDropoutAdd<{}, {}, {}, {}", kernel_type(x), kernel_type(bias),
                                static_cast<bool>(dropout), kernel_type(residual)),
      .aligned = x_matrix.has_aligned_rows() && residual_matrix.has_aligned_rows()};
  producer.bind(args, bias_dropout_add_cpu);
  return producer;
}

}  // namespace ng::ops
