#include <algorithm>
#include <bit>

#include "ops/softmax/softmax_backends.h"

namespace ng::ops {
namespace {

constexpr const char* kFile = "ops/softmax/softmax.cu";
constexpr int64_t kRunsInFlight = 4;
constexpr int64_t kSmallestTeam = 8;
constexpr int64_t kLargestTeam = 1024;
constexpr int64_t kSmallestBlock = 128;

// How threads share the rows: ng::SoftmaxLayout in softmax_rows.cuh. It depends on the length only through
// its power of two.
struct Layout {
  int64_t width;
  int64_t runs;
  int64_t team;
  bool resident;
  bool ragged;

  int64_t threads() const { return std::max(team, kSmallestBlock); }
  std::string name() const {
    return format("ng::SoftmaxLayout<{}, {}, {}, {}, {}, {}>", width, runs, team, threads(), resident,
                  ragged);
  }
};

int64_t power_of_two_above(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(value)));
}

Layout choose_layout(std::initializer_list<Tensor> matrices) {
  const Tensor& first = *matrices.begin();
  const int64_t per_vector = kVectorBytes / size_of(first.dtype);
  // Rows need not start on a vector boundary, if each is as far from one in every matrix.
  const bool in_step = std::ranges::all_of(matrices, [&](const Tensor& matrix) {
    return matrix.buffer_alignment == kVectorBytes && (matrix.offset - first.offset) % kVectorBytes == 0 &&
           (first.rows() <= 1 || (matrix.stride(0) - first.stride(0)) % per_vector == 0);
  });
  const int64_t width = in_step ? per_vector : 1;
  const bool ragged = in_step && !(first.has_aligned_rows() && first.cols() % width == 0);
  const int64_t runs = power_of_two_above(first.cols() / width);
  const int64_t most_runs = in_step ? kRunsInFlight : 2 * kRunsInFlight;
  const int64_t team = std::clamp(runs / most_runs, kSmallestTeam, kLargestTeam);
  return {width, std::clamp<int64_t>(runs / team, 1, most_runs), team, runs <= team * most_runs, ragged};
}

const char* mask_reading(const Tensor& mask, const Layout& layout) {
  if (!mask) return "kAbsent";
  if (mask.stride(-1) != 1) return "kByStridedBytes";
  return !layout.ragged && mask.row_alignment() >= layout.width ? "kByRuns" : "kByBytes";
}

Launch over_rows(const std::string& kernel, const Tensor& matrix, const Layout& layout) {
  return {kFile, kernel, ceil_div(matrix.rows(), layout.threads() / layout.team),
          static_cast<int>(layout.threads())};
}

}  // namespace

Launch softmax_launch(std::initializer_list<Tensor> matrices, const Tensor& mask) {
  const Tensor& x = *matrices.begin();
  const Layout layout = choose_layout(matrices);
  return over_rows(format("ng::softmax<{}, ng::MaskReading::{}, {}>", kernel_type(x),
                          mask_reading(mask, layout), layout.name()),
                   x, layout);
}

Launch softmax_backward_launch(std::initializer_list<Tensor> matrices) {
  const Tensor& y = *matrices.begin();
  const Layout layout = choose_layout(matrices);
  return over_rows(format("ng::softmax_backward<{}, {}>", kernel_type(y), layout.name()), y, layout);
}

}  // namespace ng::ops
