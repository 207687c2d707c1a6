#include "ops/modal/modes.h"

#include "core/checks.h"
#include "ops/conv/filter.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

template <class Value>
void sum_gradients_cpu(const GradientSumParams& p) {
  for (const GradientSum& sum : p.sums) {
    cpu::parallel_rows(sum.rows, sum.cols * sum.addends() + 1, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t col = 0; col < sum.cols; ++col) {
          double total = 0;
          for (int64_t i = 0; i < sum.addends(); ++i)
            total += static_cast<const Value*>(sum.shares)[sum.index(row, col, i)];
          sum.gradient.set(row, col, total);
        }
      }
    });
  }
}

}  // namespace

void check_modes(std::string_view op, const Modes& modes, const Tensor& signal) {
  Check(op, "log_poles", modes.log_poles).present().rank(2);
  Check(op, "residues", modes.residues).present().shape(modes.log_poles.shape);
  check_parameter(op, "log_poles", modes.log_poles, signal);
  check_parameter(op, "residues", modes.residues, signal);
  require(modes.log_poles.cols() > 0, "{}: log_poles has shape {}. Pass one mode or more.", op,
          modes.log_poles.shape);
}

void check_gradients(std::string_view op, const Modes& gradients, const Modes& modes) {
  Check(op, "grad_log_poles", gradients.log_poles).like(modes.log_poles).writable();
  Check(op, "grad_residues", gradients.residues).like(modes.residues).writable();
}

void sum_gradients(Program& program, const std::vector<GradientShares>& parameters) {
  constexpr int kWarp = 32;
  ensure(parameters.size() <= kMostGradientSums, "one launch sums the gradients of a few parameters");
  Arguments<GradientSumParams> args;
  int64_t blocks = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto& [shares, gradient] = parameters[i];
    GradientSum& sum = args->sums[i];
    if (gradient && gradient.numel() > 0) {
      args.bind(sum.shares, shares);
      bind_parameter(args, sum.gradient, gradient, shares.size(1));
      sum.rows = gradient.size(0);
      sum.cols = shares.cols();
      sum.terms = shares.size(0);
    }
    args->team[i] = sum.addends() < kWarp ? 1 : kWarp;
    blocks += ceil_div(sum.rows * sum.cols * args->team[i], kGradientSumThreads);
    args->end_block[i] = blocks;
  }
  const DType dtype = parameters.front().shares.dtype;
  if (!program.target().cuda)
    return program.call(args,
                        dtype == DType::kFloat64 ? sum_gradients_cpu<double> : sum_gradients_cpu<float>);
  program.launch({"ops/modal/modes.cu", format("ng::sum_gradients<{}>", kernel_type(dtype)), blocks,
                  kGradientSumThreads},
                 {args});
}

}  // namespace ng::ops
