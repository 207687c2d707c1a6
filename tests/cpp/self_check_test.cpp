#include "ops/gemm/self_check.h"

#include <gtest/gtest.h>

#include <limits>
#include <sstream>

namespace ng::ops {
namespace {

using enum TensorCores;

Target blackwell(int device = 0) {
  Target target = Target::described_gpu(100);
  target.device = device;
  return target;
}

// Cores that give `value` for 4 in the trials that `picks`, and are right in the others.
SelfCheck::Multiply giving(float value, bool (*picks)(const Trial&)) {
  return [=](const Target&, TensorCores, const Trial& trial) {
    return TrialResults{{3, 4}, {3, picks(trial) ? value : 4}};
  };
}

bool every(const Trial& /*trial*/) { return true; }

TEST(SelfCheck, ARoundingErrorPassesInSilence) {
  std::ostringstream warnings;
  SelfCheck check(giving(4.03125F, every), warnings);
  for (const TensorCores cores : {kFp8Blocks, kMx, kNvfp4}) EXPECT_EQ(check.verdict(blackwell(), cores), "");
  EXPECT_EQ(warnings.str(), "");
}

TEST(SelfCheck, AWrongResultFailsAndWarnsOnceForEachDevice) {
  std::ostringstream warnings;
  SelfCheck check(giving(8, every), warnings);
  const std::string fault =
      "cuBLASLt's NVFP4 product failed its self-check: it differs from the portable path by 0.8, in relative "
      "L2.";
  for (const int device : {0, 0, 3}) EXPECT_EQ(check.verdict(blackwell(device), kNvfp4), fault);
  const std::string rest = ", " + fault + " The slower, portable path runs instead.\n";
  EXPECT_EQ(warnings.str(),
            "narrowgauge: warning: on GPU 0" + rest + "narrowgauge: warning: on GPU 3" + rest);
}

TEST(SelfCheck, ANanFails) {
  std::ostringstream warnings;
  SelfCheck check(giving(std::numeric_limits<float>::quiet_NaN(), every), warnings);
  EXPECT_NE(check.verdict(blackwell(), kFp8Blocks), "");
}

TEST(SelfCheck, BlackwellTriesExpandedScalesE5M2AndFp32Results) {
  const auto fails = [](TensorCores cores, bool (*picks)(const Trial&)) {
    std::ostringstream warnings;
    return !SelfCheck(giving(8, picks), warnings).verdict(blackwell(), cores).empty();
  };
  EXPECT_TRUE(fails(kMx, [](const Trial& t) { return t.scaling == Scaling::kBlock && t.square; }));
  EXPECT_TRUE(fails(kMx, [](const Trial& t) { return t.scaling == Scaling::kBlock && !t.square; }));
  EXPECT_TRUE(fails(kMx, [](const Trial& t) { return t.format == DType::kE5M2; }));
  EXPECT_TRUE(fails(kMx, [](const Trial& t) { return t.result == DType::kFloat32; }));
  EXPECT_TRUE(fails(kNvfp4, [](const Trial& t) { return t.result == DType::kFloat32; }));
  EXPECT_FALSE(fails(kNvfp4, [](const Trial& t) { return t.scaling == Scaling::kMx; }));
}

SelfCheck::Multiply throwing(Fault fault) {
  return
      [=](const Target&, TensorCores, const Trial&) -> TrialResults { throw Error(fault, "No algorithm."); };
}

TEST(SelfCheck, AProductThatCannotRunFails) {
  std::ostringstream warnings;
  SelfCheck check(throwing(Fault::kRuntime), warnings);
  EXPECT_EQ(check.verdict(blackwell(), kMx), "cuBLASLt's MXFP8 product failed its self-check: No algorithm.");
  EXPECT_NE(warnings.str().find("No algorithm. The slower, portable path"), std::string::npos);
}

TEST(SelfCheck, OtherErrorsReachTheCaller) {
  std::ostringstream warnings;
  SelfCheck check(throwing(Fault::kUnsupported), warnings);
  EXPECT_THROW(check.verdict(blackwell(), kMx), Error);
  EXPECT_EQ(warnings.str(), "");
}

}  // namespace
}  // namespace ng::ops
