#include <array>
#include <type_traits>

#include "ops/activation/activation_backends.h"
#include "ops/quantize/quantize_params.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

using Row = std::array<float, kTileSize>;

template <int kCandidate = 0, class Function>
void dispatch_curve(Curve curve, Function function) {
  constexpr auto kCurve = static_cast<Curve>(kCandidate);
  if (curve == kCurve) return function(std::integral_constant<Curve, kCurve>{});
  if constexpr (kCurve != Curve::kClampedSilu) dispatch_curve<kCandidate + 1>(curve, function);
}

}  // namespace

NG_VECTORISED void activate_cpu(const ActivationParams& params, const Run& run) {
  const ActivationParams p = params;  // A copy, which the stores below cannot alias.
  Row a;
  Row b;
  cpu::load(p.x, run.row, run.col, run.count, a.data());
  if (p.gated) cpu::load(p.x, run.row, p.cols + run.col, run.count, b.data());
  dispatch_curve(p.curve, [&, y = run.values[0]](auto curve) {
    for (int64_t i = 0; i < run.count; ++i) y[i] = curve_at<curve()>(p, a[i]).value;
    if (!p.gated) return;
    for (int64_t i = 0; i < run.count; ++i) y[i] *= gate_at<curve()>(p, b[i]).value;
  });
}

NG_VECTORISED void activate_backward_cpu(const ActivationParams& params, const Run& run) {
  const ActivationParams p = params;
  Row a;
  Row b;
  Row grad_y;
  cpu::load(p.x, run.row, run.col, run.count, a.data());
  if (p.gated) cpu::load(p.x, run.row, p.cols + run.col, run.count, b.data());
  cpu::load(p.grad_y, run.row, run.col, run.count, grad_y.data());
  dispatch_curve(p.curve, [&, grad_a = run.values[0], grad_b = run.values[1]](auto curve) {
    if (!p.gated) {
      for (int64_t i = 0; i < run.count; ++i) grad_a[i] = grad_y[i] * curve_at<curve()>(p, a[i]).derivative;
      return;
    }
    for (int64_t i = 0; i < run.count; ++i) {
      const auto [f, df] = curve_at<curve()>(p, a[i]);
      const auto [g, dg] = gate_at<curve()>(p, b[i]);
      grad_a[i] = grad_y[i] * df * g;
      grad_b[i] = grad_y[i] * f * dg;
    }
  });
}

}  // namespace ng::ops
