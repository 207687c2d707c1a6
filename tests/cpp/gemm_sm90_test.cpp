// What the planning of dense products on Hopper promises. No kernel is compiled.
#include <gtest/gtest.h>

#include "ops/fused_gemm/fused_gemm.h"

namespace ng::ops {
namespace {

class HopperProduct : public testing::Test {
 protected:
  static constexpr int64_t kSize = 2048;  // The tiles fill a described GPU once.

  static Target hopper() {
    Target target = Target::described_gpu(90);
    target.shared_memory = int64_t{227} << 10;
    return target;
  }
  Tensor matrix(DType dtype = DType::kBFloat16) { return program.temporary(dtype, {kSize, kSize}); }
  Operand codes() {
    return {.data = matrix(DType::kE4M3), .scale_inv = program.temporary(DType::kFloat32, {1})};
  }

  Program program{hopper()};
};

// A stage whose output is logged multiplies twice: without its addend, and then with it.
TEST_F(HopperProduct, LeavesAProductWithAnAddendToItsCallerAfterTakingAnother) {
  PendingProduct pending(Activation::named("test", "gelu"));
  ASSERT_TRUE(pending.accept(program, codes(), codes(), matrix(), {}));
  pending.settle(program);
  EXPECT_FALSE(pending.accept(program, codes(), codes(), matrix(), {.addend = matrix()}));
}

TEST_F(HopperProduct, PairsOnlyResultsThatAreWrittenInPlace) {
  ProductPair pair;
  Tensor upside_down = matrix();
  upside_down.offset = (kSize - 1) * kSize * size_of(upside_down.dtype);
  upside_down.strides[0] = -kSize;
  for (const Tensor& staged : {matrix().transposed(), upside_down}) {
    gemm(program, "test", codes(), codes(), staged, {.pair = &pair});
    EXPECT_EQ(pair.after_first, 0);
  }
  gemm(program, "test", codes(), codes(), matrix(), {.pair = &pair});
  EXPECT_EQ(pair.after_first, program.step_count());
}

}  // namespace
}  // namespace ng::ops
