#include "ops/activation/activation.h"

#include <array>
#include <cmath>

#include "core/checks.h"
#include "ops/activation/activation_backends.h"
#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

struct Name {
  std::string_view name;
  Curve curve;
  bool gated;
};

constexpr std::array<Name, 11> kNames{{
    {"gelu", Curve::kGelu, false},
    {"geglu", Curve::kGelu, true},
    {"qgelu", Curve::kQuickGelu, false},
    {"qgeglu", Curve::kQuickGelu, true},
    {"relu", Curve::kRelu, false},
    {"reglu", Curve::kRelu, true},
    {"srelu", Curve::kSquaredRelu, false},
    {"sreglu", Curve::kSquaredRelu, true},
    {"silu", Curve::kSilu, false},
    {"swiglu", Curve::kSilu, true},
    {"clamped_swiglu", Curve::kClampedSilu, true},
}};

// Forward if `grad_y` is absent.
Producer plan(Program& program, std::string_view op, const Activation& activation, const Tensor& x,
              const Tensor& grad_y) {
  Check(op, "x", x).present().wide().min_rank(1);
  const int halves = activation.gated ? 2 : 1;
  require(x.cols() % halves == 0, "{}: x has shape {}. A gated activation needs an even last dimension.", op,
          x.shape);
  require(activation.limit >= 0 && std::isfinite(activation.alpha),
          "{}: the activation's limit is {} and its alpha {}. Pass a limit of 0 or more and a finite alpha.",
          op, activation.limit, activation.alpha);
  const int64_t cols = x.cols() / halves;
  Check(op, "grad_y", grad_y).dtype(x.dtype).shape(x.shape.with_last(cols));

  const Tensor x_matrix = as_matrix(program, x);
  const Tensor grad_matrix = as_matrix(program, grad_y);
  Arguments<ActivationParams> args;
  args.bind(args->x, x_matrix);
  args.bind(args->grad_y, grad_matrix);
  args->cols = cols;
  args->curve = activation.curve;
  args->gated = activation.gated;
  args->limit = activation.limit;
  args->alpha = activation.alpha;
  Producer producer{.rows = x.rows(),
                    .cols = grad_y ? x.cols() : cols,
                    .dtype = x.dtype,
                    .halves = grad_y ? halves : 1,
                    .file = "ops/activation/activation.cu",
                    .template_prefix = format("ng::Activation<{}, ng::Curve({}), {}, {}", kernel_type(x),
                                              static_cast<int>(activation.curve), activation.gated,
                                              static_cast<bool>(grad_y)),
                    .aligned = x_matrix.has_aligned_rows() && grad_matrix.has_aligned_rows()};
  producer.bind(args, grad_y ? activate_backward_cpu : activate_cpu);
  return producer;
}

}  // namespace

Activation Activation::named(std::string_view op, std::string_view name) {
  std::string choices;
  for (const Name& entry : kNames) {
    if (entry.name == name) return {entry.curve, entry.gated};
    choices += format("{}{}", choices.empty() ? "" : ", ", entry.name);
  }
  fail(Fault::kInvalidArgument, "{}: activation is '{}'. Pass one of {}.", op, name, choices);
}

Producer activate(Program& program, std::string_view op, const Activation& activation, const Tensor& x) {
  return plan(program, op, activation, x, {});
}

Producer activate_backward(Program& program, std::string_view op, const Activation& activation,
                           const Tensor& x, const Tensor& grad_y) {
  Check(op, "grad_y", grad_y).present();
  return plan(program, op, activation, x, grad_y);
}

}  // namespace ng::ops
