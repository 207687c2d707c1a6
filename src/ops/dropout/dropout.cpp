#include "ops/dropout/dropout.h"

#include <algorithm>
#include <limits>

#include "core/checks.h"
#include "ops/collective/collective.h"
#include "ops/copy/copy.h"
#include "ops/dropout/dropout_params.h"
#include "runtime/cpu/convert.h"

namespace ng::ops {
namespace {

void bias_dropout_add_cpu(const DropoutParams& p, const Run& run) {
  float* y = run.values[0];
  cpu::load(p.x, run.row, run.col, run.count, y);
  cpu::accumulate(p.bias, 0, run.col, run.count, y);
  for (int64_t first = 0; p.drops_elements && first < run.count; first += kDrawsPerCall) {
    const RandomBits draws = draws_at(p, run.row, run.col + first);
    for (int i = 0; i < std::min<int64_t>(kDrawsPerCall, run.count - first); ++i) {
      y[first + i] = drop(p.rate, draws.half(i), y[first + i]);
    }
  }
  if (p.drops_samples) {
    const uint32_t draw = path_draw_at(p, run.row);
    for (int64_t i = 0; i < run.count; ++i) y[i] = drop(p.path_rate, draw, y[i]);
  }
  cpu::accumulate(p.residual, run.row, run.col, run.count, y);
}

void plan_drop_path(Program& program, std::string_view op, const Dropout& dropout, const Tensor& x,
                    Arguments<DropoutParams>& args) {
  require(
      dropout.starts || x.rank() >= 3,
      "{}: drop path draws once for each sample, but the input has shape {}. Pass one with axes for batch, "
      "sequence and channels.",
      op, x.shape);
  if (x.rows() * dropout.parts > std::numeric_limits<int32_t>::max()) {
    fail(Fault::kUnsupported,
         "{}: the input has shape {}. For drop path, split it into fewer than 2^31 rows.", op, x.shape);
  }
  DropoutParams& p = *args;
  p.drops_samples = true;
  p.path_rate = drop_rate(dropout.path_probability);
  p.shares = 1;
  for (const Ranks& ranks : dropout.sharers) p.shares *= static_cast<int>(ranks.size);
  const int64_t parts_of_share = dropout.parts / p.shares;
  p.first_row_in_share = static_cast<int>(dropout.part % parts_of_share * x.rows());
  if (dropout.starts) {
    Check(op, "cu_seqlens", dropout.starts).dtype(DType::kInt32).rank(1);
    args.bind(p.starts, dense(program, dropout.starts));
    p.sequences = static_cast<int>(dropout.starts.numel() - 1);
    return;
  }
  const auto batch = x.shape.begin() + (dropout.sequence_first ? 1 : 0);
  p.rows_per_sample = Divisor::of(Dims(batch + 1, x.shape.end() - 1).product());
  p.batch = Divisor::of(*batch * (dropout.sequence_first ? 1 : parts_of_share));
}

}  // namespace

void agree_on_paths(Program& program, Dropout& dropout) {
  for (const Ranks& ranks : dropout.sharers) {
    const Tensor state = program.temporary(dropout.random_state.dtype, dropout.random_state.shape);
    copy(program, dropout.random_state, state);
    Transfer(program, ranks, Collective::kBroadcast, state, state).finish(program);
    dropout.random_state = state;
  }
}

Producer bias_dropout_add(Program& program, std::string_view op, const Tensor& x, const Tensor& bias,
                          const Dropout& dropout, const Tensor& residual) {
  Check(op, "x", x).present().wide().min_rank(1);
  Check(op, "bias", bias).wide().shape({x.cols()});
  Check(op, "residual", residual).wide().shape(x.shape);
  check_probability(op, "dropout", dropout.probability);
  check_probability(op, "drop_path_rate", dropout.path_probability);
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
  args->first_row = dropout.part * x.rows();
  args->drops_elements = dropout.probability != 0;
  args->rate = drop_rate(dropout.probability);
  if (dropout.path_probability != 0) plan_drop_path(program, op, dropout, x, args);
  Producer producer{
      .rows = x.rows(),
      .cols = x.cols(),
      .dtype = x.dtype,
      .file = "ops/dropout/dropout.cu",
      .template_prefix = format("ng::BiasDropoutAdd<{}, {}, {}, {}, {}", kernel_type(x), kernel_type(bias),
                                args->drops_elements, args->drops_samples, kernel_type(residual)),
      .aligned = x_matrix.has_aligned_rows() && residual_matrix.has_aligned_rows()};
  producer.bind(args, bias_dropout_add_cpu);
  return producer;
}

}  // namespace ng::ops
