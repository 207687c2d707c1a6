#include "ops/softmax/softmax.h"

#include <algorithm>
#include <cmath>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/reduce/reduce.h"
#include "ops/softmax/softmax_backends.h"

namespace ng::ops {
namespace {

constexpr int kAxes = 4;

Dims four_axes(const Dims& dims, int64_t fill) {
  Dims result(kAxes - dims.size(), fill);
  result.insert(result.end(), dims.begin(), dims.end());
  return result;
}

// The parameters that forward and backward share.
Arguments<SoftmaxParams> arguments(std::string_view op, const Softmax& problem, const char* name,
                                   const Tensor& x, const Tensor& offset_shares) {
  Check(op, name, x).present().wide().min_rank(1);
  require(x.rank() <= kAxes,
          "{}: {} has shape {}. Pass at most four dimensions: batch, heads, queries, keys.", op, name,
          x.shape);
  require(std::isfinite(problem.scale), "{}: scale is {}. Pass a finite number.", op, problem.scale);
  Check(op, "offset_shares", offset_shares).dtype(DType::kFloat32).shape({x.rows()}).contiguous();
  const Dims shape = four_axes(x.shape, 1);
  Arguments<SoftmaxParams> args;
  *args = {.rows = x.rows(),
           .cols = x.cols(),
           .heads = shape[1],
           .queries = shape[2],
           .scale = problem.scale,
           .causal = problem.causality != Causality::kNone,
           .first_visible = 1 + (problem.causality == Causality::kBottomRight ? shape[3] - shape[2] : 0)};
  if (0 < args->rows && args->rows >> 31 == 0) {
    args->by_heads = Divisor::of(args->heads);
    args->by_queries = Divisor::of(args->queries);
  }
  args.bind(args->offset_shares, offset_shares);
  return args;
}

void check_per_head(std::string_view op, const char* name, const Tensor& tensor, int64_t heads) {
  Check(op, name, tensor).wide();
  require(!tensor || tensor.shape == Dims{heads} || tensor.shape == Dims{1, heads, 1, 1},
          "{}: {} has shape {}. Pass one value for each head, as [{}] or [1, {}, 1, 1].", op, name,
          tensor.shape, heads, heads);
}

// With the four axes of x.
Tensor broadcast_mask(std::string_view op, const Tensor& mask, const Tensor& x) {
  if (!mask) return mask;
  require(mask.dtype == DType::kUInt8, "{}: the mask has dtype {}. Pass booleans, True where masked out.", op,
          mask.dtype);
  require(mask.rank() <= x.rank() &&
              std::equal(mask.shape.rbegin(), mask.shape.rend(), x.shape.rbegin(),
                         [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; }),
          "{}: the mask has shape {}. Pass one that broadcasts to the input's, {}.", op, mask.shape, x.shape);
  Tensor result = mask;
  result.shape = four_axes(x.shape, 1);
  result.strides = four_axes(mask.strides, 0);
  const Dims sizes = four_axes(mask.shape, 1);
  for (int axis = 0; axis < kAxes; ++axis) {
    if (sizes[axis] == 1) result.strides[axis] = 0;
  }
  return result;
}

}  // namespace

void softmax(Program& program, std::string_view op, const Softmax& problem, const Tensor& x, const Tensor& y,
             const Tensor& offset_shares) {
  Arguments<SoftmaxParams> args = arguments(op, problem, "the input", x, offset_shares);
  Check(op, "y", y).present().like(x).writable();
  check_per_head(op, "softmax_offset", problem.offsets, args->heads);
  const Tensor mask = broadcast_mask(op, problem.mask, x);
  args.bind(args->mask, mask);
  std::ranges::copy(mask.strides, args->mask_strides);
  args.bind(args->offsets, dense(program, problem.offsets, DType::kFloat32));
  write_matrix(program, y, [&](const Tensor& y_matrix) {
    const Tensor x_matrix = as_matrix(program, x);
    args.bind(args->x, x_matrix);
    args.bind(args->y, y_matrix);
    if (!program.target().cuda) return program.call(args, softmax_cpu);
    program.launch(softmax_launch({x_matrix, y_matrix}, mask), {args});
  });
}

void softmax_backward(Program& program, std::string_view op, const Softmax& problem, const Tensor& y,
                      const Tensor& offset_shares, const Tensor& grad_y, const Tensor& grad_x,
                      const Tensor& grad_offsets) {
  Arguments<SoftmaxParams> args = arguments(op, problem, "y", y, offset_shares);
  Check(op, "grad_y", grad_y).present().like(y);
  Check(op, "grad_x", grad_x).present().like(y).writable();
  check_per_head(op, "grad_offsets", grad_offsets, args->heads);
  Check(op, "grad_offsets", grad_offsets).writable();
  Tensor terms;
  if (grad_offsets) {
    Check(op, "offset_shares", offset_shares).present();
    terms = program.temporary(DType::kFloat32, {four_axes(y.shape, 1)[0] * args->queries, args->heads});
  }
  args.bind(args->offset_terms, terms);
  write_matrix(program, grad_x, [&](const Tensor& result) {
    const Tensor y_matrix = as_matrix(program, y);
    const Tensor grad_matrix = as_matrix(program, grad_y);
    args.bind(args->y, y_matrix);
    args.bind(args->grad_y, grad_matrix);
    args.bind(args->grad_x, result);
    if (!program.target().cuda) return program.call(args, softmax_backward_cpu);
    program.launch(softmax_backward_launch({y_matrix, grad_matrix, result}), {args});
  });
  if (grad_offsets) sum_partials(program, terms, grad_offsets);
}

}  // namespace ng::ops
