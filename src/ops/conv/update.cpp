#include "ops/conv/update.h"

#include <string>

#include "core/checks.h"
#include "ops/conv/filter.h"
#include "ops/conv/operands.h"
#include "ops/conv/update_params.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

Tensor with_time(const Tensor& tensor) {
  return tensor.rank() == 2 ? tensor.view({tensor.size(0), tensor.size(1), 1}) : tensor;
}

void bind_indices(Arguments<ConvUpdateParams>& args, IndicesRef& field, std::string_view op,
                  std::string_view name, const Tensor& indices) {
  if (!indices) return;
  Check(op, name, indices).shape({args->batch}).integer();
  field = {nullptr, indices.stride(0), indices.dtype == DType::kInt32};
  args.bind(field.data, indices);
}

void check_state(std::string_view op, const ConvUpdate& problem, const Tensor& x) {
  const Tensor& state = problem.state;
  Check(op, "state", state).present().dtype(x.dtype).rank(3).writable();
  Check(op, "state", state).shape({problem.rows ? state.size(0) : x.size(0), x.size(1), state.size(2)});
  require(state.size(2) >= problem.weight.size(1) - 1,
          "{}: state has shape {}, but weight has {} taps. Pass a state of {} samples or more.", op,
          state.shape, problem.weight.size(1), problem.weight.size(1) - 1);
}

void check_rows(std::string_view op, const ConvUpdateParams& p) {
  std::vector<bool> taken(p.rows.data == nullptr ? 0 : p.state_rows);
  for (int64_t i = 0; p.rows.data != nullptr && i < p.batch; ++i) {
    const int64_t row = p.rows[i];
    if (row < 0) continue;
    require(row < p.state_rows, "{}: state_indices[{}] is {}, but state has {} rows. Pass one of them.", op,
            i, row, p.state_rows);
    require(!taken[row], "{}: state_indices[{}] is {}, as an earlier one is. Pass each row once.", op, i,
            row);
    taken[row] = true;
  }
}

}  // namespace

void causal_conv1d_update(Program& program, std::string_view op, const ConvUpdate& problem, const Tensor& y) {
  const Tensor x = with_time(problem.x);
  check_signal(op, x);
  check_filter(op, "weight", problem.weight, x, x.size(1));
  check_parameter(op, "bias", problem.bias, x);
  Check(op, "bias", problem.bias).shape({x.size(1)});
  Check(op, "y", y).present().like(problem.x);
  check_state(op, problem, x);

  Arguments<ConvUpdateParams> args;
  args->batch = x.size(0);
  bind_indices(args, args->positions, op, "positions", problem.positions);
  bind_indices(args, args->rows, op, "state_indices", problem.rows);
  if (x.numel() == 0) return;
  bind(args, args->x, x);
  bind(args, args->y, with_time(y));
  bind(args, args->state, problem.state);
  bind(args, args->weight, problem.weight, x.size(1));
  bind(args, args->bias, problem.bias, x.size(1));
  args->length = x.size(2);
  args->state_rows = problem.state.size(0);
  args->slots = problem.state.size(2);
  args->channels = Divisor::of(x.size(1));
  args->finish = problem.silu ? Finish::kSilu : Finish::kNone;

  if (program.target().cuda) {
    const int64_t unrolled = args->weight.taps <= kMostShortTaps ? args->weight.taps : 0;
    return program.launch({"ops/conv/update.cu", format("ng::conv_update<{}, {}>", kernel_type(x), unrolled),
                           ceil_div(x.rows(), kUpdateThreads), kUpdateThreads},
                          {args});
  }
  dispatch_real(x.dtype, [&]<class T>(T) {
    program.call(args, [op = std::string(op)](const ConvUpdateParams& p) {
      check_rows(op, p);
      const int channels = p.channels.value;
      cpu::parallel_rows(p.batch * channels, p.length * p.weight.taps, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
          update_channel<T>(p, i / channels, static_cast<int>(i % channels));
      });
    });
  });
}

}  // namespace ng::ops
