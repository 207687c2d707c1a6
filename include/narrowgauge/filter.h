// What the convolutions share.
//
// A signal is [batch, channels, length], of float16, bfloat16, float32 or float64, and is zero outside its
// length. Parameters are float64 if it is, and otherwise of any of the other three types. A filter is
// [groups, taps], where groups divides channels: channel d uses row d / (channels / groups).
#ifndef NARROWGAUGE_FILTER_H_
#define NARROWGAUGE_FILTER_H_

#include "narrowgauge/core.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
// Libraries disagree on it, so it has no default: zero is refused.
typedef int32_t ng_tap_order;
enum {
  NG_TAP_ORDER_FIR = 1,         // y[t] = sum of w[j] * x[t - j].
  NG_TAP_ORDER_CORRELATION = 2  // y[t] = sum of w[j] * x[t - (taps - 1) + j].
};
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_FILTER_H_
