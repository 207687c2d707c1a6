#include "ops/norm/norm.h"

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/norm/norm_backends.h"
#include "ops/quantize/quantize.h"
#include "ops/reduce/reduce.h"
#include "ops/scale/scale.h"

namespace ng::ops {
namespace {

void check(std::string_view op, const Norm& norm, const Tensor& x, const NormStatistics& statistics) {
  Check(op, "the input", x).present().wide().min_rank(1);
  Check(op, "the norm's weight", norm.gamma).present().wide().rank(1);
  require(x.cols() == norm.gamma.cols(),
          "{}: the input has shape {}, but the norm's weight has {} elements. Make that its last dimension.",
          op, x.shape, norm.gamma.cols());
  require(norm.sm_margin >= 0, "{}: sm_margin is {}. Pass 0 or more.", op, norm.sm_margin);
  const auto check_statistic = [&](const char* name, const Tensor& tensor) {
    Check(op, name, tensor).present().dtype(DType::kFloat32).shape({x.rows()}).contiguous();
  };
  check_statistic("inverse_deviation", statistics.inverse_deviation);
  if (!norm.rms) check_statistic("mean", statistics.mean);
}

// The parameters that forward and backward share.
Arguments<NormParams> arguments(Program& program, const Norm& norm, const Tensor& matrix,
                                const NormStatistics& statistics) {
  Arguments<NormParams> args;
  args->rows = matrix.rows();
  args->cols = matrix.cols();
  args.bind(args->x, matrix);
  if (norm.zero_centered && norm.rounds_factor) {
    const Tensor factor = materialize(program, scale(program, "the norm", norm.gamma, 1, norm.center));
    args.bind(args->gamma, factor.view(norm.gamma.shape));
  } else {
    args.bind(args->gamma, dense(program, norm.gamma));
    args->gamma_offset = norm.zero_centered ? norm.center : 0.0F;
  }
  if (!norm.rms) args.bind(args->mean, statistics.mean);
  args.bind(args->inverse_deviation, statistics.inverse_deviation);
  return args;
}

}  // namespace

NormStatistics NormStatistics::allocate(Program& program, const Norm& norm, int64_t rows) {
  return {norm.rms ? Tensor{} : program.temporary(DType::kFloat32, {rows}),
          program.temporary(DType::kFloat32, {rows})};
}

Producer normalize(Program& program, std::string_view op, const Norm& norm, const Tensor& x,
                   const NormStatistics& statistics) {
  check(op, norm, x, statistics);
  Check(op, "the norm's bias", norm.beta).like(norm.gamma);
  require(!norm.rms || !norm.beta, "{}: RMSNorm has no bias. Leave it out, or use LayerNorm.", op);
  require(norm.epsilon >= 0, "{}: eps is {}. Pass 0 or more.", op, norm.epsilon);

  const Tensor matrix = as_matrix(program, x);
  Arguments<NormParams> args = arguments(program, norm, matrix, statistics);
  args.bind(args->beta, dense(program, norm.beta));
  args->epsilon = norm.epsilon;
  const bool has_beta = static_cast<bool>(norm.beta);
  Producer producer{.rows = x.rows(),
                    .cols = x.cols(),
                    .dtype = x.dtype,
                    .file = "ops/norm/norm.cu",
                    .template_prefix = format("ng::Normalized<{}, {}, {}, {}", kernel_type(x),
                                              kernel_type(norm.gamma), norm.rms, has_beta),
                    .aligned = matrix.has_aligned_rows()};
  producer.bind(args, norm_apply_cpu);
  const NormShape shape{
      .rms = norm.rms, .has_beta = has_beta, .aligned = producer.aligned, .sm_margin = norm.sm_margin};
  producer.row_pass = [args, shape](Program& target_program, const Tensor& y, const Tensor& amax) {
    Arguments<NormParams> pass = args;
    pass.bind(pass->y, y);
    pass.bind(pass->amax, amax);
    if (!target_program.target().cuda) return target_program.call(pass, norm_rows_cpu);
    NormShape pass_shape = shape;
    pass_shape.has_y = static_cast<bool>(y);
    pass_shape.has_amax = static_cast<bool>(amax);
    pass_shape.aligned = shape.aligned && y.has_aligned_rows();
    target_program.launch(norm_rows_launch(target_program.target(), *pass, pass_shape), {pass});
  };
  return producer;
}

void normalize_backward(Program& program, std::string_view op, const Norm& norm, const Tensor& x,
                        const NormStatistics& statistics, const Tensor& grad_y, const Tensor& grad_residual,
                        const NormGradients& gradients) {
  check(op, norm, x, statistics);
  Check(op, "grad_y", grad_y).present().like(x);
  Check(op, "grad_residual", grad_residual).like(x);
  Check(op, "grad_x", gradients.x).like(x).writable();
  Check(op, "grad_gamma", gradients.gamma).wide().shape({x.cols()}).writable();
  Check(op, "grad_beta", gradients.beta).wide().shape({x.cols()}).writable();
  require(!norm.rms || !gradients.beta, "{}: RMSNorm has no bias. Leave grad_beta out.", op);

  write_matrix(
      program, gradients.x ? gradients.x : program.temporary(x.dtype, x.shape), [&](const Tensor& grad_x) {
        const Tensor matrix = as_matrix(program, x);
        const Tensor grad_matrix = as_matrix(program, grad_y);
        const Tensor residual_matrix = as_matrix(program, grad_residual);
        Arguments<NormParams> args = arguments(program, norm, matrix, statistics);
        args.bind(args->grad_y, grad_matrix);
        args.bind(args->grad_residual, residual_matrix);
        args.bind(args->grad_x, grad_x);

        const bool on_gpu = program.target().cuda;
        const NormShape shape{.rms = norm.rms,
                              .has_residual = static_cast<bool>(grad_residual),
                              .aligned = matrix.has_aligned_rows() && grad_matrix.has_aligned_rows() &&
                                         residual_matrix.has_aligned_rows() && grad_x.has_aligned_rows(),
                              .sm_margin = norm.sm_margin};
        args->partial_rows = norm_partial_rows_cpu(x.rows());
        const Launch launch = on_gpu ? norm_backward_launch(program.target(), *args, shape) : Launch{};
        const auto partials = [&] {
          return program.temporary(DType::kFloat32, {args->partial_rows, x.cols()});
        };
        const Tensor gamma_partials = partials();
        const Tensor beta_partials = norm.rms ? Tensor{} : partials();
        args.bind(args->gamma_partials, gamma_partials);
        args.bind(args->beta_partials, beta_partials);
        on_gpu ? program.launch(launch, {args}) : program.call(args, norm_backward_cpu);

        if (gradients.gamma) sum_partials(program, gamma_partials, gradients.gamma);
        if (gradients.beta) sum_partials(program, beta_partials, gradients.beta);
      });
}

}  // namespace ng::ops
