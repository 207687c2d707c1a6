// Causal convolutions with explicit filters. filter.h gives the shapes and types.
//
// A state is the last samples of x, oldest first, and has its type. A call's final state is the initial state
// of the call on the samples that follow. Backward entries take forward's arguments and recompute what they
// need; their gradients are each optional and like their argument, and repeat bit for bit.
#ifndef NARROWGAUGE_CONV_H_
#define NARROWGAUGE_CONV_H_

#include "narrowgauge/filter.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

// The arguments of a convolution, or their gradients. Of the arguments, the last two are optional.
typedef struct ng_conv_tensors {
  size_t struct_size;
  const DLTensor* x;
  const DLTensor* weight;
  const DLTensor* bias;           // [channels].
  const DLTensor* initial_state;  // [batch, channels, taps - 1].
} ng_conv_tensors;

typedef int32_t ng_conv_activation;
enum {
  NG_CONV_ACTIVATION_NONE = 0,
  NG_CONV_ACTIVATION_SILU = 1  // x * sigmoid(x)
};

typedef struct ng_conv_options {
  size_t struct_size;
  ng_conv_activation activation;
  int32_t reserved;  // Zero.
  // Packed sequences, which have no state, are given by one of these two.
  // int32 or int64 [batch, length]. A tap counts only if its token's id is the current token's. A negative id
  // gives 0, and one of 2^31 or more is refused as invalid offsets are.
  const DLTensor* seq_idx;
  // int32 or int64 offsets into a batch of 1, from 0 to its length and never falling. Others are
  // NG_INVALID_ARGUMENT on the CPU; a GPU, which the call does not wait for, makes every result NaN.
  const DLTensor* cu_seqlens;
} ng_conv_options;

// y = activation(conv(x, weight) + bias), as a direct sum. `options` and `final_state` are optional.
ng_status ng_causal_conv1d(const ng_conv_tensors* inputs, ng_tap_order tap_order,
                           const ng_conv_options* options, const DLTensor* y, const DLTensor* final_state,
                           ng_stream stream);

ng_status ng_causal_conv1d_backward(const DLTensor* grad_y, const DLTensor* grad_final_state,
                                    const ng_conv_tensors* inputs, ng_tap_order tap_order,
                                    const ng_conv_options* options, const ng_conv_tensors* gradients,
                                    ng_stream stream);

// y = conv(x, weight), by the fastest algorithm for its width and length. There is no bias.
ng_status ng_causal_conv(const ng_conv_tensors* inputs, ng_tap_order tap_order, const DLTensor* y,
                         const DLTensor* final_state, ng_stream stream);

ng_status ng_causal_conv_backward(const DLTensor* grad_y, const DLTensor* grad_final_state,
                                  const ng_conv_tensors* inputs, ng_tap_order tap_order,
                                  const ng_conv_tensors* gradients, ng_stream stream);

// Each member is optional. The last two are int32 or int64 [batch].
typedef struct ng_conv_update_options {
  size_t struct_size;
  ng_conv_activation activation;
  int32_t reserved;  // Zero.
  const DLTensor* bias;
  // The state is a ring, and sample i lands in slot (position + i) mod slots. The caller advances the
  // positions.
  const DLTensor* positions;
  // Distinct rows of the state. A negative one gives zeros and changes nothing. One past the end is
  // NG_INVALID_ARGUMENT on the CPU; a GPU gives NaN and changes nothing.
  const DLTensor* state_indices;
} ng_conv_update_options;

// ng_causal_conv1d for decoding. x and y may also be [batch, channels]. `state` is [rows, channels, slots],
// with taps - 1 slots or more, and becomes the last samples of itself followed by x. `options` is optional.
ng_status ng_causal_conv1d_update(const DLTensor* x, const DLTensor* state, const DLTensor* weight,
                                  ng_tap_order tap_order, const ng_conv_update_options* options,
                                  const DLTensor* y, ng_stream stream);

// The arguments of a mixer, or their gradients. Of the arguments, the last two are optional.
typedef struct ng_b2b_tensors {
  size_t struct_size;
  const DLTensor* x;  // [batch, 3 * channels, length].
  const DLTensor* projection_weight;
  const DLTensor* mixer_weight;
  const DLTensor* skip;           // [channels].
  const DLTensor* initial_state;  // [batch, 3 * channels, projection taps + mixer taps - 2].
} ng_b2b_tensors;

// The short and medium Hyena mixers. y is [batch, channels, length], and `final_state` is optional.
//
//   p_i = conv(x[3d + i], projection_weight[3d + i]),  i = 0, 1, 2
//   y[d] = p_0 * (conv(u, mixer_weight[d]) + skip[d] * u),  u = p_1 * p_2
ng_status ng_b2b_causal_conv1d(const ng_b2b_tensors* inputs, ng_tap_order tap_order, const DLTensor* y,
                               const DLTensor* final_state, ng_stream stream);

ng_status ng_b2b_causal_conv1d_backward(const DLTensor* grad_y, const DLTensor* grad_final_state,
                                        const ng_b2b_tensors* inputs, ng_tap_order tap_order,
                                        const ng_b2b_tensors* gradients, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_CONV_H_
