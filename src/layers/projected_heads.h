// From one projection's output to the heads that attention reads: sorted by kind, rotated and normalized.
// Heads that none of that changes are read where they are.
#pragma once

#include "layers/dot_product_attention.h"
#include "ops/fused_gemm/fused_gemm.h"
#include "ops/qk_norm/qk_norm.h"

namespace ng::layers {

class ProjectedHeads {
 public:
  // `rope` also says how the heads are packed, with or without angles. There may be no queries, or no keys.
  ProjectedHeads(int64_t query_heads, int64_t head_size, ops::Rope rope, ops::QkNorm norm);

  // Whether RoPE's pass, which may just sort the heads, is all that lies between x and them.
  bool only_rotates() const { return moves_heads() && !norm_; }
  // For the product that computes x, if RoPE's pass can join it.
  ops::PendingProduct* offer_to_multiply();
  // The last axis of `x` holds a token's heads. A kind that it lacks is absent from the result.
  // With a quantizer, heads that have no norm become its codes, with one scale on all ranks of `context`.
  Heads forward(Pass& pass, const Tensor& x, bool input_wants_gradient,
                const std::optional<ops::Quantizer>& quantizer, const Context& context);
  // Known after forward().
  bool differentiates() const { return differentiates_; }
  void keep(Program& program) const;

  // Where attention is to write the heads' gradients.
  struct Gradients {
    Heads heads;
    Tensor packed;              // Holds all of them, or with a norm the values' alone.
    ops::QuerySums query_sums;  // Attention may leave the queries' here instead, if only_rotates().
  };
  Gradients allocate_gradients(Program& program) const;
  // The gradient of x. Those of the norm's parameters are added to the pass.
  ops::Producer backward(Pass& pass, const Gradients& gradients) const;

 private:
  bool moves_heads() const;
  ops::Producer rotated(Pass& pass) const;
  // Views of a tensor like x_. The queries are absent if groups space them unevenly.
  Heads split(const Tensor& packed, bool grouped) const;
  // The values of `packed`, and new tensors for queries and keys.
  Heads beside_values(Program& program, const Tensor& packed) const;

  int64_t query_heads_;
  int64_t head_size_;
  ops::Rope rope_;
  ops::QkNorm norm_;
  Tensor x_;  // [batch, length, heads, head size], or length first.
  std::optional<ops::PendingProduct> product_;
  bool differentiates_ = false;
};

// Angles are constants: says so if one wants a gradient.
void refuse_angle_gradients(const Pass& pass, const ops::Rope& rope);

}  // namespace ng::layers
