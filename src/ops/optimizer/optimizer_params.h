// The arithmetic of an optimizer's step, which the CUDA kernels and their CPU twins share.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

#include "ops/multi_tensor/table_params.h"

namespace ng {

inline constexpr int kUpdateRuns = 2;

// What a schedule may change without a new plan.
struct StepNumbers {
  double lr;
  double weight_decay;
  double beta1;  // Or the momentum.
  double beta2;
  double eps;
  double dampening;  // The gradient's share of the first moment is 1 minus this. For Adam and Muon, beta1.
  double step;       // Counts from 1.
  double gradient_factor;
  double max_grad_norm;
};

// Worked out once a step, in FP64.
struct StepCoefficients {
  float gradient_factor;
  float coupled_decay;
  float decoupled_decay;
  float rate;
  float beta1;
  float share1;
  float beta2;
  float share2;
  float correction2;
  float eps;
  uint32_t step;
  bool skip;
  bool nesterov;
  bool first_run;
};

struct BeginStepParams {
  StepNumbers numbers;
  const StepNumbers* live_numbers;
  const float* lr;
  int* step;
  const uint32_t* skip;
  const float* inverse_loss_scale;
  const float* loss_scale;
  const float* gradient_norm;
  StepCoefficients* result;
  bool advances_step;
  bool decoupled_decay;
  bool bias_correction;
  bool nesterov;
  bool first_run;
};

// By squaring, so that both devices give the same bits.
NG_PORTABLE double integer_power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 == 1 ? base : 1;
  return result;
}

NG_PORTABLE void work_out_coefficients(const BeginStepParams& p) {
  const StepNumbers n = p.live_numbers != nullptr ? *p.live_numbers : p.numbers;
  const bool skip = p.skip != nullptr && *p.skip != 0;
  if (p.advances_step && !skip) ++*p.step;
  const int64_t step = p.step != nullptr ? *p.step : static_cast<int64_t>(n.step);
  const double lr = p.lr != nullptr ? *p.lr : n.lr;
  double factor = n.gradient_factor;
  if (p.inverse_loss_scale != nullptr) factor *= *p.inverse_loss_scale;
  if (p.loss_scale != nullptr) factor /= *p.loss_scale;
  if (p.gradient_norm != nullptr) {
    const double clip = n.max_grad_norm / (*p.gradient_norm * fabs(factor) + 1e-6);
    factor *= clip > 1 ? 1 : clip;  // A NaN passes through.
  }
  const auto corrected = [&](double beta) { return p.bias_correction ? 1 - integer_power(beta, step) : 1; };
  *p.result = {static_cast<float>(factor),
               static_cast<float>(p.decoupled_decay ? 0 : n.weight_decay),
               static_cast<float>(p.decoupled_decay ? lr * n.weight_decay : 0),
               static_cast<float>(lr / corrected(n.beta1)),
               static_cast<float>(n.beta1),
               static_cast<float>(1 - n.dampening),
               static_cast<float>(n.beta2),
               static_cast<float>(1 - n.beta2),
               static_cast<float>(1 / sqrt(corrected(n.beta2))),
               static_cast<float>(n.eps),
               static_cast<uint32_t>(step),
               skip,
               p.nesterov,
               p.first_run};
}

// numerator / (sqrt(square) * factor + eps). The GPU's approximations err by a few units in the last place,
// and have no slow path for the zeros that a sparse gradient is full of.
NG_PORTABLE float over_root(float numerator, float square, float factor, float eps) {
#ifdef __CUDACC_RTC__
  float root;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(square));
  return __fdividef(numerator, root * factor + eps);
#else
  return numerator / (std::sqrt(square) * factor + eps);
#endif
}

// A rule takes one element's gradient and weight, moves its moments, and returns its new weight.
struct UpdateRule {
  static constexpr bool kReadsWeight = true;

  NG_PORTABLE static float gradient(const StepCoefficients& c, float g, float w) {
    return g * c.gradient_factor + c.coupled_decay * w;
  }
  NG_PORTABLE static float descend(const StepCoefficients& c, float w, float direction) {
    return w - (c.decoupled_decay * w + c.rate * direction);
  }
};

struct AdamRule : UpdateRule {
  NG_PORTABLE static float apply(const StepCoefficients& c, float g, float w, float& first, float& second) {
    g = gradient(c, g, w);
    first = c.beta1 * first + c.share1 * g;
    second = c.beta2 * second + c.share2 * g * g;
    return descend(c, w, over_root(first, second, c.correction2, c.eps));
  }
};

struct SgdRule : UpdateRule {
  NG_PORTABLE static float apply(const StepCoefficients& c, float g, float w, float& first,
                                 float& /*second*/) {
    g = gradient(c, g, w);
    first = c.first_run || c.beta1 == 0 ? g : c.beta1 * first + c.share1 * g;
    return descend(c, w, c.nesterov ? g + c.beta1 * first : first);
  }
};

// Muon's first half. What it returns is the direction to make orthogonal.
struct MuonMomentumRule : UpdateRule {
  static constexpr bool kReadsWeight = false;

  NG_PORTABLE static float apply(const StepCoefficients& c, float g, float /*w*/, float& first,
                                 float& /*second*/) {
    g *= c.gradient_factor;
    first = c.beta1 * first + c.share1 * g;
    return c.nesterov ? c.share1 * g + c.beta1 * first : first;
  }
};

// Its second half, whose gradient is that direction.
struct MuonDescentRule : UpdateRule {
  NG_PORTABLE static float apply(const StepCoefficients& c, float g, float w, float& /*first*/,
                                 float& /*second*/) {
    return descend(c, w, g);
  }
};

// The signed distance, in FP32 codes, from a BF16 parameter to its master.
struct low_bits {  // NOLINT(readability-identifier-naming): a storage type, like bf16.
  uint16_t bits;
};

NG_PORTABLE float join_master(uint32_t high, uint32_t low) {
  return float_of((high << 16) + ((low ^ 0x8000U) - 0x8000U));
}

// The parameter's bits above the remainder's. Ties round away from zero, which keeps the distance in 16 bits.
NG_PORTABLE uint32_t split_master(float master) {
  const uint32_t bits = magnitude_bits(master) > kInfinityBits ? 0x7FC00000U : bits_of(master);
  return ((bits + 0x8000U) & 0xFFFF0000U) | (bits & 0xFFFFU);
}

enum UpdateList : uint8_t { kGradients, kParameters, kMasters, kFirstMoments, kSecondMoments, kUpdateLists };

NG_PORTABLE UnbiasedRounding rounding_of(const StepCoefficients& c, UpdateList list) {
  return {c.step * kUpdateLists + list, list == kSecondMoments};
}

struct UpdateParams {
  const StepCoefficients* coefficients;
  float rate_factor;
  TensorTable<kUpdateLists> table;
};

}  // namespace ng
