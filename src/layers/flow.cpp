#include "layers/flow.h"

#include <utility>

#include "ops/copy/copy.h"
#include "ops/dropout/dropout.h"
#include "ops/quantize/quantize.h"

namespace ng::layers {

Flow::Flow(Program& program, const Tensor& given) : program_(program) {
  const Tensor matrix = ops::as_matrix(program, given);
  formula_ = {ops::identity(program, matrix)};
  spare_ = matrix.buffer != given.buffer;
}

void Flow::set(const Tensor& matrix) {
  formula_ = {ops::identity(program_, matrix)};
  spare_ = true;
}

void Flow::set(ops::Formula formula) {
  formula_ = std::move(formula);
  spare_ = false;
}

void Flow::add(std::string_view op, const Tensor& addend) {
  std::vector terms{formula_, ops::Formula{ops::identity(program_, addend)}};
  if (addend.dtype == DType::kFloat32 && dtype() != DType::kFloat32) std::swap(terms[0], terms[1]);
  set(ops::compose(program_, std::move(terms), [&](std::span<const Tensor> x) {
    return ops::bias_dropout_add(program_, op, x[0], {}, {}, x[1]);
  }));
}

void Flow::convert(DType dtype) {
  if (dtype != this->dtype()) set(ops::cast(program_, matrix(), dtype));
}

void Flow::reshape(const Dims& matrix_shape) {
  if (matrix_shape == Dims{producer().rows, producer().cols}) return;
  const Tensor before = matrix();
  const Tensor after = ops::as_matrix(program_, ops::reshape(program_, before, matrix_shape));
  formula_ = {ops::identity(program_, after)};
  spare_ = spare_ || after.buffer != before.buffer;
}

void Flow::sum_columns(const Tensor& sums, bool go_on) {
  const Tensor plain = go_on && !formula_.is_in_memory()
                           ? program_.temporary(dtype(), {producer().rows, producer().cols})
                           : Tensor{};
  ops::write(program_, producer(), {}, {.plain = plain, .column_sums = sums});
  if (plain) set(plain);
}

Tensor Flow::matrix() {
  if (!formula_.is_in_memory()) set(ops::materialize(program_, producer()));
  return producer().source;
}

Tensor Flow::take() {
  if (!spare_) set(ops::materialize(program_, producer()));
  spare_ = false;
  return producer().source;
}

}  // namespace ng::layers
