#include "ops/optimizer/optimizer.h"

#include "c_api/multi_tensor.h"
#include "ops/optimizer/qk_clip.h"

using namespace ng;
using namespace ng::c_api;

namespace {

std::vector<ops::Weights> read_weights(Call& call, const ng_weights* weights) {
  const auto given = call.read("weights", weights);
  const auto gradients = unscaled(call, "weights.gradients",
                                  read_list(call, "weights.gradients", given.gradients, ListUse::kRead));
  const auto others = [&](const char* name, const ng_tensor_list* list, ListUse use = ListUse::kWritten) {
    auto result =
        list == nullptr ? std::vector<ops::Scaled>(gradients.size()) : read_list(call, name, list, use);
    require(result.size() == gradients.size(),
            "{}: {}.count is {}, and there are {} gradients. Pass as many.", call.op(), name, result.size(),
            gradients.size());
    return result;
  };
  const auto parameters =
      unscaled(call, "weights.parameters", others("weights.parameters", given.parameters));
  const auto remainders = unscaled(call, "weights.remainders",
                                   others("weights.remainders", given.remainders, ListUse::kRemainders));
  const auto masters = others("weights.masters", given.masters);
  const auto firsts = others("weights.first_moments", given.first_moments);
  const auto seconds = others("weights.second_moments", given.second_moments);
  std::vector<ops::Weights> result(gradients.size());
  for (size_t i = 0; i < result.size(); ++i) {
    result[i] = {format("parameter {}", i),
                 gradients[i],
                 parameters[i],
                 masters[i],
                 remainders[i],
                 firsts[i],
                 seconds[i]};
  }
  return result;
}

enum class Method : uint8_t { kAdam, kSgd, kMuon };

ops::StepOptions read_step(Call& call, Method method, StepNumbers numbers, const ng_step_options* options) {
  const auto given = call.read_optional("options", options);
  const auto flag = [&](const char* name, int32_t value, bool applies) {
    require(applies || value == 0, "{}: {} is {}, but this method has no such option. Leave it zero.",
            call.op(), name, value);
    return call.flag(name, value);
  };
  require((given.gradient_norm != nullptr) == (given.max_grad_norm != 0),
          "{}: options.max_grad_norm is {}. Pass a positive number with options.gradient_norm, or neither.",
          call.op(), given.max_grad_norm);
  numbers.weight_decay = given.weight_decay;
  numbers.step = static_cast<double>(given.step);
  numbers.gradient_factor = 1;
  numbers.max_grad_norm = given.max_grad_norm;
  return {.numbers = numbers,
          .lr = call.optional_input("options.lr", given.lr),
          .step = call.optional_output("options.step_count", given.step_count),
          .advances_step = given.step_count != nullptr,
          .skip = call.optional_input("options.skip", given.skip),
          .inverse_loss_scale = call.optional_input("options.inverse_scale", given.inverse_scale),
          .gradient_norm = call.optional_input("options.gradient_norm", given.gradient_norm),
          .decoupled_decay = call.flag("options.decoupled_decay", given.decoupled_decay),
          .bias_correction = flag("options.bias_correction", given.bias_correction, method == Method::kAdam),
          .nesterov = flag("options.nesterov", given.nesterov, method != Method::kAdam),
          .first_run = flag("options.first_run", given.first_run, method == Method::kSgd)};
}

ops::NewtonSchulz read_iteration(const Call& call, const ng_newton_schulz* iteration) {
  const auto given = call.read_optional("iteration", iteration);
  ops::NewtonSchulz result;
  if (given.a != 0 || given.b != 0 || given.c != 0) {
    result.coefficients = {static_cast<float>(given.a), static_cast<float>(given.b),
                           static_cast<float>(given.c)};
  }
  if (given.eps != 0) result.eps = static_cast<float>(given.eps);
  if (given.steps != 0) result.steps = given.steps;
  result.rate = static_cast<ops::MuonRate>(
      call.choice("iteration.rate", given.rate, "NG_MUON_RATE_", NG_MUON_RATE_MATCH_ADAMW));
  return result;
}

}  // namespace

ng_status ng_adam(const ng_weights* weights, double lr, double beta1, double beta2, double eps,
                  const ng_step_options* options, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const auto listed = read_weights(call, weights);
    const auto step =
        read_step(call, Method::kAdam,
                  {.lr = lr, .beta1 = beta1, .beta2 = beta2, .eps = eps, .dampening = beta1}, options);
    ops::adam(call.program(), call.op(), step, listed);
  });
}

ng_status ng_sgd(const ng_weights* weights, double lr, double momentum, double dampening,
                 const ng_step_options* options, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const auto listed = read_weights(call, weights);
    const auto step =
        read_step(call, Method::kSgd, {.lr = lr, .beta1 = momentum, .dampening = dampening}, options);
    ops::sgd(call.program(), call.op(), step, listed);
  });
}

ng_status ng_muon(const ng_weights* weights, double lr, double momentum, const ng_newton_schulz* iteration,
                  const ng_step_options* options, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const auto listed = read_weights(call, weights);
    const auto step =
        read_step(call, Method::kMuon, {.lr = lr, .beta1 = momentum, .dampening = momentum}, options);
    ops::muon(call.program(), call.op(), step, read_iteration(call, iteration), listed);
  });
}

ng_status ng_qk_clip(const ng_projection* const* projections, int64_t count, double threshold, double alpha,
                     ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    require(count >= 0, "{}: count is {}. Pass 0 or more.", call.op(), count);
    if (count > 0) call.require_pointer("projections", static_cast<const void*>(projections));
    std::vector<ops::HeadRows> parts;
    for (int64_t i = 0; i < count; ++i) {
      const std::string name = format("projections[{}]", i);
      const auto p = call.read(name, projections[i]);
      const Tensor tensor = call.output(name + ".tensor", p.tensor);
      const Tensor max_logit = call.input(name + ".max_logit", p.max_logit);
      require(p.query_stride != 0 || p.key_stride != 0,
              "{}: {}.query_stride and key_stride are both 0. Set at least one.", call.op(), name);
      if (p.query_stride != 0) {
        parts.push_back(
            {name, tensor, max_logit, p.kv_heads, p.head_size, p.query_row, p.query_stride, false});
      }
      if (p.key_stride != 0) {
        parts.push_back({name, tensor, max_logit, p.kv_heads, p.head_size, p.key_row, p.key_stride, true});
      }
    }
    ops::qk_clip(call.program(), call.op(), static_cast<float>(threshold), static_cast<float>(alpha), parts);
  });
}
