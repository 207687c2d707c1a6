#include <algorithm>
#include <cmath>
#include <vector>

#include "ops/loss/cross_entropy_backends.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

void check_targets(std::string_view op, const CrossEntropyParams& p) {
  for (int64_t row = 0; row < p.rows; ++row) {
    const int64_t target = p.target(row);
    require(p.is_class(target) || target == p.ignore_index,
            "{}: element {} of the target is {}. Pass a class from 0 to {}, or {} to ignore it.", op, row,
            target, p.all_classes - 1, p.ignore_index);
  }
}

NG_VECTORISED RowSummary summarise(const CrossEntropyParams& p, const float* x, int64_t column) {
  float max = RowSummary{}.max;
#pragma omp simd reduction(max : max)
  for (int64_t i = 0; i < p.classes; ++i) max = x[i] > max ? x[i] : max;

  // FP64 totals of FP32 blocks keep the sums vectorised, and accurate at any width.
  constexpr int64_t kBlock = 256;
  double sum_exp = 0;
  double mean = 0;
  for (int64_t begin = 0; begin < p.classes; begin += kBlock) {
    const int64_t end = std::min(p.classes, begin + kBlock);
    float block_sum_exp = 0;
    float block_mean = 0;
#pragma omp simd reduction(+ : block_sum_exp, block_mean)
    for (int64_t i = begin; i < end; ++i) {
      block_sum_exp += fast_exp(x[i] - max);
      block_mean += x[i] * p.inverse_classes;
    }
    sum_exp += block_sum_exp;
    mean += block_mean;
  }
  return {max, static_cast<float>(sum_exp), static_cast<float>(mean), column < 0 ? 0 : x[column]};
}

// Turns a row of logits into their gradient, in place.
NG_VECTORISED void differentiate(const CrossEntropyParams& p, int64_t row, float* __restrict x) {
  const RowGradient gradient(p, row);
  const int64_t column = p.column(p.target(row));
  const float at_target = column < 0 ? 0 : gradient(x[column], true);
  for (int64_t i = 0; i < p.classes; ++i) x[i] = gradient(x[i], false);
  if (column >= 0) x[column] = at_target;
}

void finish_row(const CrossEntropyParams& p, int64_t row, const RowSummary& summary) {
  p.summaries[row] = summary;
  p.loss(row) = p.target(row) == p.ignore_index ? 0 : p.margin(summary) + std::log(summary.sum_exp);
}

}  // namespace

void cross_entropy_merge_cpu(const CrossEntropyParams& p) {
  for (int64_t row = 0; row < p.rows; ++row) finish_row(p, row, p.merged(row));
}

void cross_entropy_mean_cpu(const CrossEntropyParams& p) {
  double total = 0;
  double counted = 0;
  for (int64_t row = 0; row < p.rows; ++row) {
    total += p.loss(row);
    if (p.target(row) != p.ignore_index) counted += 1;
  }
  *p.counted = static_cast<float>(counted);
  *p.mean_loss = static_cast<float>(total / std::max(counted, 1.0));
}

void cross_entropy_cpu(std::string_view op, const CrossEntropyParams& p) {
  check_targets(op, p);
  cpu::parallel_rows(p.rows, p.classes, [&](int64_t begin, int64_t end) {
    std::vector<float> x(p.classes);
    for (int64_t row = begin; row < end; ++row) {
      RowSummary summary;
      if (const int64_t target = p.target(row); target != p.ignore_index) {
        cpu::load(p.logits, row, 0, p.classes, x.data());
        summary = summarise(p, x.data(), p.column(target));
      }
      finish_row(p, row, summary);
    }
  });
}

void cross_entropy_backward_cpu(std::string_view op, const CrossEntropyParams& p) {
  check_targets(op, p);
  cpu::parallel_rows(p.rows, p.classes, [&](int64_t begin, int64_t end) {
    std::vector<float> x(p.classes);
    for (int64_t row = begin; row < end; ++row) {
      if (p.target(row) == p.ignore_index) {
        std::ranges::fill(x, 0.0F);
      } else {
        cpu::load(p.logits, row, 0, p.classes, x.data());
        differentiate(p, row, x.data());
      }
      cpu::store(p.grad_logits, row, 0, p.classes, x.data());
    }
  });
}

}  // namespace ng::ops
