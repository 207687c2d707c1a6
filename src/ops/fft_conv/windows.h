// Lays a convolution out in windows: their size, and where each operand lies in them.
#pragma once

#include <algorithm>
#include <functional>
#include <string_view>

#include "ops/fft_conv/product.h"

namespace ng::ops {

// One axis of y[t] = sum of w[j] * x[t + shift - j].
struct ConvAxis {
  int64_t length = 1;
  int64_t taps = 1;
  int64_t shift = 0;

  // The least window in which what wraps around misses every output.
  int64_t period() const { return length + std::max(shift, taps - 1 - shift); }
};

struct Tiling {
  ConvAxis rows;
  ConvAxis cols;
  Windows windows;
  bool chunked = false;
  double cost = 0;  // Of one filter, in arbitrary units.
};

// The cheapest, for filters that each serve `signals` signals. Every tap reaches some output. `most_log` is
// that of most_kernel_log().
Tiling choose_tiling(const ConvAxis& rows, const ConvAxis& cols, int64_t signals, int most_log);

// The tensors of one pass, with the six axes of a Windowed. Backward has grad_y, and forward has y.
struct ConvOperands {
  Tensor x;
  Tensor weight;
  Tensor y;
  Tensor grad_y;
  Tensor grad_x;
  Tensor grad_weight;
};

void convolve(Program& program, std::string_view op, const Tiling& tiling, const ConvOperands& operands,
              bool accumulate = false);

// Checks the tensors that are like x or like the weight, and lets `plan` work on signals whose last axis is
// contiguous, since a warp's lanes are neighbours along it.
void with_contiguous_signals(Program& program, std::string_view op, const ConvOperands& operands,
                             const std::function<void(const ConvOperands&)>& plan);

}  // namespace ng::ops
