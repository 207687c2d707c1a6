#include "ops/gemm/tensor_cores.h"

#include "ops/copy/copy.h"
#include "ops/gemm/gemm_backends.h"
#include "ops/quantize/swizzle.h"

namespace ng::ops {
namespace {

constexpr int kHopper = 90;
constexpr int kBlackwell = 100;

bool suits_cores(const Operand& operand) {
  return is_row_major(operand.data) && operand.data.has_aligned_rows() &&
         (operand.padded || operand.data.cols() % kFp8Padding == 0) &&
         leading_dimension(operand.data) % kFp8Padding == 0;
}

// Whether tensor cores can write or read this result.
bool suits_cores(const Tensor& result) {
  return !result || (result.has_aligned_rows() && result.cols() * size_of(result.dtype) % kVectorBytes == 0 &&
                     leading_dimension(result) * size_of(result.dtype) % kVectorBytes == 0);
}

// cuBLASLt takes no strides for scales.
Tensor hopper_scales(Program& program, const Operand& operand) {
  const Tensor& scales = operand.scale_inv;
  const auto temporary = [&](DType dtype, const Dims& shape) { return program.temporary(dtype, shape); };
  Tensor wanted = lay_out_scales(temporary, operand.blocks, operand.data.rows(), operand.length());
  const bool aligned = scales.buffer_alignment == kVectorBytes && scales.offset % kVectorBytes == 0;
  if (aligned && scales.strides == wanted.strides) return scales;
  copy(program, scales, wanted);
  return wanted;
}

Tensor swizzled_scales(Program& program, const Operand& operand) {
  const int64_t rows = operand.data.rows();
  Tensor swizzled = program.temporary(DType::kUInt8, swizzled_shape(operand.blocks, operand.scale_inv, rows));
  swizzle_scales(program, operand.blocks, operand.scale_inv, rows, swizzled);
  return swizzled;
}

void arrange_scales(Program& program, Operand& operand, TensorCores cores) {
  if (cores == TensorCores::kFp8) return;
  if (cores == TensorCores::kFp8Blocks) {
    operand.scale_inv = hopper_scales(program, operand);
  } else {
    operand.scale_inv = swizzled_scales(program, operand);
    if (cores == TensorCores::kMx) operand.blocks = Blocks::kMx;
  }
}

}  // namespace

TensorCores tensor_cores_for(const Target& target, Blocks blocks, bool power_of_two) {
  const auto from = [&](int capability, TensorCores cores) {
    return target.capability >= capability ? cores : TensorCores::kNone;
  };
  switch (blocks) {
    case Blocks::kNone:
      return target.has_fp8_tensor_cores() ? TensorCores::kFp8 : TensorCores::kNone;
    case Blocks::kMx:
      return from(kBlackwell, TensorCores::kMx);
    case Blocks::kNvfp4:
      return from(kBlackwell, TensorCores::kNvfp4);
    default:
      if (target.architecture < kBlackwell) return from(kHopper, TensorCores::kFp8Blocks);
      return power_of_two ? from(kBlackwell, TensorCores::kMx) : TensorCores::kNone;
  }
}

TensorCores tensor_cores_for(const Target& target, const Operand& a, const Operand& b) {
  if (!a.is_quantized() || (a.data.dtype == DType::kE5M2 && b.data.dtype == DType::kE5M2))
    return TensorCores::kNone;
  const TensorCores cores = tensor_cores_for(target, a.blocks, a.power_of_two);
  const bool agree = cores == tensor_cores_for(target, b.blocks, b.power_of_two);
  return agree && self_check(target, cores).empty() ? cores : TensorCores::kNone;
}

bool gemm_on_cores(Program& program, GemmProblem problem, TensorCores cores) {
  auto& [a, b, out, options] = problem;
  const bool blackwell = cores == TensorCores::kMx || cores == TensorCores::kNvfp4;
  const Dims shape{round_up(out.rows(), cores == TensorCores::kFp8Blocks ? kBlockRowPadding : 1),
                   round_up(out.cols(), blackwell ? kFp8Padding : kBlockRowPadding)};
  if (!suits_cores(a) || !suits_cores(b) || (!a.padded && shape[0] != out.rows()) ||
      (!b.padded && shape[1] != out.cols())) {
    return false;
  }
  if (b.blocks == Blocks::kFp8Squares && cores == TensorCores::kFp8Blocks) a = a.in_runs(program);
  for (Operand* operand : {&a, &b}) {
    arrange_scales(program, *operand, cores);
    operand->data.shape[1] = round_up(operand->data.cols(), kFp8Padding);
  }
  // cuBLASLt takes no FP32 bias with FP8 operands.
  if (shape == out.shape && suits_cores(out) && suits_cores(options.addend) &&
      (!options.bias || out.dtype != DType::kFloat32)) {
    gemm_cuda(program, problem);
  } else {
    gemm_staged(program, problem, shape);
  }
  return true;
}

}  // namespace ng::ops
