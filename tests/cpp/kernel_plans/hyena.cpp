#include "ops/hyena_filter/hyena_filter.h"
#include "plans.h"

namespace ng {
namespace {

void plan_hyena(Program& program) {
  const Tensor parameter = program.temporary(DType::kBFloat16, {8, 16});
  ops::modulate(program, ops::stable_log_poles(program, parameter), parameter, DType::kFloat16);
}

const KernelPlans kHyena("hyena", plan_hyena);

}  // namespace
}  // namespace ng
