#include "ops/conv/signal.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "ops/copy/copy.h"

namespace ng::ops {

Tensor laid_out_like(Program& program, const Tensor& model, const Dims& shape) {
  Tensor result = program.temporary(model.dtype, shape);
  // Broadcast axes say nothing of the order.
  if (model.is_contiguous() || std::ranges::count(model.strides, 0) > 0) return result;
  std::vector<int> axes(shape.size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  std::ranges::stable_sort(axes, {}, [&](int axis) {
    return model.size(axis) == 1 ? std::numeric_limits<int64_t>::max() : std::abs(model.stride(axis));
  });
  int64_t step = 1;
  for (const int axis : axes) {
    result.strides[axis] = step;
    step *= std::max<int64_t>(shape[axis], 1);
  }
  return result;
}

std::vector<Tensor> matrices_of(const Tensor& signal) {
  if (signal.numel() == 0) return {};
  if (signal.rank() == 2) return {signal};
  for (const Tensor& turned : {signal, signal.transposed(1, 2), signal.transposed(0, 1)}) {
    if (const auto matrix = turned.try_view({turned.rows(), turned.cols()})) return {*matrix};
  }
  std::vector<Tensor> samples(signal.size(0));
  for (int64_t i = 0; i < signal.size(0); ++i) samples[i] = signal.select(0, i);
  return samples;
}

void copy_tail(Program& program, const Tensor& before, const Tensor& x, const Tensor& after) {
  if (!after) return;
  const int64_t fresh = std::min(x.size(-1), after.size(-1));
  const int64_t old = after.size(-1) - fresh;
  if (before) {
    copy(program, before.slice(-1, fresh, old), after.slice(-1, 0, old));
  } else {
    fill_zero(program, after.slice(-1, 0, old));
  }
  copy(program, x.slice(-1, x.size(-1) - fresh, fresh), after.slice(-1, old, fresh));
}

}  // namespace ng::ops
