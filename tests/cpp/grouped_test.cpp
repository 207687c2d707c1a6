// What the C API cannot show of the grouped ops: fused producers, and the number of launches.
#include <cstring>
#include <random>

#include "ops/activation/activation.h"
#include "ops/copy/copy.h"
#include "ops/grouped/grouped_gemm.h"
#include "ops/grouped/grouped_quantize.h"
#include "ops/norm/norm.h"
#include "support.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

constexpr const char* kOp = "test";
constexpr std::array<int64_t, 3> kCounts{130, 0, 21};
constexpr int64_t kRows = 151;

// Each row has a size of its own, so that no two groups have one amax.
Tensor random_matrix(Program& program, int64_t rows, int64_t cols) {
  Tensor matrix = program.temporary(kBFloat16, {rows, cols});
  Arguments<bf16*> args;
  args.bind(*args, matrix);
  program.call(args, [=, seed = matrix.buffer](bf16* data) {
    std::mt19937 random(seed);
    std::normal_distribution<float> normal;
    for (int64_t i = 0; i < rows * cols; ++i) {
      const int64_t row = i / cols;
      data[i] = from_float<bf16>(normal(random) * static_cast<float>(1 + row));
    }
  });
  return matrix;
}

void expect_same(Program& program, const Tensor& actual, const Tensor& expected) {
  ASSERT_EQ(actual.shape, expected.shape);
  Arguments<std::array<const char*, 2>> args;
  args.bind((*args)[0], dense(program, actual));
  args.bind((*args)[1], dense(program, expected));
  program.call(args,
               [bytes = actual.numel() * size_of(actual.dtype)](const std::array<const char*, 2>& both) {
                 EXPECT_EQ(std::memcmp(both[0], both[1], bytes), 0);
               });
}

// `produce(first, count)` yields those rows.
void expect_groups_as_if_alone(Program& program, const std::function<Producer(int64_t, int64_t)>& produce) {
  const Groups groups = ragged_groups(program, kOp, "counts", kCounts, kRows);
  const Producer whole = produce(0, kRows);
  for (const Scaling scaling : {Scaling::kCurrent, Scaling::kBlock, Scaling::kNvfp4}) {
    const Usage usage{
        .rowwise = true, .columnwise = true, .column_sums = program.temporary(kFloat32, {3, whole.cols})};
    const Quantized all = grouped_quantize(program, whole, groups, {.scaling = scaling}, usage).forms;
    int64_t row = 0;
    int64_t tile = 0;
    for (int64_t index = 0; index < groups.count; ++index) {
      const int64_t count = kCounts.at(index);
      if (count == 0) continue;
      Usage own = usage;
      own.column_sums = program.temporary(kFloat32, {whole.cols});
      const Quantized alone = quantize(program, produce(row, count), {.scaling = scaling}, own);
      const int64_t first_byte = tile * kGroupTile / codes_per_byte(alone.columnwise.blocks);
      expect_same(program, all.rowwise.data.slice(0, row, count), alone.rowwise.data);
      expect_same(program, all.columnwise.data.slice(1, first_byte, alone.columnwise.data.cols()),
                  alone.columnwise.data);
      expect_same(program, usage.column_sums.select(0, index), own.column_sums);
      row += count;
      tile += ceil_div(count, kGroupTile);
    }
  }
  program.finish();
  std::vector<uint64_t> workspace(program.workspace_bytes() / sizeof(uint64_t));
  program.run(std::array<void*, 2>{nullptr, workspace.data()}, nullptr);
}

TEST(Grouped, AProducerWithARowPassIsQuantizedGroupByGroup) {
  Program program(Target::cpu());
  const Tensor x = random_matrix(program, kRows, 48);
  const Norm norm{.rms = true, .gamma = random_matrix(program, 1, 48).select(0, 0)};
  expect_groups_as_if_alone(program, [&](int64_t first, int64_t count) {
    return normalize(program, kOp, norm, x.slice(0, first, count),
                     NormStatistics::allocate(program, norm, count));
  });
}

TEST(Grouped, AProducerWithTwoHalvesIsQuantizedGroupByGroup) {
  for (const int64_t half : {128, 24}) {  // The block writers fuse only the first.
    Program program(Target::cpu());
    const Tensor x = random_matrix(program, kRows, 2 * half);
    const Tensor gradient = random_matrix(program, kRows, half);
    expect_groups_as_if_alone(program, [&](int64_t first, int64_t count) {
      return activate_backward(program, kOp, Activation::named(kOp, "swiglu"), x.slice(0, first, count),
                               gradient.slice(0, first, count));
    });
  }
}

size_t steps_of_a_layer(int architecture, Scaling scaling, int64_t experts) {
  constexpr int64_t kSize = 256;
  Target target = Target::described_gpu(architecture);
  target.shared_memory = int64_t{227} << 10;
  Program program(target);
  const auto apart = [&](const Dims& shape) {
    PerGroup tensors;
    for (int64_t i = 0; i < experts; ++i) tensors.parts.push_back(program.temporary(kBFloat16, shape));
    return tensors;
  };
  const Usage both{.rowwise = true, .columnwise = true};
  const Tensor matrix = program.temporary(kBFloat16, {kSize, kSize});
  const Groups groups = ragged_groups(program, kOp, "counts", program.temporary(kInt64, {experts}), kSize);
  const GroupedTensor x =
      grouped_quantize(program, identity(program, matrix), groups, {.scaling = scaling}, both);
  const GroupedTensor w =
      grouped_quantize(program, apart({kSize, kSize}), kBFloat16, {.scaling = scaling}, both);
  grouped_gemm(program, kOp, x.rowwise(), w.rowwise(), matrix, {.bias = apart({kSize})});
  grouped_gemm(program, kOp, x.rowwise(), w.columnwise(), matrix);
  grouped_gemm_over_rows(program, kOp, x.columnwise(), x.columnwise(), apart({kSize, kSize}));
  return program.step_count();
}

TEST(Grouped, LaunchesDoNotDependOnTheNumberOfGroups) {
  for (const int architecture : {80, 90}) {
    // The table, the stacked bias and three products; then an amax and the codes of two tensors.
    EXPECT_EQ(steps_of_a_layer(architecture, Scaling::kNone, 512), 5U);
    EXPECT_EQ(steps_of_a_layer(architecture, Scaling::kCurrent, 512), 9U);
    for (const Scaling scaling : {Scaling::kBlock, Scaling::kMx, Scaling::kNvfp4})
      EXPECT_EQ(steps_of_a_layer(architecture, scaling, 2), steps_of_a_layer(architecture, scaling, 512));
  }
}

}  // namespace
}  // namespace ng
