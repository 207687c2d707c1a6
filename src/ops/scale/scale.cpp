#include "ops/scale/scale.h"

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/scale/scale_params.h"
#include "runtime/cpu/convert.h"

namespace ng::ops {
namespace {

void scale_cpu(const ScaledParams& p, const Run& run) {
  float* y = run.values[0];
  cpu::load(p.x, run.row, run.col, run.count, y);
  for (int64_t i = 0; i < run.count; ++i) y[i] = y[i] * p.factor + p.addend;
}

}  // namespace

Producer scale(Program& program, std::string_view op, const Tensor& x, float factor, float addend) {
  Check(op, "x", x).present().wide().min_rank(1);
  const Tensor matrix = as_matrix(program, x);
  Arguments<ScaledParams> args;
  args.bind(args->x, matrix);
  args->factor = factor;
  args->addend = addend;
  Producer producer{.rows = x.rows(),
                    .cols = x.cols(),
                    .dtype = x.dtype,
                    .file = "ops/scale/scale.cu",
                    .template_prefix = format("ng::Scaled<{}", kernel_type(x)),
                    .aligned = matrix.has_aligned_rows()};
  producer.bind(args, scale_cpu);
  return producer;
}

}  // namespace ng::ops
