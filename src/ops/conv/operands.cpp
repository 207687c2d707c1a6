#include "ops/conv/operands.h"

#include <limits>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/reduce/reduce.h"

namespace ng::ops {

void check_signal(std::string_view op, const Tensor& x) {
  Check(op, "x", x).present().real();
  require(x.rank() == 3, "{}: x has shape {}. Pass a tensor of shape [batch, channels, length].", op,
          x.shape);
  require(x.size(0) * x.size(1) <= std::numeric_limits<int>::max(),
          "{}: x has shape {}, which is 2^31 rows or more. Pass fewer at a time.", op, x.shape);
}

void check_gradient(std::string_view op, std::string_view name, const Tensor& gradient,
                    const Tensor& argument) {
  require(!gradient || argument, "{}: grad_{} is given, but {} is not. Leave it out.", op, name, name);
  Check(op, format("grad_{}", name), gradient).like(argument);
}

void fill_each_with_zero(Program& program, std::initializer_list<Tensor> gradients) {
  for (const Tensor& gradient : gradients) {
    if (gradient) fill_zero(program, gradient);
  }
}

Tensor as_filter(const Tensor& parameter) {
  return parameter && parameter.rank() == 1 ? parameter.view({parameter.size(0), 1}) : parameter;
}

ConvExtent extent_of(const Tensor& y, int64_t history, int64_t begin, int64_t span) {
  return {y.size(0),
          y.size(2),
          history,
          begin,
          span,
          Divisor::of(ceil_div(y.size(2) - begin, span)),
          Divisor::of(y.size(1))};
}

PartialSums::PartialSums(Program& program, const Tensor& gradient, int64_t channels,
                         const ConvExtent& extent) {
  if (!gradient) return;
  gradient_ = as_filter(gradient);
  const bool reversed = gradient_.stride(1) < 0;
  if (reversed) gradient_ = gradient_.flipped(1);
  const int64_t group = channels / gradient_.size(0);
  partials_ = program.temporary(accumulator_of(gradient.dtype),
                                {extent.batch * extent.spans.value * group, gradient.numel()});
  layout_ = {nullptr, gradient.numel(), reversed ? -1 : 1, gradient_.size(1), Divisor::of(group)};
}

void PartialSums::finish(Program& program) const {
  if (!gradient_) return;
  if (gradient_.is_contiguous()) return sum_partials(program, partials_, gradient_);
  const Tensor sums = program.temporary(gradient_.dtype, gradient_.shape);
  sum_partials(program, partials_, sums);
  copy(program, sums, gradient_);
}

Tensor UnitStride::stand_in(const Tensor& signal) const {
  if (!signal) return {};
  const Tensor inner_last = signal.transposed(axis_, 2);
  if (inner_last.has_contiguous_rows()) return {};
  const Dims aligned =
      inner_last.shape.with_last(round_up(signal.size(axis_), kVectorBytes / size_of(signal.dtype)));
  return program_.temporary(signal.dtype, aligned).slice(2, 0, signal.size(axis_)).transposed(axis_, 2);
}

Tensor UnitStride::input(const Tensor& signal) const {
  Tensor staged = stand_in(signal);
  if (!staged) return signal;
  copy(program_, signal, staged);
  return staged;
}

Tensor UnitStride::output(const Tensor& signal) {
  Tensor staged = stand_in(signal);
  if (!staged) return signal;
  copies_.emplace_back(staged, signal);
  return staged;
}

void UnitStride::finish() const {
  for (const auto& [staged, signal] : copies_) copy(program_, staged, signal);
}

}  // namespace ng::ops
