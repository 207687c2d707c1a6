// A product that is computed by the kernel which applies an activation to it, and writes the result in any of
// the writers' ways. Or by the one which applies RoPE.
//
// The product is planned first and the writer later, by different stages. So it is left pending, and the
// producer has it computed when a writer first asks for values.
#pragma once

#include <memory>

#include "ops/activation/activation.h"
#include "ops/gemm/gemm.h"

namespace ng::ops {

class PendingProduct {
 public:
  explicit PendingProduct(const Activation& activation) : pairs_(activation.gated) {}
  // For rotate(), on heads of this size.
  static PendingProduct of_heads(int64_t head_size);

  // Takes the place of gemm() and returns true, if the fused kernel suits the product and gains by it. `out`
  // is a new matrix.
  bool accept(Program& program, const Operand& a, const Operand& b, const Tensor& out,
              const GemmOptions& options);
  // Writes `out` now, unless that has been done. The bits are the same either way.
  void settle(Program& program) const;
  // Joins the product to the producer whose x is `out`. Unless it `stores`, `out` is written only if a writer
  // needs it twice.
  Producer feed(Producer producer, bool stores) const;

 private:
  class Product;

  PendingProduct() = default;

  bool pairs_ = false;
  int64_t head_size_ = 0;             // Zero before an activation.
  std::shared_ptr<Product> product_;  // Null until one is accepted.
};

}  // namespace ng::ops
