// Depthwise convolutions by FFT, for long filters. filter.h gives the conventions.
//
// `y`, `grad_y` and `grad_x` are like `x`, and `grad_weight` is like `weight`. Either gradient is optional.
// Backward needs nothing of forward but its arguments, and repeats bit for bit. A tap that reaches no output
// is not read, and its gradient is zero.
#ifndef NARROWGAUGE_FFT_CONV_H_
#define NARROWGAUGE_FFT_CONV_H_

#include "narrowgauge/filter.h"

#ifdef __cplusplus
extern "C" {
#endif

ng_status ng_fft_causal_conv1d(const DLTensor* x, const DLTensor* weight, ng_tap_order tap_order,
                               const DLTensor* y, ng_stream stream);
ng_status ng_fft_causal_conv1d_backward(const DLTensor* grad_y, const DLTensor* x, const DLTensor* weight,
                                        ng_tap_order tap_order, const DLTensor* grad_x,
                                        const DLTensor* grad_weight, ng_stream stream);

// The same for each sequence of `x`, [channels, tokens] or [1, channels, tokens], by itself. `cu_seqlens` is
// int32 or int64: 0, and then the end of each sequence, up to the number of tokens. `max_seqlen` bounds their
// lengths, which spares the work of allowing for longer ones; zero gives no bound. Offsets that break these
// rules are NG_INVALID_ARGUMENT on the CPU; a GPU, which the call does not wait for, makes every result NaN.
ng_status ng_packed_fft_causal_conv1d(const DLTensor* x, const DLTensor* weight, const DLTensor* cu_seqlens,
                                      int64_t max_seqlen, ng_tap_order tap_order, const DLTensor* y,
                                      ng_stream stream);
ng_status ng_packed_fft_causal_conv1d_backward(const DLTensor* grad_y, const DLTensor* x,
                                               const DLTensor* weight, const DLTensor* cu_seqlens,
                                               int64_t max_seqlen, ng_tap_order tap_order,
                                               const DLTensor* grad_x, const DLTensor* grad_weight,
                                               ng_stream stream);

// Centred: y[t] = sum of w[j] * x[t + taps / 2 - j]. `weight` is [groups, taps] or [1, groups, taps], or
// [batch, groups, taps] for a filter for each sample.
ng_status ng_fft_conv1d(const DLTensor* x, const DLTensor* weight, const DLTensor* y, ng_stream stream);
ng_status ng_fft_conv1d_backward(const DLTensor* grad_y, const DLTensor* x, const DLTensor* weight,
                                 const DLTensor* grad_x, const DLTensor* grad_weight, ng_stream stream);

// The same along both axes of `x`, [batch, channels, height, width]. `weight` ends in two axes of taps.
ng_status ng_fft_conv2d(const DLTensor* x, const DLTensor* weight, const DLTensor* y, ng_stream stream);
ng_status ng_fft_conv2d_backward(const DLTensor* grad_y, const DLTensor* x, const DLTensor* weight,
                                 const DLTensor* grad_x, const DLTensor* grad_weight, ng_stream stream);

#ifdef __cplusplus
}
#endif

#endif  // NARROWGAUGE_FFT_CONV_H_
