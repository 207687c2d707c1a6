#include "ops/qk_norm/l2_norm.h"

#include <cmath>
#include <numeric>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/norm/norm.h"
#include "ops/qk_norm/qk_norm.h"
#include "ops/quantize/quantize.h"

namespace ng::ops {
namespace {

void check(std::string_view op, float epsilon, const Tensor& x) {
  Check(op, "the input", x).present().wide().min_rank(1);
  require(epsilon >= 0, "{}: eps is {}. Pass 0 or more.", op, epsilon);
}

// Short rows count as heads. If x has an axis of them, keeping it lets a slice of packed QKV be read in
// place. Otherwise they are taken four to a token, which is what a team of lanes keeps in flight.
Dims shape_as_heads(const Tensor& x) {
  const bool has_heads = x.rank() >= 3 && x.size(-2) > 0 && x.size(-2) <= 1024;
  const int64_t heads = has_heads ? x.size(-2) : std::gcd(x.rows(), 4);
  return {1, x.rows() / heads, heads, x.cols()};
}

// Long rows take RMSNorm's kernels, with a factor of 1 / sqrt(cols).
Norm as_rms_norm(Program& program, float epsilon, const Tensor& x) {
  const auto cols = static_cast<double>(x.cols());
  return {.rms = true,
          .gamma = program.zeros(x.dtype, {x.cols()}),
          .epsilon = static_cast<float>(epsilon / cols),
          .zero_centered = true,
          .center = static_cast<float>(1 / std::sqrt(cols))};
}

}  // namespace

void l2_normalize(Program& program, std::string_view op, float epsilon, const Tensor& x, const Tensor& y) {
  check(op, epsilon, x);
  Check(op, "y", y).present().like(x).writable();
  if (x.cols() > kLargestNormalizedHead) {
    const Norm norm = as_rms_norm(program, epsilon, x);
    return write(program, normalize(program, op, norm, x, NormStatistics::allocate(program, norm, x.rows())),
                 {}, {.plain = y});
  }
  const Dims shape = shape_as_heads(x);
  write_matrix(program, y, [&](const Tensor& matrix) {
    normalize_heads(program, op, {.kind = HeadNorm::kL2, .epsilon = epsilon}, {}, reshape(program, x, shape),
                    {matrix.view(shape)});
  });
}

void l2_normalize_backward(Program& program, std::string_view op, float epsilon, const Tensor& x,
                           const Tensor& grad_y, const Tensor& grad_x) {
  check(op, epsilon, x);
  Check(op, "grad_y", grad_y).present().like(x);
  Check(op, "grad_x", grad_x).present().like(x).writable();
  if (x.cols() > kLargestNormalizedHead) {
    const Norm norm = as_rms_norm(program, epsilon, x);
    const NormStatistics statistics = NormStatistics::allocate(program, norm, x.rows());
    write(program, normalize(program, op, norm, x, statistics), {}, {});
    return normalize_backward(program, op, norm, x, statistics, grad_y, {}, {.x = grad_x});
  }
  const Dims shape = shape_as_heads(x);
  write_matrix(program, grad_x, [&](const Tensor& matrix) {
    normalize_heads_backward(program, op, {.kind = HeadNorm::kL2, .epsilon = epsilon}, {},
                             reshape(program, x, shape), {reshape(program, grad_y, shape)},
                             matrix.view(shape), {});
  });
}

}  // namespace ng::ops
