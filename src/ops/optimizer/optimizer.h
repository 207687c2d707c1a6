// Adam, SGD and Muon over lists of parameters. A step never waits for the device, and all that changes from
// one to the next can live there, so that a CUDA graph can replay it.
#pragma once

#include <array>
#include <span>
#include <string>

#include "ops/multi_tensor/multi_tensor.h"
#include "ops/optimizer/optimizer_params.h"

namespace ng::ops {

// One parameter with its state, all of one shape. Arithmetic is in FP32. A state that is narrower is rounded
// stochastically, with noise that depends on the step and the element's index alone.
struct Weights {
  std::string name;  // For messages.
  Tensor gradient;
  Tensor parameter;  // Optional if there is a master.
  // Optional: the values that are updated, of which `parameter` is then the rounding.
  Scaled master;
  // In place of a master, for a BF16 parameter: contiguous 16-bit integers, typed as BF16, which added to the
  // parameter's bits times 2^16 give those of an FP32 master.
  Tensor remainder;
  Scaled first;   // Adam's exp_avg, or the momentum buffer. Optional for SGD.
  Scaled second;  // Adam's exp_avg_sq.
};

// What a group of parameters shares. Every tensor is optional, and all but the first have one element.
struct StepOptions {
  StepNumbers numbers{};
  Tensor live_numbers;         // FP64, with the members of StepNumbers in order. It replaces `numbers`.
  Tensor lr;                   // FP32, in place of numbers.lr.
  Tensor step;                 // int32, in place of numbers.step.
  bool advances_step = false;  // Add 1 to `step` first, unless this step is skipped.
  Tensor skip;                 // int32 or FP32. Unless it is zero, nothing changes.
  Tensor inverse_loss_scale;   // FP32. Gradients are multiplied by it,
  Tensor loss_scale;           // and divided by this.
  // FP32: the norm of all gradients as they are in memory. Unscaled, it is clipped to numbers.max_grad_norm.
  Tensor gradient_norm;
  bool decoupled_decay = false;  // Decay shrinks the weights, and is not added to the gradient.
  bool bias_correction = false;  // Adam's.
  bool nesterov = false;         // SGD's and Muon's.
  bool first_run = false;        // SGD's: the momentum buffers become the gradients, whatever they hold.
};

void adam(Program& program, std::string_view op, const StepOptions& options,
          std::span<const Weights> weights);
void sgd(Program& program, std::string_view op, const StepOptions& options, std::span<const Weights> weights);

// Multiplies the rate of a [rows, cols] matrix by sqrt(max(1, rows / cols)), or 0.2 * sqrt(max(rows, cols)).
enum class MuonRate : uint8_t { kOriginal, kMatchAdamW };

struct NewtonSchulz {
  std::array<float, 3> coefficients{3.4445F, -4.775F, 2.0315F};
  int64_t steps = 5;
  float eps = 1e-7F;  // The least norm that an update is divided by.
  MuonRate rate = MuonRate::kOriginal;
};

// Steps each matrix along its momentum, made nearly orthogonal in BF16. Its decay is always decoupled.
void muon(Program& program, std::string_view op, StepOptions options, const NewtonSchulz& iteration,
          std::span<const Weights> weights);

// Muon in three stages, for a rank that has a part of each matrix and gathers it in between.
struct MatrixShard {
  Weights weights;
  Tensor direction;  // BF16, of the part's shape.
  Dims whole;
};

// Advances the momenta, and writes the directions.
void muon_momenta(Program& program, std::string_view op, const StepOptions& options,
                  std::span<const MatrixShard> shards);
// A new BF16 matrix.
Tensor orthogonalized(Program& program, std::string_view op, const NewtonSchulz& iteration,
                      const Tensor& matrix);
// Steps along the directions, which by now are parts of orthogonal matrices.
void muon_descent(Program& program, std::string_view op, StepOptions options, MuonRate rate,
                  std::span<const MatrixShard> shards);

}  // namespace ng::ops
