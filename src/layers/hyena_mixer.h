// The stage between a Hyena block's two products: a short, medium or long mixer, from its raw parameters.
#pragma once

#include "layers/hyena_chunks.h"
#include "layers/pass.h"
#include "ops/conv/b2b.h"
#include "ops/modal/modal_mixer.h"
#include "ops/quantize/producer.h"

namespace ng::layers {

// Filters are in FIR order.
struct HyenaMixerOptions {
  Tensor projection;
  Tensor filter;     // Short and medium mixers have this,
  Tensor decay;      // and a medium one multiplies it by these constants.
  Tensor log_rates;  // A long one has the poles exp(-exp(log_rates)).
  Tensor residues;
  Tensor skip;
  ops::ModalState initial;  // Only a long mixer has modes.
  bool return_state = false;
  bool sequence_first = false;  // In a block, the input is [length, batch, hidden].
  ops::Ranks ranks;             // Those that share each sequence. There is then no initial or final state.
};

class HyenaMixer {
 public:
  explicit HyenaMixer(HyenaMixerOptions options) : options_(std::move(options)) {}

  // In a block, the rows of each matrix are the tokens of an input of `shape`. The matrices that these return
  // lie column by column, which makes time contiguous, and those that they take should too.
  ops::Producer forward(Pass& pass, const Tensor& x, const Dims& shape, bool input_wants_gradient);
  // Returns the gradient of x, if it is wanted.
  Tensor backward(Pass& pass, const Tensor& grad_y, std::span<const Tensor> grad_final_state) const;

  // The same on signals: x is [batch, 3 * channels, length], and y [batch, channels, length].
  void mix(Pass& pass, const Tensor& x, bool input_wants_gradient, const Tensor& y);
  // Adds the gradients of the parameters and of the initial state to the pass. `grad_x` may be absent.
  void mix_backward(Pass& pass, const Tensor& grad_y, std::span<const Tensor> grad_final_state,
                    const Tensor& grad_x) const;

  // These are known after the forward pass. The state is empty unless it was asked for.
  bool differentiates() const { return differentiates_; }
  std::vector<Tensor> final_state() const;

 private:
  Tensor signal(const Tensor& matrix) const;
  int64_t history() const;
  void check(std::string_view op, const Tensor& x) const;
  ops::B2bConv explicit_problem() const;
  ops::ModalMixer modal_problem() const;

  HyenaMixerOptions options_;
  bool input_wants_gradient_ = false;
  bool differentiates_ = false;
  Dims shape_;
  std::optional<HyenaChunks> chunks_;
  Tensor x_;                 // Folded, if there are chunks.
  ops::ModalState initial_;  // The caller's, or that of the chunks.
  Tensor filter_;            // The taps under their decay, or the poles' logarithms.
  Tensor checkpoints_;
  ops::ModalState final_;
};

// The stage as a pass of its own. Its results are y and then the final state.
void plan_hyena_mixer(Pass& pass, const HyenaMixerOptions& options, const Tensor& x);

}  // namespace ng::layers
