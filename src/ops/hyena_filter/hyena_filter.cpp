#include "ops/hyena_filter/hyena_filter.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "ops/copy/copy.h"
#include "ops/hyena_filter/hyena_filter_params.h"
#include "runtime/cpu/convert.h"

namespace ng::ops {
namespace {

void hyena_filter_cpu(const HyenaFilterParams& p) {
  const auto load = [&](const MatrixRef& tensor) {
    std::vector<float> values(p.count);
    cpu::load(tensor, 0, 0, p.count, values.data());
    return values;
  };
  std::vector<float> values = load(p.values);
  if (p.factors.data != nullptr) {
    std::ranges::transform(values, load(p.factors), values.begin(), std::multiplies{});
  } else {
    for (float& value : values) value = -fast_exp(value);
  }
  cpu::store(p.out, 0, 0, p.count, values.data());
}

Tensor plan(Program& program, const Tensor& values, const Tensor& factors, DType dtype) {
  Tensor out = program.temporary(dtype, values.shape);
  if (out.numel() == 0) return out;
  Arguments<HyenaFilterParams> args;
  args.bind(args->values, dense(program, values));
  args.bind(args->factors, dense(program, factors));
  args.bind(args->out, out);
  args->count = out.numel();
  if (program.target().cuda) {
    program.launch(
        {"ops/hyena_filter/hyena_filter.cu",
         format("ng::hyena_filter<{}, {}, {}>", kernel_type(values), kernel_type(factors), kernel_type(out)),
         ceil_div(args->count, kHyenaFilterThreads), kHyenaFilterThreads},
        {args});
  } else {
    program.call(args, hyena_filter_cpu);
  }
  return out;
}

}  // namespace

Tensor modulate(Program& program, const Tensor& values, const Tensor& factors, DType dtype) {
  ensure(factors && factors.shape == values.shape, "each value has a factor");
  return plan(program, values, factors, dtype);
}

Tensor stable_log_poles(Program& program, const Tensor& log_rates) {
  return plan(program, log_rates, {}, DType::kFloat32);
}

}  // namespace ng::ops
