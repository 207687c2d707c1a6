// The grouped product on the CPU: each task widens a stretch of its operands at a time, and calls BLAS.
#include <algorithm>
#include <vector>

#include "ops/grouped/grouped_gemm_backends.h"
#include "runtime/cpu/blas.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

constexpr int kTile = 256;
constexpr int kStretch = 1024;

struct Range {
  int first;
  int count;
};

struct Task {
  Group group;
  Range rows;
  Range cols;
};

// Those lines and that part of the sum in FP32, times their blocks' scales, as a matrix [lines, sum].
cpu::BlasOperand widen(const GroupedSide& side, const char* matrix, const Group& g, Range lines, Range sum,
                       std::vector<float>& values) {
  const auto [runs, along] = side.transposed ? std::pair(sum, lines) : std::pair(lines, sum);
  values.resize(std::max<size_t>(values.size(), int64_t{runs.count} * along.count));
  for (int64_t i = 0; i < runs.count; ++i)
    cpu::load(matrix + (runs.first + i) * side.stride, side.dtype, along.first, along.count,
              &values[i * along.count]);
  for (int line = 0; side.scales != nullptr && line < lines.count; ++line) {
    const float* scales = side.scales_of(g, lines.first + line);
    for (int first = 0; first < sum.count; first += kScaleBlock) {
      const float scale = scales[(sum.first + first) / kScaleBlock * side.block_stride];
      for (int i = first; i < std::min(sum.count, first + kScaleBlock); ++i)
        values[side.transposed ? i * lines.count + line : line * sum.count + i] *= scale;
    }
  }
  return {values.data(), along.count, side.transposed};
}

void multiply_tile(const GroupedGemmParams& p, const MatrixList& list, const Task& task) {
  const auto& [g, rows, cols] = task;
  thread_local std::vector<float> a_values;
  thread_local std::vector<float> b_values;
  thread_local std::vector<float> product;
  product.assign(static_cast<size_t>(rows.count) * cols.count, 0.0F);
  const int k = p.k_of(g);
  for (Range sum{}; sum.first < k; sum.first += sum.count) {
    sum.count = std::min(kStretch, k - sum.first);
    const cpu::BlasOperand a = widen(p.a, p.a.steps.into(p.a.data, g), g, rows, sum, a_values);
    cpu::BlasOperand b = widen(p.b, p.b_of(g, list), g, cols, sum, b_values);
    b.transposed = !b.transposed;
    cpu::sgemm(rows.count, cols.count, sum.count, 1.0F, a, b, 1.0F, product.data(), cols.count);
  }
  const float factor = k == 0 ? 0.0F : p.factor(g);
  const MatrixRef out{p.out_of(g, list), p.out_stride / size_of(p.out_dtype), p.out_dtype};
  for (int64_t i = 0; i < rows.count; ++i) {
    float* values = &product[i * cols.count];
    for (int j = 0; j < cols.count; ++j) values[j] *= factor;
    cpu::accumulate(p.bias, g.index, cols.first, cols.count, values);
    if (p.accumulate) cpu::accumulate(out, rows.first + i, cols.first, cols.count, values);
    cpu::store(out, rows.first + i, cols.first, cols.count, values);
  }
}

void multiply(const GroupedGemmParams& p, const MatrixList& list) {
  std::vector<Task> tasks;
  for (int index = 0; index < p.groups.count; ++index) {
    const Group g = p.groups[index];
    const int m = p.out_of(g, list) == nullptr ? 0 : p.m_of(g);
    for (int row = 0; row < m; row += kTile) {
      for (int col = 0; col < p.n; col += kTile)
        tasks.push_back({g, {row, std::min(kTile, m - row)}, {col, std::min(kTile, p.n - col)}});
    }
  }
  cpu::parallel_for(std::ssize(tasks), [&](int64_t i) { multiply_tile(p, list, tasks[i]); });
}

}  // namespace

void grouped_gemm_cpu(Program& program, const GroupedProblem& problem) {
  program.add({problem.args, problem.list}, [](void** params, Stream) {
    multiply(*static_cast<const GroupedGemmParams*>(params[0]), *static_cast<const MatrixList*>(params[1]));
  });
}

}  // namespace ng::ops
