// What all convolutions ask of their arguments. A signal is [batch, channels, length], and a filter is
// [groups, taps]: channel d uses row d / (channels / groups).
#pragma once

#include <string_view>

#include "core/tensor.h"

namespace ng::ops {

enum class TapOrder : uint8_t {
  kFir,          // y[t] = sum of w[j] * x[t - j]: the first tap is now. Ops take this order.
  kCorrelation,  // y[t] = sum of w[j] * x[t - (taps - 1) + j]: the last tap is now.
};

// A view of a filter, or of its gradient. One that is absent or has no axis passes through.
Tensor in_fir_order(const Tensor& filter, TapOrder order);

// A parameter is FP64 if x is, and otherwise of any wide type. It may be absent.
void check_parameter(std::string_view op, std::string_view name, const Tensor& parameter, const Tensor& x);
// A parameter that is present, with one tap or more, whose rows divide `channels`.
void check_filter(std::string_view op, std::string_view name, const Tensor& filter, const Tensor& x,
                  int64_t channels);

}  // namespace ng::ops
