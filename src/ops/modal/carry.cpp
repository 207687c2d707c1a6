#include "ops/modal/carry.h"

#include "ops/conv/operands.h"
#include "ops/modal/carry_params.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

template <class R>
void carry_modes_cpu(const CarryParams& p) {
  cpu::parallel_rows(p.count, p.stretches + 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) carry_mode<R>(p, index);
  });
}

}  // namespace

void carry_modes(Program& program, const Tensor& log_poles, const Tensor& before, const Stretches& stretches,
                 const Tensor& after) {
  const Tensor& added = stretches.added;
  ensure(after.dtype == accumulator_of(after.dtype) && added.dtype == after.dtype,
         "modes are in the accumulator type");
  if (after.numel() == 0) return;
  Arguments<CarryParams> args;
  bind(args, args->modes.log_poles, log_poles, after.size(1));
  bind(args, args->before, before);
  if (added.size(0) > 0) bind(args, args->added, added.select(0, 0));
  bind(args, args->after, after);
  args->stretch_stride = added.stride(0);
  args->stretches = added.size(0);
  args->length = stretches.length;
  args->last_length = stretches.last_length;
  args->channels = after.size(1);
  args->count = after.numel();
  if (!program.target().cuda)
    return program.call(args,
                        after.dtype == DType::kFloat64 ? carry_modes_cpu<double> : carry_modes_cpu<float>);
  program.launch({"ops/modal/carry.cu", format("ng::carry_modes<{}>", kernel_type(after)),
                  ceil_div(args->count, kCarryThreads), kCarryThreads},
                 {args});
}

}  // namespace ng::ops
