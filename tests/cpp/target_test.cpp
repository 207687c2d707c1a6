#include "runtime/target.h"

#include "support.h"

namespace ng {
namespace {

constexpr Target kH100{
    .cuda = true, .architecture = 90, .capability = 90, .multiprocessors = 132, .shared_memory = 227 << 10};

class DeviceLimitsTest : public testing::Test {
 protected:
  void TearDown() override { set_device_limits({}); }
};

TEST_F(DeviceLimitsTest, ChangeDispatchButNotTheInstructionSet) {
  set_device_limits({.capability = 80, .shared_memory = 163 << 10});
  const Target a100 = kH100.limited();
  EXPECT_EQ(a100.architecture, 90);
  EXPECT_EQ(a100.capability, 80);
  EXPECT_EQ(a100.shared_memory, 163 << 10);
  EXPECT_FALSE(a100.has_fp8_tensor_cores());
  EXPECT_NE(a100, kH100) << "plans are cached by target";
}

TEST_F(DeviceLimitsTest, ApplyOneAtATime) {
  set_device_limits({.capability = 89});
  EXPECT_TRUE(kH100.limited().has_fp8_tensor_cores());
  EXPECT_EQ(kH100.limited().shared_memory, kH100.shared_memory);
  set_device_limits({.shared_memory = 99 << 10});
  EXPECT_EQ(kH100.limited().capability, 90);
  EXPECT_EQ(kH100.limited().shared_memory, 99 << 10);
  set_device_limits({});
  EXPECT_EQ(kH100.limited(), kH100);
}

TEST_F(DeviceLimitsTest, NeverRaise) {
  set_device_limits({.capability = 120, .shared_memory = 1 << 20});
  EXPECT_EQ(kH100.limited(), kH100);
  EXPECT_EQ(Target::cpu().limited(), Target::cpu());
}

TEST_F(DeviceLimitsTest, BelowEverySupportedGpuAreRefusedAndChangeNothing) {
  set_device_limits({.capability = 89});
  EXPECT_TRUE(fails(Fault::kInvalidArgument, {"compute_capability is 7.5", "8.0"},
                    [] { set_device_limits({.capability = 75}); }));
  EXPECT_TRUE(fails(Fault::kInvalidArgument, {"shared_memory is 49152", "101376"},
                    [] { set_device_limits({.capability = 80, .shared_memory = 48 << 10}); }));
  EXPECT_EQ(kH100.limited().capability, 89);
}

}  // namespace
}  // namespace ng
