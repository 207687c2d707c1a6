// What StoredMatrix does for one matrix, for those of all experts together, in launches that do not grow with
// their number.
#pragma once

#include <optional>
#include <vector>

#include "layers/stored_matrix.h"
#include "ops/grouped/grouped_tensor.h"

namespace ng::layers {

class StoredExperts {
 public:
  // Absent unless all matrices, which have one shape, are stored in one way that includes rowwise codes.
  static std::optional<StoredExperts> of(const std::vector<std::optional<StoredMatrix>>& matrices,
                                         const ops::Groups& groups);

  bool has_format_of(const ops::Quantizer& other) const { return matrices_.front().has_format_of(other); }
  ops::Producer values(Program& program, DType dtype) const;
  ops::GroupedOperand rowwise(Program& program) const { return grouped(program, false); }
  ops::GroupedOperand columnwise(Program& program) const;

 private:
  template <class Part>
  std::vector<Part> each(Part ops::Quantized::* member) const;
  ops::GroupedOperand grouped(Program& program, bool columnwise) const;

  std::vector<StoredMatrix> matrices_;
  ops::Groups groups_;
};

}  // namespace ng::layers
