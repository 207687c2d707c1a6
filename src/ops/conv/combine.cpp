#include "ops/conv/combine.h"

#include <algorithm>

#include "ops/conv/combine_params.h"
#include "ops/conv/operands.h"
#include "ops/conv/signal.h"
#include "ops/copy/copy.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {

void combine(Program& program, const Tensor& a, const Tensor& b, const Tensor& c, const Tensor& result) {
  if (result.numel() == 0) return;
  if (result.size(1) > 1 && result.stride(1) == 1 && result.stride(2) > 1) {
    const auto turned = [](const Tensor& signal) { return signal ? signal.transposed() : signal; };
    return combine(program, turned(a), turned(b), turned(c), turned(result));
  }
  Arguments<CombineParams> args;
  bind(args, args->a, a);
  bind(args, args->b, b);
  bind(args, args->c, c);
  bind(args, args->result, result);
  args->channels = result.size(1);
  args->length = result.size(2);
  args->rows = result.rows();
  if (program.target().cuda) {
    const int64_t warps = args->rows * ceil_div(args->length, kCombinePiece);
    return program.launch({"ops/conv/combine.cu", format("ng::combine<{}>", kernel_type(result)),
                           ceil_div(warps, kCombineThreads / 32), kCombineThreads},
                          {args});
  }
  dispatch_real(result.dtype, [&]<class T>(T) {
    program.call(args, [](const CombineParams& p) {
      cpu::parallel_rows(p.rows, p.length, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) combine_row<T>(p, row, 0, p.length, 1);
      });
    });
  });
}

void add_tail_gradient(Program& program, const Tensor& grad_after, int64_t length, const Tensor& grad_before,
                       const Tensor& grad_x) {
  if (!grad_after) return;
  const int64_t fresh = std::min(length, grad_after.size(2));
  const int64_t old = grad_after.size(2) - fresh;
  const auto add = [&](const Tensor& addend, const Tensor& sum) { combine(program, addend, {}, sum, sum); };
  if (grad_before) add(grad_after.slice(2, 0, old), grad_before.slice(2, fresh, old));
  if (grad_x) add(grad_after.slice(2, old, fresh), grad_x.slice(2, length - fresh, fresh));
}

Tensor joined(Program& program, const Tensor& before, const Tensor& x) {
  if (!before) return x;
  Tensor both = program.temporary(x.dtype, x.shape.with_last(before.size(2) + x.size(2)));
  copy(program, before, both.slice(2, 0, before.size(2)));
  copy(program, x, both.slice(2, before.size(2), x.size(2)));
  return both;
}

void split(Program& program, const Tensor& both, const Tensor& before, const Tensor& x) {
  if (before) copy(program, both.slice(2, 0, before.size(2)), before);
  if (x) copy_tail(program, {}, both, x);
}

}  // namespace ng::ops
