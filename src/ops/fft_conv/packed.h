// The causal FFT convolution of sequences that lie end to end: each is convolved alone.
#pragma once

#include <optional>
#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

// The CPU throws if the offsets are invalid or a sequence is longer than `most_length`. A GPU, which is not
// waited for, makes every result NaN.
struct PackedFftConv {
  Tensor x;                            // [channels, tokens] or [1, channels, tokens].
  Tensor weight;                       // [groups, taps], in FIR order.
  Tensor offsets;                      // See ops/conv/offsets.h.
  std::optional<int64_t> most_length;  // Spares the launches and the workspace of longer windows.
};

// The arguments are those of fft_conv() and fft_conv_backward().
void packed_fft_conv(Program& program, std::string_view op, const PackedFftConv& problem, const Tensor& y);
void packed_fft_conv_backward(Program& program, std::string_view op, const PackedFftConv& problem,
                              const Tensor& grad_y, const Tensor& grad_x, const Tensor& grad_weight);

}  // namespace ng::ops
