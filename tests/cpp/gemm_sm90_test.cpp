// What the planning of dense products on Hopper promises.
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

// The first still reads its operands while the second writes.
TEST_F(HopperProduct, GivesThePairsSecondResultNoMemoryOfTheFirst) {
  const auto workspace_bytes = [&](ProductPair* pair) {
    program = Program(hopper());
    for (int i = 0; i < 2; ++i) gemm(program, "test", codes(), codes(), matrix(), {.pair = pair});
    program.finish();
    return program.workspace_bytes() / (kSize * kSize);
  };
  ProductPair pair;
  EXPECT_EQ(workspace_bytes(nullptr), 1 + 1 + 2);
  EXPECT_EQ(workspace_bytes(&pair), 2 * (1 + 1 + 2));
}

}  // namespace
}  // namespace ng::ops
