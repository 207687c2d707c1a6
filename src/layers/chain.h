// A pass of stages in any order, each of which reads the result of the one before.
//
// Elementwise stages are composed into the kernel that next writes, which before a linear stage is the one
// that quantizes. A bias and an addend ride on the product before them, and a branch's gradient on the
// product or the norm after it. So stages in the shape of a block (block.h) plan that block's steps.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "layers/linear.h"
#include "ops/activation/activation.h"
#include "ops/dropout/dropout.h"
#include "ops/norm/norm.h"

namespace ng::layers {

// Over as many trailing axes as gamma has.
struct NormStage {
  ops::Norm norm;
  int backward_sm_margin = 0;
};

struct L2NormStage {
  float epsilon = 0;
};

struct BiasStage {
  Tensor bias;
};

struct ActivationStage {
  ops::Activation activation;
  bool keeps_codes = false;  // Backward reads its input from E4M3, with one scale.
};

struct ScaleStage {
  float factor = 1;
};

struct ReshapeStage {
  Dims shape;  // One size may be -1.
};

// Rounds to the values that a linear stage would multiply. Next to one, it leaves that side to it.
struct QuantizeStage {
  ops::Quantizer forward;
  ops::Quantizer backward;
  ops::ScaleState state;  // That of one product.
  Tensor random_state;
};

// The addend may be the chain's own input.
struct AddStage {
  Tensor addend;
};

// Makes the value a further result.
struct OutputStage {
  // The caller has the value already. The result only receives a gradient, and its memory is one element.
  bool hollow = false;
};

// Along the first axis. The gradients of an all-gather and of a reduce-scatter are each other. That of a sum
// is its result's, which every rank is taken to use alike.
struct CollectiveStage {
  ops::Collective collective = ops::Collective::kSum;
  ops::Ranks ranks;
};

struct Stage {
  std::string op;  // The name for messages.
  std::variant<LinearOptions, NormStage, L2NormStage, BiasStage, ActivationStage, ScaleStage, ops::Dropout,
               ReshapeStage, QuantizeStage, AddStage, OutputStage, CollectiveStage>
      options;
};

// Under the framework's autocast, products, norms and activations compute in its type. Otherwise the first
// two compute in that of their weight. In backward, each linear and each QuantizeStage has arguments.
void plan_chain(Pass& pass, const Precision& precision, const Tensor& x, const std::vector<Stage>& stages);

}  // namespace ng::layers
