#include <numeric>

#include "ops/copy/copy.h"
#include "ops/gemm/cublas.h"
#include "ops/gemm/gemm_backends.h"
#include "ops/gemm/gemm_params.h"
#include "ops/quantize/dequantize.h"

namespace ng::ops {
namespace {

cublas::Matrix describe(const Tensor& matrix, Blocks blocks = Blocks::kNone) {
  const bool transposed = !is_row_major(matrix);
  const int64_t leading = leading_dimension(matrix);
  const int64_t alignment =
      std::gcd((transposed ? matrix.transposed() : matrix).row_alignment(), leading * size_of(matrix.dtype));
  return {matrix.dtype, transposed, leading * codes_per_byte(blocks), alignment, blocks};
}

// Binds alpha and beta in device memory, for the factors that cuBLASLt does not know of.
void bind_factors(Program& program, const GemmProblem& problem, Arguments<cublas::Pointers>& pointers) {
  const Tensor alpha = program.temporary(DType::kFloat32, {1});
  const Tensor beta = program.temporary(DType::kFloat32, {1});
  Arguments<GemmFactorParams> args;
  bind_factor(args, args->a, problem.a);
  bind_factor(args, args->b, problem.b);
  args->beta = problem.options.addend ? 1.0F : 0.0F;
  args.bind(args->alpha_out, alpha);
  args.bind(args->beta_out, beta);
  program.launch({"ops/gemm/gemm.cu", "ng::gemm_factors", 1, 1}, {args});
  pointers.bind(pointers->alpha, alpha);
  pointers.bind(pointers->beta, beta);
}

}  // namespace

void gemm_cuda(Program& program, const GemmProblem& problem) {
  const auto& [a, b, out, options] = problem;
  const bool narrow = a.is_quantized();
  const bool per_tensor = narrow && a.blocks == Blocks::kNone;
  const Tensor& addend = options.addend ? options.addend : out;
  const cublas::Product product{
      .device = program.target().device,
      .m = out.rows(),
      .n = out.cols(),
      .k = a.length(),
      .a = describe(a.data, a.blocks),
      .b = describe(b.data, b.blocks),
      .addend = describe(addend),
      .out = describe(out),
      .has_bias = static_cast<bool>(options.bias),
      .has_addend = static_cast<bool>(options.addend),
      .device_factors = a.amax || b.amax || (!narrow && (a.scale_inv || b.scale_inv)),
      .fast_accumulation = per_tensor && options.fast_accumulation,
      .tf32 = a.data.dtype == DType::kFloat32 && options.tf32};

  Arguments<cublas::Pointers> args;
  args.bind(args->a, a.data);
  args.bind(args->b, b.data);
  args.bind(args->bias, options.bias);
  args.bind(args->addend, addend);
  args.bind(args->out, out);
  args.bind(args->workspace, program.temporary(DType::kUInt8, {cublas::kWorkspaceBytes}));
  if (narrow) {
    args.bind(args->a_scale_inv, per_tensor ? dense(program, a.scale_inv) : a.scale_inv);
    args.bind(args->b_scale_inv, per_tensor ? dense(program, b.scale_inv) : b.scale_inv);
  }
  if (product.device_factors) bind_factors(program, problem, args);
  program.call(args, cublas::plan(product));
}

}  // namespace ng::ops
