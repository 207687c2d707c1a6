#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "ops/norm/norm_backends.h"
#include "ops/quantize/quantize_backends.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/sums.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

template <class Term>
float mean_of(int64_t count, Term term) {
  return static_cast<float>(cpu::sum_of(count, term) / static_cast<double>(count));
}

float row_mean(const NormParams& p, int64_t row) { return p.mean == nullptr ? 0.0F : p.mean[row]; }

NG_VECTORISED void measure(const NormParams& p, int64_t row, const float* x) {
  if (p.mean != nullptr) p.mean[row] = mean_of(p.cols, [&](int64_t i) { return x[i]; });
  const float mean = row_mean(p, row);
  const float variance = mean_of(p.cols, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
  p.inverse_deviation[row] = 1.0F / std::sqrt(variance + p.epsilon);
}

// Turns a run of x into one of y, in place.
NG_VECTORISED void apply(const NormParams& p, int64_t row, int64_t col, int64_t count, const float* gamma,
                         float* __restrict x) {
  const float mean = row_mean(p, row);
  const float factor = p.inverse_deviation[row];
  for (int64_t i = 0; i < count; ++i) x[i] = (x[i] - mean) * factor * (gamma[i] + p.gamma_offset);
  cpu::accumulate(p.beta, 0, col, count, x);
}

// Turns a row of x into its gradient, in place. `grad` holds that of y, and is overwritten.
NG_VECTORISED void differentiate(const NormParams& p, int64_t row, const float* gamma, float* __restrict x,
                                 float* __restrict grad, float* __restrict gamma_sums) {
  const float mean = row_mean(p, row);
  const float factor = p.inverse_deviation[row];
  for (int64_t i = 0; i < p.cols; ++i) {
    x[i] = (x[i] - mean) * factor;
    gamma_sums[i] += grad[i] * x[i];
    grad[i] *= gamma[i] + p.gamma_offset;
  }
  const float along_ones = p.mean == nullptr ? 0.0F : mean_of(p.cols, [&](int64_t i) { return grad[i]; });
  const float along_x = mean_of(p.cols, [&](int64_t i) { return grad[i] * x[i]; });
  for (int64_t i = 0; i < p.cols; ++i) x[i] = factor * (grad[i] - along_ones - x[i] * along_x);
}

std::vector<float> load_gamma(const NormParams& p) {
  std::vector<float> gamma(p.cols);
  cpu::load(p.gamma, 0, 0, p.cols, gamma.data());
  return gamma;
}

}  // namespace

void norm_rows_cpu(const NormParams& p) {
  const std::vector<float> gamma = load_gamma(p);
  cpu::parallel_rows(p.rows, p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> x(p.cols);
    float amax = 0;
    for (int64_t row = begin; row < end; ++row) {
      cpu::load(p.x, row, 0, p.cols, x.data());
      measure(p, row, x.data());
      if (p.y.data == nullptr && p.amax == nullptr) continue;
      apply(p, row, 0, p.cols, gamma.data(), x.data());
      if (p.y.data != nullptr) cpu::store(p.y, row, 0, p.cols, x.data());
      if (p.amax != nullptr) amax = largest_magnitude(x.data(), p.cols, amax);
    }
    cpu::round_to(p.x.dtype, 1, &amax);
    if (p.amax != nullptr) raise_amax(p.amax, amax);
  });
}

void norm_apply_cpu(const NormParams& p, const Run& run) {
  std::array<float, kTileSize> gamma;
  cpu::load(p.gamma, 0, run.col, run.count, gamma.data());
  cpu::load(p.x, run.row, run.col, run.count, run.values[0]);
  apply(p, run.row, run.col, run.count, gamma.data(), run.values[0]);
}

int64_t norm_partial_rows_cpu(int64_t rows) { return std::min<int64_t>(ceil_div(rows, 32), 256); }

void norm_backward_cpu(const NormParams& p) {
  const std::vector<float> gamma = load_gamma(p);
  cpu::parallel_for(p.partial_rows, [&](int64_t share) {
    std::vector<float> x(p.cols);
    std::vector<float> grad(p.cols);
    float* gamma_sums = p.gamma_partials + share * p.cols;
    float* beta_sums = p.beta_partials == nullptr ? nullptr : p.beta_partials + share * p.cols;
    std::fill_n(gamma_sums, p.cols, 0.0F);
    if (beta_sums != nullptr) std::fill_n(beta_sums, p.cols, 0.0F);
    for (int64_t row = share * p.rows / p.partial_rows; row < (share + 1) * p.rows / p.partial_rows; ++row) {
      cpu::load(p.x, row, 0, p.cols, x.data());
      cpu::load(p.grad_y, row, 0, p.cols, grad.data());
      if (beta_sums != nullptr) cpu::accumulate(p.grad_y, row, 0, p.cols, beta_sums);
      differentiate(p, row, gamma.data(), x.data(), grad.data(), gamma_sums);
      cpu::accumulate(p.grad_residual, row, 0, p.cols, x.data());
      cpu::store(p.grad_x, row, 0, p.cols, x.data());
    }
  });
}

}  // namespace ng::ops
