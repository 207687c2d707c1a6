// Depthwise convolutions by FFT, of any length, with filters in FIR order. Samples outside x are zero.
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

enum class FftConvKind : uint8_t {
  kCausal,     // y[t] = sum of w[j] * x[t - j].
  kCentred,    // y[t] = sum of w[j] * x[t + taps / 2 - j].
  kCentred2d,  // The same along the last two axes.
};

struct FftConv {
  Tensor x;  // [batch, channels, length], or [batch, channels, height, width].
  // [groups, taps...]. A centred one may also be [1, groups, taps...], or per sample, [batch, groups,
  // taps...].
  Tensor weight;
  FftConvKind kind = FftConvKind::kCausal;
};

// y is like x. `op` is the name for messages.
void fft_conv(Program& program, std::string_view op, const FftConv& problem, const Tensor& y);

// Needs nothing of the forward pass but its arguments. Each gradient is like its argument, or absent.
void fft_conv_backward(Program& program, std::string_view op, const FftConv& problem, const Tensor& grad_y,
                       const Tensor& grad_x, const Tensor& grad_weight);

}  // namespace ng::ops
