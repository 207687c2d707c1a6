#include "core/checks.h"

namespace ng {
namespace {

// A caller's booleans are taken in as bytes.
std::string given(DType dtype) { return format(dtype == DType::kUInt8 ? "{} or bool" : "{}", dtype); }

}  // namespace

const Check& Check::present() const {
  require(static_cast<bool>(tensor_), "{}: {} is missing. Pass a tensor for it.", op_, name_);
  return *this;
}

const Check& Check::wide() const {
  require(!tensor_ || is_wide(tensor_.dtype),
          "{}: {} has dtype {}. Convert it to float32, float16 or bfloat16.", op_, name_,
          given(tensor_.dtype));
  return *this;
}

const Check& Check::real() const {
  require(!tensor_ || is_real(tensor_.dtype),
          "{}: {} has dtype {}. Convert it to float64, float32, float16 or bfloat16.", op_, name_,
          given(tensor_.dtype));
  return *this;
}

const Check& Check::fp8() const {
  require(!tensor_ || is_fp8(tensor_.dtype),
          "{}: {} has dtype {}. Pass a float8_e4m3fn or float8_e5m2 tensor.", op_, name_,
          given(tensor_.dtype));
  return *this;
}

const Check& Check::integer() const {
  require(!tensor_ || is_integer(tensor_.dtype), "{}: {} has dtype {}. Convert it to int32 or int64.", op_,
          name_, given(tensor_.dtype));
  return *this;
}

const Check& Check::dtype(DType expected) const {
  require(!tensor_ || tensor_.dtype == expected, "{}: {} has dtype {}. Convert it to {}.", op_, name_,
          given(tensor_.dtype), expected);
  return *this;
}

const Check& Check::rank(int expected) const {
  require(!tensor_ || tensor_.rank() == expected, "{}: {} has shape {}. Pass a tensor with {} dimensions.",
          op_, name_, tensor_.shape, expected);
  return *this;
}

const Check& Check::min_rank(int least) const {
  require(!tensor_ || tensor_.rank() >= least,
          "{}: {} has shape {}. Pass a tensor with {} or more dimensions.", op_, name_, tensor_.shape, least);
  return *this;
}

const Check& Check::shape(const Dims& expected) const {
  require(!tensor_ || tensor_.shape == expected, "{}: {} has shape {}. Pass a tensor of shape {}.", op_,
          name_, tensor_.shape, expected);
  return *this;
}

const Check& Check::contiguous() const {
  require(!tensor_ || tensor_.is_contiguous(),
          "{}: {} has shape {} and strides {}. Pass a contiguous tensor.", op_, name_, tensor_.shape,
          tensor_.strides);
  return *this;
}

const Check& Check::writable() const {
  require(!tensor_ || !tensor_.may_overlap(),
          "{}: {} is written, but its shape {} and strides {} make elements share memory. "
          "Pass a tensor that is not broadcast.",
          op_, name_, tensor_.shape, tensor_.strides);
  return *this;
}

const Check& Check::scalar(DType expected) const {
  require(!tensor_ || tensor_.numel() == 1, "{}: {} has shape {}. Pass a tensor with one element.", op_,
          name_, tensor_.shape);
  return dtype(expected);
}

void check_probability(std::string_view op, std::string_view name, float probability) {
  require(probability >= 0 && probability <= 1, "{}: {} is {}. Pass a probability from 0 to 1.", op, name,
          probability);
}

}  // namespace ng
