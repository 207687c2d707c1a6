#include <algorithm>
#include <limits>
#include <vector>

#include "ops/softmax/softmax_backends.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/sums.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

NG_VECTORISED void normalize_row(const SoftmaxParams& p, int64_t index, float* __restrict x) {
  const SoftmaxRow row(p, index);
  const int64_t count = row.visible();
  cpu::load(p.x, index, 0, count, x);
  for (int64_t i = 0; i < count; ++i) x[i] *= p.scale;
  if (p.mask != nullptr) {
    const uint8_t* mask = row.mask();
    const int64_t stride = p.mask_strides[3];
    for (int64_t i = 0; i < count; ++i)
      x[i] = mask[i * stride] != 0 ? -std::numeric_limits<float>::infinity() : x[i];
  }
  float max = row.least_max();
#pragma omp simd reduction(max : max)
  for (int64_t i = 0; i < count; ++i) max = x[i] > max ? x[i] : max;
  for (int64_t i = 0; i < count; ++i) x[i] = fast_exp(x[i] - max);
  const float factor =
      row.normalizer(max, static_cast<float>(cpu::sum_of(count, [&](int64_t i) { return x[i]; })), true);
  for (int64_t i = 0; i < count; ++i) x[i] *= factor;
  std::fill(x + count, x + p.cols, 0.0F * factor);
  cpu::store(p.y, index, 0, p.cols, x);
}

NG_VECTORISED void differentiate_row(const SoftmaxParams& p, int64_t index, float* __restrict y,
                                     float* __restrict grad) {
  const SoftmaxRow row(p, index);
  const int64_t count = row.visible();
  cpu::load(p.y, index, 0, count, y);
  cpu::load(p.grad_y, index, 0, count, grad);
  // The logarithm of a masked element sends back an infinite gradient.
  for (int64_t i = 0; i < count; ++i) grad[i] = y[i] == 0.0F ? 0.0F : grad[i];
  const auto along_y = static_cast<float>(cpu::sum_of(count, [&](int64_t i) { return y[i] * grad[i]; }));
  row.record_offset_term(along_y);
  for (int64_t i = 0; i < count; ++i) grad[i] = y[i] * ((grad[i] - along_y) * p.scale);
  std::fill(grad + count, grad + p.cols, 0.0F);
  cpu::store(p.grad_x, index, 0, p.cols, grad);
}

}  // namespace

void softmax_cpu(const SoftmaxParams& p) {
  cpu::parallel_rows(p.rows, p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> x(p.cols);
    for (int64_t row = begin; row < end; ++row) normalize_row(p, row, x.data());
  });
}

void softmax_backward_cpu(const SoftmaxParams& p) {
  cpu::parallel_rows(p.rows, p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> y(p.cols);
    std::vector<float> grad(p.cols);
    for (int64_t row = begin; row < end; ++row) differentiate_row(p, row, y.data(), grad.data());
  });
}

}  // namespace ng::ops
