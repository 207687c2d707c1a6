#include "ops/fft_conv/fft_conv.h"

#include "ops/fft_conv/packed.h"
#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;
using enum FftConvKind;

constexpr const char* kOp = "compile_kernels";

Tensor like(Program& program, const Tensor& other) { return program.temporary(other.dtype, other.shape); }

void plan(Program& program) {
  const auto problem = [&](DType dtype, const Dims& x, DType weight_dtype, const Dims& weight,
                           FftConvKind kind) {
    return FftConv{program.temporary(dtype, x), program.temporary(weight_dtype, weight), kind};
  };

  // Several passes, whose columns need an exchange.
  const FftConv longest = problem(kBFloat16, {1, 2, 65536}, kBFloat16, {2, 65536}, kCausal);
  fft_conv(program, kOp, longest, like(program, longest.x));

  // Three passes in one kernel, whose exchanges go in parts.
  const FftConv image = problem(kFloat32, {1, 2, 64, 64}, kFloat16, {2, 64, 64}, kCentred2d);
  fft_conv_backward(program, kOp, image, image.x, like(program, image.x), like(program, image.weight));

  // Chunks, and the filter's gradient alone, in shares.
  const FftConv chunked = problem(kFloat64, {2, 2, 4000}, kFloat64, {2, 50}, kCentred);
  fft_conv_backward(program, kOp, chunked, chunked.x, {}, like(program, chunked.weight));

  // A folded product and a joined one.
  const FftConv joined = problem(kBFloat16, {1, 2, 6000}, kFloat32, {2, 6000}, kCausal);
  fft_conv_backward(program, kOp, joined, joined.x, like(program, joined.x), like(program, joined.weight));

  // Several teams to a warp.
  const PackedFftConv packed{program.temporary(kFloat16, {2, 1000}), program.temporary(kFloat32, {2, 128}),
                             program.temporary(kInt32, {11}), 128};
  packed_fft_conv(program, kOp, packed, like(program, packed.x));
}

const KernelPlans kPlans("fft_conv", plan);

}  // namespace
}  // namespace ng
