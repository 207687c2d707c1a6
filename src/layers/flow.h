// A matrix on its way through a chain, forward or backward. It stays a formula until something needs it in
// memory, so that the kernel which reads it can compute it.
#pragma once

#include "ops/compose/compose.h"

namespace ng::layers {

class Flow {
 public:
  // Of any strides, with its last axis as the columns.
  Flow(Program& program, const Tensor& given);

  const ops::Formula& formula() const { return formula_; }
  const ops::Producer& producer() const { return formula_.producer; }
  DType dtype() const { return producer().dtype; }
  // Whether take() costs nothing.
  bool is_spare() const { return spare_; }

  // Takes a whole temporary that nothing else will publish.
  void set(const Tensor& matrix);
  void set(ops::Formula formula);
  // The op's first input is the present value.
  void apply(const ops::ElementwiseOp& op) { set(ops::compose(program_, {formula_}, op)); }
  // The sum is FP32 if `addend` is, and otherwise keeps its type.
  void add(std::string_view op, const Tensor& addend);
  void convert(DType dtype);
  // The same elements in rows of another length.
  void reshape(const Dims& matrix_shape);
  // Writes the sum of each column, and in the same kernel the values, if a formula holds them and `go_on`.
  void sum_columns(const Tensor& sums, bool go_on);

  // The values in memory.
  Tensor matrix();
  // The same in a temporary that the caller may publish.
  Tensor take();

 private:
  Program& program_;
  ops::Formula formula_;
  bool spare_ = false;
};

}  // namespace ng::layers
