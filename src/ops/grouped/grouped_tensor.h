// Many matrices of one width in one buffer, each quantized as if it stood alone.
//
// Activations have ragged groups, and the experts' weights even ones. For a matrix [rows, cols]:
//
//   rowwise codes      [rows, cols], as for a dense matrix
//   columnwise codes   [cols, groups.padded_rows()]: each group starts on a tile, and zeros fill its last one
//   one scale, amax    [groups], with any stride
//   blocks' scales     as for dense codes of those shapes, except that rowwise 128x128 blocks have a row of
//                      scales for each tile
//
// Tiles that are not in use, and rows that belong to no group, are neither written nor read. Without
// quantization, both orientations are views of the matrix, and nothing is padded.
#pragma once

#include <vector>

#include "ops/grouped/groups.h"
#include "ops/quantize/operand.h"

namespace ng::ops {

// A matrix or a vector for each group, all of one shape and type: separate tensors, up to kMostListed of
// them, or `stacked` along a first axis.
struct PerGroup {
  std::vector<Tensor> parts;
  Tensor stacked;

  explicit operator bool() const { return stacked || !parts.empty(); }
  int64_t count() const { return stacked ? stacked.size(0) : std::ssize(parts); }
  Tensor operator[](int64_t index) const { return stacked ? stacked.select(0, index) : parts.at(index); }
  // Checks that there are `groups` wide tensors of `shape`, and returns their type. Outputs may be absent.
  DType check(std::string_view op, std::string_view name, int64_t groups, const Dims& shape,
              bool outputs = false) const;
};

// One orientation of a grouped tensor.
struct GroupedOperand {
  Operand operand;
  Groups groups;
  bool columnwise = false;
  // Unquantized matrices that lie apart, with contiguous rows and one stride. They are not transposed, and
  // operand.data only gives their type and their shape together.
  std::vector<Tensor> parts;

  explicit operator bool() const { return static_cast<bool>(operand); }
  void keep(Program& program) const;
};

struct GroupedTensor {
  Groups groups;
  Quantized forms;  // For keep_scale() and repeating().
  std::vector<Tensor> parts;

  GroupedOperand rowwise() const { return {forms.rowwise, groups, false, parts}; }
  GroupedOperand columnwise() const { return {forms.columnwise, groups, true, parts}; }
};

// The shapes of one orientation's codes and of its blocks' scales.
Dims grouped_codes_shape(Blocks blocks, const Groups& groups, int64_t cols, bool columnwise);
Dims grouped_scales_shape(Blocks blocks, const Groups& groups, int64_t cols, bool columnwise);

// Room for the orientations that `usage` names, laid out as grouped products read them.
GroupedTensor lay_out(const Allocator& allocate, const Quantizer& quantizer, const Groups& groups,
                      int64_t cols, const Usage& usage);
// For Usage::storage, and what grouped_quantize() left there.
int64_t storage_bytes(const Quantizer& quantizer, const Groups& groups, int64_t cols);
GroupedTensor stored(const Tensor& storage, const Quantizer& quantizer, const Groups& groups, int64_t cols);

// How far apart the groups' parts are in an orientation's codes, or in its blocks' scales.
GroupSteps steps_of_codes(const Operand& operand, bool columnwise);
GroupSteps steps_of_scales(const Operand& operand, bool columnwise);

// Matrices, or vectors as single rows, with contiguous rows and one stride. Those that differ are copied.
std::vector<Tensor> with_one_stride(Program& program, const std::vector<Tensor>& parts);

// The rows of checked matrices, one matrix after another. A vector is one row. Unquantized, they are
// converted to `dtype`.
Producer stacked_rows(Program& program, const PerGroup& matrices, DType dtype);

}  // namespace ng::ops
