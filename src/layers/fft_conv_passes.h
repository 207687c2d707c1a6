// The FFT convolutions as differentiable passes. They keep only their arguments for backward.
#pragma once

#include "layers/pass.h"
#include "ops/conv/filter.h"
#include "ops/fft_conv/fft_conv.h"
#include "ops/fft_conv/packed.h"

namespace ng::layers {

// The problem's weight is in `order`.
void plan_fft_conv(Pass& pass, const ops::FftConv& problem, ops::TapOrder order);
void plan_packed_fft_conv(Pass& pass, const ops::PackedFftConv& problem, ops::TapOrder order);

}  // namespace ng::layers
