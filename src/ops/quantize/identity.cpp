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
  const bool transposed =
      x.rank() == 2 && x.numel() > 0 && !x.has_contiguous_rows() && x.transposed().has_contiguous_rows();
  const Tensor matrix = transposed ? x : as_matrix(program, x);
  const Tensor yielded = transposed ? x.transposed() : matrix;
  Arguments<MatrixRef> args;
  args.bind(*args, yielded);
  Producer producer{.rows = matrix.rows(),
                    .cols = matrix.cols(),
                    .dtype = dtype,
                    .file = "ops/quantize/identity.cu",
                    .template_prefix = format("ng::Identity<{}", kernel_type(matrix)),
                    .aligned = yielded.has_aligned_rows(),
                    .source = matrix,
                    .transposed = transposed};
  producer.bind(args, identity_cpu);
  return producer;
}

}  // namespace ng::ops
