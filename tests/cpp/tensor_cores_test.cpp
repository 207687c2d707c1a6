#include "ops/gemm/tensor_cores.h"

#include <gtest/gtest.h>

#include <array>

namespace ng::ops {
namespace {

using enum TensorCores;
using Row = std::array<TensorCores, 5>;

// For one scale, blocks of 128 with powers of two and with any scales, MXFP8 and NVFP4.
Row cores_of(const Target& target) {
  return {tensor_cores_for(target, Blocks::kNone, false), tensor_cores_for(target, Blocks::kFp8Runs, true),
          tensor_cores_for(target, Blocks::kFp8Squares, false), tensor_cores_for(target, Blocks::kMx, false),
          tensor_cores_for(target, Blocks::kNvfp4, false)};
}

TEST(TensorCores, EachGenerationHasItsOwn) {
  EXPECT_EQ(cores_of(Target::cpu()), Row{});
  EXPECT_EQ(cores_of(Target::described_gpu(86)), Row{});
  EXPECT_EQ(cores_of(Target::described_gpu(89)), Row{kFp8});
  EXPECT_EQ(cores_of(Target::described_gpu(90)), (Row{kFp8, kFp8Blocks, kFp8Blocks}));
}

TEST(TensorCores, BlackwellsFamilyTakesInLaterCapabilities) {
  for (const int architecture : {100, 103, 110, 120, 121, 130}) {
    EXPECT_EQ(cores_of(Target::described_gpu(architecture)), (Row{kFp8, kMx, kNone, kMx, kNvfp4}))
        << architecture;
  }
}

TEST(TensorCores, BlackwellUnderHoppersCapLacksHoppersBlocks) {
  Target capped = Target::described_gpu(100);
  capped.capability = 90;
  EXPECT_EQ(cores_of(capped), Row{kFp8});
}

}  // namespace
}  // namespace ng::ops
