// A linear stage's weight, [out_features, in_features], in the two orientations that its products read. Or
// one such matrix for each expert, as a grouped tensor.
//
// For backward it keeps only a scale, unless it is cached or asked to keep its codes: quantizing it again
// holds no memory, and lets a sharded weight be freed in between.
#pragma once

#include <optional>
#include <vector>

#include "layers/recipe.h"
#include "layers/stored_experts.h"
#include "ops/collective/ranks.h"

namespace ng::layers {

struct WeightOptions {
  std::vector<Tensor> parts;  // Stacked along their output features.
  // One for each part, if any is kept quantized. Such a part only gives its shape and dtype, and takes the
  // gradient.
  std::vector<std::optional<StoredMatrix>> stored;
  bool transposed = false;  // Each part is [in_features, out_features].
  bool fill_cache = false;  // Output the quantized weight, with its scale.
  Tensor cache;             // Such an output, to use in place of the weight.
};

class Weight {
 public:
  // It is one of the shards of a matrix that `ranks` share, if there are any.
  Weight(std::string_view op, const Precision& precision, WeightOptions options, bool of_experts,
         ops::Ranks ranks = {});

  const std::vector<Tensor>& parts() const { return options_.parts; }
  bool is_transposed() const { return options_.transposed; }
  // The axis of shape() along which the parts lie.
  int part_axis() const { return is_transposed() && experts() == 0 ? 1 : 0; }
  // That of the parts together, which their gradient has.
  const Dims& shape() const { return shape_; }
  // 0 unless each part is an expert's.
  int64_t experts() const { return groups_.count; }
  const ops::Groups& groups() const { return groups_; }
  int64_t out_features() const { return matrix_shape()[is_transposed() ? 1 : 0]; }
  int64_t in_features() const { return matrix_shape()[is_transposed() ? 0 : 1]; }
  // That of one product's weight, as it lies.
  const Dims& matrix_shape() const { return experts() > 0 ? parts()[0].shape : shape_; }

  // For the forward product. Without experts, there are no groups. `before_columnwise` is as in repeat().
  ops::GroupedOperand rowwise(Pass& pass, const ops::Quantizer& quantizer, bool before_columnwise);
  // Quantizes the weight into the cache that it was given.
  void refill_cache(Program& program, const ops::Quantizer& quantizer) const;
  // After rowwise(), preserves what columnwise() and repeat() need in a later pass.
  void keep(Program& program) const;
  // What rowwise() returned. If columnwise() is to follow, one kernel writes both.
  ops::GroupedOperand repeat(Program& program, const ops::Quantizer& quantizer, bool before_columnwise);
  ops::GroupedOperand columnwise(Program& program, const ops::Quantizer& quantizer) const;

  // The values, [out_features, in_features] or one such for each expert, and what a later pass needs for
  // them.
  Tensor matrix(Program& program) const;
  void keep_values(Program& program) const;

 private:
  // The stored codes, if they are the operand.
  std::optional<ops::GroupedOperand> stored_rowwise(Program& program) const;
  // Its transpose, if `flipped_`.
  ops::Producer values(Program& program, const ops::Quantizer& quantizer) const;
  ops::GroupedTensor quantize(Program& program, const ops::Quantizer& quantizer, ops::Usage usage) const;
  ops::GroupedOperand operand(ops::GroupedTensor codes, bool columnwise) const;
  int64_t cache_bytes(const ops::Quantizer& quantizer) const;
  ops::GroupedTensor cached(const ops::Quantizer& quantizer) const;
  // That of the matrix which is quantized.
  Dims quantized_shape() const { return flipped_ ? shape_ : Dims{out_features(), in_features()}; }

  WeightOptions options_;
  ops::Ranks ranks_;
  DType dtype_;  // That of unquantized operands.
  Dims shape_;
  ops::Groups groups_;
  std::optional<StoredExperts> stored_experts_;
  bool flipped_;              // It is quantized as it lies, and its orientations then trade places.
  bool as_stored_;            // The stored codes are the operand.
  ops::GroupedTensor codes_;  // It has both orientations only if they are cached or kept.
};

}  // namespace ng::layers
