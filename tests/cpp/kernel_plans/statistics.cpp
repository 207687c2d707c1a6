#include "ops/statistics/statistics.h"

#include "ops/statistics/restore.h"
#include "plans.h"

namespace ng {
namespace {

using enum DType;

void plan_statistics(Program& program) {
  const Tensor x = program.temporary(kBFloat16, {4, 32});
  const Tensor records = program.temporary(kFloat64, {1, kStatistics});
  const ops::Codes codes{{program.temporary(kE4M3, x.shape), program.temporary(kFloat32, {1})}};
  ops::measure(program, "compile_kernels", x, {}, {}, records);
  ops::measure(program, "compile_kernels", x, {}, {codes}, records);
  ops::restore(program, "compile_kernels", codes, {}, x);
}

const KernelPlans kPlans("statistics", plan_statistics);

}  // namespace
}  // namespace ng
