#include "ops/optimizer/optimizer.h"

#include <limits>

#include "core/checks.h"
#include "ops/multi_tensor/table.h"
#include "ops/optimizer/update.h"

namespace ng::ops {
namespace {

constexpr const char* kFile = "ops/optimizer/optimizer.cu";
constexpr std::array kRuleNames{"AdamRule", "SgdRule", "MuonMomentumRule", "MuonDescentRule"};
constexpr double kUnbounded = std::numeric_limits<double>::infinity();

void check_range(std::string_view op, const char* name, double value, double limit = kUnbounded) {
  require(value >= 0 && value < limit, "{}: {} is {}. Pass a number of 0 or more, and less than {}.", op,
          name, value, limit);
}

void check_numbers(std::string_view op, const StepOptions& options) {
  if (options.live_numbers) {
    Check(op, "the numbers", options.live_numbers)
        .dtype(DType::kFloat64)
        .shape({sizeof(StepNumbers) / sizeof(double)})
        .contiguous();
    return;
  }
  const StepNumbers& n = options.numbers;
  check_range(op, "lr", n.lr);
  check_range(op, "weight_decay", n.weight_decay);
  check_range(op, "beta1 or the momentum", n.beta1, options.bias_correction ? 1 : kUnbounded);
  check_range(op, "beta2", n.beta2, 1);
  check_range(op, "eps", n.eps);
  check_range(op, "dampening", n.dampening);
  check_range(op, "max_grad_norm", n.max_grad_norm);
  require(options.step || !options.bias_correction || n.step >= 1, "{}: step is {}. Count steps from 1.", op,
          n.step);
}

}  // namespace

std::vector<Weights> checked_weights(std::string_view op, std::span<const Weights> weights) {
  std::vector<Weights> checked(weights.begin(), weights.end());
  for (Weights& w : checked) {
    const auto of = [&](const char* part) { return format("the {} of {}", part, w.name); };
    if (!w.master.values || w.remainder) Check(op, w.name, w.parameter).present();
    const Dims shape = (w.parameter ? w.parameter : w.master.values).shape;
    Check(op, w.name, w.parameter).wide().writable();
    Check(op, of("gradient"), w.gradient).present().wide().shape(shape);
    for (const auto& [part, state] :
         {std::pair{"master weight", &w.master}, std::pair{"first moment", &w.first},
          std::pair{"second moment", &w.second}}) {
      *state = checked_scaled(op, of(part), *state, shape);
      Check(op, of(part), state->values).writable();
    }
    if (!w.remainder) continue;
    require(w.parameter.dtype == DType::kBFloat16 && !w.master.values,
            "{}: {} has dtype {}, and a remainder. Give one only to a bfloat16 parameter without a master.",
            op, w.name, w.parameter.dtype);
    Check(op, of("remainder"), w.remainder).like(w.parameter).contiguous();
  }
  return checked;
}

Tensor begin_step(Program& program, std::string_view op, const StepOptions& options) {
  check_numbers(op, options);
  Check(op, "lr", options.lr).scalar();
  Check(op, "inv_scale", options.inverse_loss_scale).scalar();
  Check(op, "grad_scale", options.loss_scale).scalar();
  Check(op, "the gradients' norm", options.gradient_norm).scalar();
  Check(op, "step", options.step).scalar(DType::kInt32);
  if (options.advances_step) Check(op, "step", options.step).present();
  Check(op, "the flag that skips the step", options.skip)
      .scalar(options.skip.dtype == DType::kFloat32 ? DType::kFloat32 : DType::kInt32);
  Tensor coefficients = program.temporary(DType::kUInt8, {sizeof(StepCoefficients)});
  Arguments<BeginStepParams> args;
  *args = {.numbers = options.numbers,
           .advances_step = options.advances_step,
           .decoupled_decay = options.decoupled_decay,
           .bias_correction = options.bias_correction,
           .nesterov = options.nesterov,
           .first_run = options.first_run};
  args.bind(args->live_numbers, options.live_numbers);
  args.bind(args->lr, options.lr);
  args.bind(args->step, options.step);
  args.bind(args->skip, options.skip);
  args.bind(args->inverse_loss_scale, options.inverse_loss_scale);
  args.bind(args->loss_scale, options.loss_scale);
  args.bind(args->gradient_norm, options.gradient_norm);
  args.bind(args->result, coefficients);
  if (program.target().cuda) {
    program.launch({kFile, "ng::begin_step", 1, 1}, {args});
  } else {
    program.call(args, work_out_coefficients);
  }
  return coefficients;
}

void update_weights(Program& program, Update rule, const Tensor& coefficients,
                    std::span<const Weights> weights, float rate_factor) {
  std::vector<ListRow> rows;
  for (const Weights& w : weights) {
    const ListEntry master =
        w.remainder ? ListEntry{{w.remainder, {}}, true, true} : ListEntry{w.master, true};
    rows.push_back(
        {{{w.gradient, {}}}, {{w.parameter, {}}, true}, master, {w.first, true}, {w.second, true}});
  }
  Arguments<UpdateParams> common;
  common->rate_factor = rate_factor;
  common.bind(common->coefficients, coefficients);
  TablePlanner(program, std::move(rows), kUpdateRuns)
      .plan(common, [&](const auto& args, const std::string& types, std::span<const size_t> numbers) {
        if (!program.target().cuda) {
          const bool has_remainders = static_cast<bool>(weights[numbers.front()].remainder);
          return program.call(args,
                              [=](const UpdateParams& p) { update_weights_cpu(p, rule, has_remainders); });
        }
        const std::string kernel =
            format("ng::update_weights<ng::{}, {}>", kRuleNames.at(static_cast<size_t>(rule)), types);
        program.launch({kFile, kernel, args->table.chunks(), kTableThreads}, {args});
      });
}

void adam(Program& program, std::string_view op, const StepOptions& options,
          std::span<const Weights> weights) {
  const std::vector<Weights> checked = checked_weights(op, weights);
  for (const Weights& w : checked) {
    Check(op, "the first moment of " + w.name, w.first.values).present();
    Check(op, "the second moment of " + w.name, w.second.values).present();
  }
  update_weights(program, Update::kAdam, begin_step(program, op, options), checked);
}

void sgd(Program& program, std::string_view op, const StepOptions& options,
         std::span<const Weights> weights) {
  const std::vector<Weights> checked = checked_weights(op, weights);
  for (const Weights& w : checked) {
    require(!w.second.values, "{}: {} has a second moment, which SGD does not use. Leave it out.", op,
            w.name);
    if (options.numbers.beta1 != 0) Check(op, "the momentum buffer of " + w.name, w.first.values).present();
  }
  update_weights(program, Update::kSgd, begin_step(program, op, options), checked);
}

}  // namespace ng::ops
