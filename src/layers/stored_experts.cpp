#include "layers/stored_experts.h"

#include "ops/grouped/grouped_quantize.h"
#include "ops/grouped/listed_codes.h"

namespace ng::layers {
namespace {

bool are_alike(const StoredMatrix& a, const StoredMatrix& b) {
  return a.has_format_of(b.quantizer()) && a.quantizer().power_of_two == b.quantizer().power_of_two &&
         a.quantizer().amax_epsilon == b.quantizer().amax_epsilon && a.codes().rowwise &&
         a.codes().rowwise.data.strides == b.codes().rowwise.data.strides &&
         a.codes().columnwise.data.strides == b.codes().columnwise.data.strides;
}

}  // namespace

std::optional<StoredExperts> StoredExperts::of(const std::vector<std::optional<StoredMatrix>>& matrices,
                                               const ops::Groups& groups) {
  StoredExperts experts;
  experts.groups_ = groups;
  for (const auto& matrix : matrices) {
    if (!matrix) return std::nullopt;
    experts.matrices_.push_back(*matrix);
    if (!are_alike(*matrix, experts.matrices_.front())) return std::nullopt;
  }
  return experts;
}

template <class Part>
std::vector<Part> StoredExperts::each(Part ops::Quantized::* member) const {
  std::vector<Part> parts;
  parts.reserve(matrices_.size());
  for (const StoredMatrix& matrix : matrices_) parts.push_back(matrix.codes().*member);
  return parts;
}

ops::Producer StoredExperts::values(Program& program, DType dtype) const {
  return ops::dequantize_listed(program, each(&ops::Quantized::rowwise), matrices_.front().cols(), dtype);
}

ops::GroupedOperand StoredExperts::grouped(Program& program, bool columnwise) const {
  const StoredMatrix& first = matrices_.front();
  return ops::group_listed(program, each(columnwise ? &ops::Quantized::columnwise : &ops::Quantized::rowwise),
                           first.quantizer(), groups_, first.cols(), columnwise);
}

ops::GroupedOperand StoredExperts::columnwise(Program& program) const {
  if (matrices_.front().codes().columnwise) return grouped(program, true);
  const ops::Quantizer again = ops::repeating(
      matrices_.front().quantizer(), {.scale = ops::stack_numbers(program, each(&ops::Quantized::scale)),
                                      .amax = ops::stack_numbers(program, each(&ops::Quantized::amax))});
  return ops::grouped_quantize(program, values(program, DType::kFloat32), groups_, again,
                               {.columnwise = true})
      .columnwise();
}

}  // namespace ng::layers
