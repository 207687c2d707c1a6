// Argument checks whose messages name the op, the argument, the value and the remedy.
#pragma once

#include <string_view>

#include "core/tensor.h"

namespace ng {

// `Check(op, "x", x).wide().rank(2)`. Checks on an absent tensor pass, except for present().
class Check {
 public:
  Check(std::string_view op, std::string_view name, const Tensor& tensor)
      : op_(op), name_(name), tensor_(tensor) {}

  const Check& present() const;
  // FP32, FP16 or BF16.
  const Check& wide() const;
  // Wide, or FP64.
  const Check& real() const;
  const Check& fp8() const;
  // int32 or int64.
  const Check& integer() const;
  const Check& dtype(DType expected) const;
  const Check& rank(int expected) const;
  const Check& min_rank(int least) const;
  const Check& shape(const Dims& expected) const;
  // Has the dtype and shape of `other`.
  const Check& like(const Tensor& other) const { return dtype(other.dtype).shape(other.shape); }
  const Check& contiguous() const;
  // Each element has an address of its own.
  const Check& writable() const;
  // One number.
  const Check& scalar(DType expected = DType::kFloat32) const;
  // The {seed, offset} pair that philox() reads.
  const Check& random_state() const { return dtype(DType::kInt64).shape({2}).contiguous(); }

 private:
  std::string_view op_;
  std::string_view name_;
  const Tensor& tensor_;
};

void check_probability(std::string_view op, std::string_view name, float probability);

}  // namespace ng
