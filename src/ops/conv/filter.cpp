#include "ops/conv/filter.h"

#include "core/checks.h"

namespace ng::ops {

Tensor in_fir_order(const Tensor& filter, TapOrder order) {
  return filter && filter.rank() > 0 && order == TapOrder::kCorrelation ? filter.flipped(-1) : filter;
}

void check_parameter(std::string_view op, std::string_view name, const Tensor& parameter, const Tensor& x) {
  if (x.dtype == DType::kFloat64) {
    Check(op, name, parameter).dtype(DType::kFloat64);
  } else {
    Check(op, name, parameter).wide();
  }
}

void check_filter(std::string_view op, std::string_view name, const Tensor& filter, const Tensor& x,
                  int64_t channels) {
  Check(op, name, filter).present().rank(2);
  check_parameter(op, name, filter, x);
  const int64_t groups = filter.size(0);
  require(groups == channels || (groups > 0 && channels % groups == 0),
          "{}: {} has shape {}, but there are {} channels. Pass a row for each channel, or for each of some "
          "equal groups of them.",
          op, name, filter.shape, channels);
  require(filter.size(1) > 0, "{}: {} has shape {}. Pass a filter with one tap or more.", op, name,
          filter.shape);
}

}  // namespace ng::ops
