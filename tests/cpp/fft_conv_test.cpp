// What the FFT convolutions plan for GPUs that no test runs on.
#include "ops/fft_conv/fft_conv.h"

#include <set>
#include <string>

#include "runtime/cuda/kernel.h"
#include "support.h"

namespace ng::ops {
namespace {

Program planned(int architecture, int64_t shared_memory, int64_t length) {
  Target target = Target::described_gpu(architecture);
  target.shared_memory = shared_memory;
  Program program(target);
  const Tensor x = program.temporary(DType::kBFloat16, {1, 2, length});
  const FftConv conv{x, program.temporary(DType::kBFloat16, {2, length}), FftConvKind::kCausal};
  fft_conv(program, "fft_conv", conv, program.temporary(x.dtype, x.shape));
  return program;
}

std::set<std::string> kernels_of(const Program& program) {
  std::set<std::string> names;
  for (const auto& kernel : program.kernels()) names.insert(kernel->name());
  return names;
}

TEST(FftConv, LaterCapabilitiesTakeTheKernelsThatTheirSharedMemoryAllows) {
  constexpr int64_t kMost = int64_t{227} << 10;
  constexpr int64_t kLeast = int64_t{99} << 10;
  const auto large = kernels_of(planned(100, kMost, 16384));
  const auto small = kernels_of(planned(120, kLeast, 16384));
  EXPECT_NE(large, small);
  for (const int architecture : {103, 110}) EXPECT_EQ(kernels_of(planned(architecture, kMost, 16384)), large);
  EXPECT_EQ(kernels_of(planned(121, kLeast, 16384)), small);
}

TEST(FftConv, CompilesForCapability103) {
  Program program = planned(103, int64_t{227} << 10, 64);
  program.finish();
  ASSERT_FALSE(program.kernels().empty());
  for (const auto& kernel : program.kernels()) EXPECT_FALSE(kernel->binary().cubin.empty());
}

}  // namespace
}  // namespace ng::ops
