#include "ops/conv/conv.h"

#include "ops/conv/b2b.h"
#include "ops/conv/update.h"
#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

constexpr const char* kOp = "compile_kernels";
constexpr int64_t kChannels = 32;
constexpr int64_t kLength = 4096;

Tensor like(Program& program, const Tensor& other) { return program.temporary(other.dtype, other.shape); }

Tensor signal(Program& program, DType dtype, int64_t channels, bool channel_last) {
  return channel_last ? program.temporary(dtype, {32, kLength, channels}).transposed()
                      : program.temporary(dtype, {2, channels, kLength});
}

struct Variant {
  bool channel_last = false;
  bool packed = false;
  bool silu = false;
};

void plan_plain(Program& program, DType dtype, int64_t taps, Variant variant) {
  const Tensor x = signal(program, dtype, kChannels, variant.channel_last);
  const Conv conv{.x = x,
                  .weight = program.temporary(dtype, {kChannels, taps}),
                  .seq_idx = variant.packed ? program.temporary(kInt32, {x.size(0), kLength}) : Tensor{},
                  .silu = variant.silu};
  causal_conv1d(program, kOp, conv, x);
  causal_conv1d_backward(program, kOp, conv, x, {}, {x, like(program, conv.weight)});
}

void plan_b2b(Program& program, DType dtype, int64_t projection_taps, int64_t mixer_taps,
              bool channel_last = false) {
  const B2bConv conv{signal(program, dtype, 3 * kChannels, channel_last),
                     program.temporary(dtype, {1, projection_taps}),
                     program.temporary(dtype, {1, mixer_taps})};
  const Tensor y = signal(program, dtype, kChannels, channel_last);
  b2b_conv(program, kOp, conv, y, {});
  b2b_conv_backward(program, kOp, conv, y, {}, conv);
}

void plan_conv(Program& program) {
  plan_plain(program, kBFloat16, 4, {.silu = true});
  plan_plain(program, kFloat64, 1, {});
  plan_plain(program, kBFloat16, 4, {.channel_last = true, .packed = true, .silu = true});
  plan_plain(program, kFloat16, 300, {.silu = true});
  plan_plain(program, kFloat64, 17, {.packed = true, .silu = true});
  plan_plain(program, kBFloat16, 16, {.channel_last = true});
  plan_b2b(program, kFloat16, 3, 7);
  plan_b2b(program, kBFloat16, 3, 7, true);
  plan_b2b(program, kFloat64, 5, 256);
  const Tensor x = program.temporary(kFloat16, {2, kChannels, 3});
  causal_conv1d_update(program, kOp, {x, like(program, x), program.temporary(kFloat16, {1, 4})},
                       like(program, x));
}

const KernelPlans kPlans("conv", plan_conv);

}  // namespace
}  // namespace ng
