#include <atomic>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "ops/multi_tensor/multi_tensor_backends.h"
#include "ops/multi_tensor/table_cpu.h"

namespace ng::ops {
namespace {

// Returns the bits of the largest magnitude among the products.
NG_VECTORISED uint32_t multiply(std::span<float> values, float factor) {
  uint32_t largest = 0;
  for (float& value : values) {
    value *= factor;
    largest = std::max(largest, magnitude_bits(value));
  }
  return largest;
}

double squares_of(const StretchValues& values, int64_t count, double factor) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += (values[i] * factor) * (values[i] * factor);
  return sum;
}

}  // namespace

void scale_tensors_cpu(const ListScaleParams& p) {
  std::atomic<bool> finite = true;
  for_each_stretch(p.table, [&](const TableStretch& at) {
    StretchValues values;
    at.read(0, values);
    if (multiply(std::span(values).first(at.count), p.factor.value()) >= kInfinityBits) finite = false;
    at.write(1, values);
  });
  if (!finite) p.factor.report(kInfinityBits);
}

void cast_tensors_cpu(const ListCastParams& p) {
  std::vector<float> amaxes(p.table.chunks());
  for_each_stretch(p.table, [&](const TableStretch& at) {
    StretchValues values;
    at.read(0, values);
    const std::span<float> present = std::span(values).first(at.count);
    for (const float value : present) amaxes[at.chunk] = std::max(amaxes[at.chunk], std::abs(value));
    multiply(present, *p.numbers[p.table.row_of(at.chunk)].scale);
    cpu::store(at.arrays[1].data, at.dtypes[1], at.begin, at.count, values.data());
  });
  for (int chunk = 0; chunk < p.table.chunks(); ++chunk) {
    const auto& [scale, amax, scale_inv] = p.numbers[p.table.row_of(chunk)];
    *amax = std::max(*amax, amaxes[chunk]);
    *scale_inv = 1.0F / *scale;
  }
}

void sum_squares_cpu(const ListSquaresParams& p) {
  std::vector<double> sums(p.table.chunks());
  for_each_stretch(p.table, [&](const TableStretch& at) {
    StretchValues values;
    at.read(0, values);
    sums[at.chunk] += squares_of(values, at.count, p.factor.value());
  });
  std::ranges::transform(sums, p.sums, [](double sum) { return static_cast<float>(sum); });
}

void finish_norms_cpu(const ListNormParams& p) {
  for (const auto& [begin, end, norm] : std::span(p.ranges).first(p.count)) {
    *norm = static_cast<float>(std::sqrt(std::accumulate(p.sums + begin, p.sums + end, 0.0)));
    p.factor.report(magnitude_bits(*norm));
  }
}

}  // namespace ng::ops
