#include "ops/quantize/dequantize.h"

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/quantize/dequantize_params.h"
#include "runtime/cpu/convert.h"

namespace ng::ops {
namespace {

void dequantize_cpu(const DequantizeParams& p, const Run& run) {
  float* values = run.values[0];
  const float scale_inv = *p.scale_inv;
  cpu::load(p.codes, run.row, run.col, run.count, values);
  for (int64_t i = 0; i < run.count; ++i) values[i] *= scale_inv;
}

}  // namespace

Producer dequantize(Program& program, std::string_view op, const Operand& x, DType dtype) {
  Check(op, "x", x.data).present().fp8().min_rank(1);
  Check(op, "x's scale_inv", x.scale_inv).present().scalar();
  const Tensor matrix = as_matrix(program, x.data);
  Arguments<DequantizeParams> args;
  args.bind(args->codes, matrix);
  args.bind(args->scale_inv, x.scale_inv);
  Producer producer{.rows = matrix.rows(),
                    .cols = matrix.cols(),
                    .dtype = dtype,
                    .file = "ops/quantize/dequantize.cu",
                    .template_prefix = format("ng::Dequantized<{}", kernel_type(matrix)),
                    .aligned = matrix.row_alignment() >= 8};  // A run of FP8 is eight bytes.
  producer.bind(args, dequantize_cpu);
  return producer;
}

}  // namespace ng::ops
