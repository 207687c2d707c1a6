#include "ops/copy/copy.h"
#include "ops/quantize/producer.h"
#include "runtime/cpu/convert.h"

namespace ng::ops {
namespace {

void identity_cpu(const MatrixRef& x, const Run& run) {
  cpu::load(x, run.row, run.col, run.count, run.values[0]);
}

}  // namespace

Producer identity(Program& program, const Tensor& x, DType dtype) {
  const Tensor matrix = as_matrix(program, x);
  Arguments<MatrixRef> args;
  args.bind(*args, matrix);
  Producer producer{.rows = matrix.rows(),
                    .cols = matrix.cols(),
                    .dtype = dtype,
                    .file = "ops/quantize/identity.cu",
                    .template_prefix = format("ng::Identity<{}", kernel_type(matrix)),
                    .aligned = matrix.has_aligned_rows(),
                    .source = matrix};
  producer.bind(args, identity_cpu);
  return producer;
}

}  // namespace ng::ops
