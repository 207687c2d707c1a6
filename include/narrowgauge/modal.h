// Modal filters, which are sums of real exponentials, and the long Hyena mixer. See filter.h for types and
// groups.
//
//   h[d, t] = sum over s of residues[d, s] * exp(log_poles[d, s] * t)
//
// The mixer takes x, [batch, 3 * channels, length], to y, [batch, channels, length]. It never stores h. For
// channel d, where conv is a causal convolution:
//
//   p_i = conv(x[3d + i], projection_weight[3d + i]),  i = 0, 1, 2
//   u = p_1 * p_2
//   y = p_0 * (conv(u, h[d]) + skip[d] * u)
#ifndef NARROWGAUGE_MODAL_H_
#define NARROWGAUGE_MODAL_H_

#include "narrowgauge/filter.h"

// NOLINTBEGIN(modernize-*): this is C.
#ifdef __cplusplus
extern "C" {
#endif

// log_poles and residues are [channels, modes], and h is [channels, length].
ng_status ng_implicit_filter(const DLTensor* log_poles, const DLTensor* residues, const DLTensor* h,
                             ng_stream stream);

// Each gradient is optional, and like its argument.
ng_status ng_implicit_filter_backward(const DLTensor* grad_h, const DLTensor* log_poles,
                                      const DLTensor* residues, const DLTensor* grad_log_poles,
                                      const DLTensor* grad_residues, ng_stream stream);

// The mixer's inputs, or their gradients.
typedef struct ng_modal_mixer_tensors {
  size_t struct_size;
  const DLTensor* x;
  const DLTensor* projection_weight;  // [groups, taps]
  const DLTensor* log_poles;          // [groups, modes]
  const DLTensor* residues;           // The same shape.
  const DLTensor* skip;               // Optional: [channels].
  // The state that an earlier part of the sequence left. Each is optional, and zero if NULL.
  const DLTensor* initial_history;  // [batch, 3 * channels, taps - 1]: x's last samples, oldest first.
  const DLTensor* initial_modes;    // [batch, channels, modes], float32, or float64 if x is.
} ng_modal_mixer_tensors;

// `tap_order` is the projection's. final_history and final_modes are optional, and continue the sequence when
// they are the next call's initial state.
ng_status ng_modal_mixer(const ng_modal_mixer_tensors* inputs, ng_tap_order tap_order, const DLTensor* y,
                         const DLTensor* final_history, const DLTensor* final_modes, ng_stream stream);

// The gradients of the final state are optional, and zero if NULL. Each member of `gradients` is optional.
ng_status ng_modal_mixer_backward(const DLTensor* grad_y, const DLTensor* grad_final_history,
                                  const DLTensor* grad_final_modes, const ng_modal_mixer_tensors* inputs,
                                  ng_tap_order tap_order, const ng_modal_mixer_tensors* gradients,
                                  ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif  // NARROWGAUGE_MODAL_H_
