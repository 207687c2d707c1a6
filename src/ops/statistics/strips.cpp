#include "ops/statistics/strips.h"

#include "core/checks.h"
#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

// Padding may lengthen the rows.
void check_covers(std::string_view op, std::string_view name, const Tensor& tensor, const Dims& shape) {
  Check(op, name, tensor).present().min_rank(1);
  require(tensor.rows() == shape[0] && tensor.cols() >= shape[1],
          "{}: {} has shape {}, which is not that of x's in this orientation. Pass a tensor of shape {}.", op,
          name, tensor.shape, shape);
}

void check_factors(const Check& factors, const Groups& groups) {
  factors.present();
  groups.count > 1 ? factors.dtype(DType::kFloat32).shape({groups.count}) : factors.scalar();
}

}  // namespace

Codes checked_codes(Program& program, std::string_view op, const Tensor& matrix, const Groups& groups,
                    Codes codes) {
  auto& [operand, columnwise, hadamard] = codes;
  const Blocks blocks = operand.blocks;
  const bool grouped = groups.count > 0;
  const int64_t lines = columnwise ? matrix.cols() : matrix.rows();
  const int64_t length = columnwise ? matrix.rows() : matrix.cols();
  check_covers(op, "codes", operand.data,
               grouped ? grouped_codes_shape(blocks, groups, matrix.cols(), columnwise)
                       : codes_shape(blocks, lines, length));
  require(!hadamard || (columnwise && blocks == Blocks::kNvfp4),
          "{}: hadamard is set, but only NVFP4's columnwise codes are transformed. Leave it zero.", op);
  require(!operand.amax || blocks == Blocks::kNvfp4,
          "{}: codes' amax is set, but only NVFP4 has one. Leave it out.", op);
  const Check data(op, "codes", operand.data);
  const Check scales(op, "codes' scale_inv", operand.scale_inv);
  if (blocks == Blocks::kNvfp4) {
    data.dtype(DType::kUInt8);
    check_factors({op, "codes' amax", operand.amax}, groups);
  } else {
    blocks != Blocks::kNone || operand.scale_inv || is_fp8(operand.data.dtype) ? data.fp8() : data.wide();
  }
  if (blocks != Blocks::kNone) {
    scales.dtype(scale_dtype(blocks)).rank(2);
    check_covers(op, "codes' scale_inv", operand.scale_inv,
                 grouped ? grouped_scales_shape(blocks, groups, matrix.cols(), columnwise)
                         : scales_shape(blocks, lines, length));
  } else if (operand.is_quantized()) {
    check_factors(scales, groups);
  }
  operand.data = as_matrix(program, operand.data);
  return codes;
}

}  // namespace ng::ops
