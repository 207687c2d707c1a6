#include "ops/reduce/reduce.h"

#include <algorithm>
#include <vector>

#include "ops/copy/copy.h"
#include "ops/reduce/reduce_params.h"

namespace ng::ops {
namespace {

void sum_partials_cpu(const ReduceParams& p) {
  dispatch_real(p.sums.dtype, [&]<class T>(T) {
    std::vector<Real<T>> sums(p.cols);
    for (int64_t row = 0; row < p.rows; ++row) {
      const Real<T>* partials = static_cast<const Real<T>*>(p.partials.data) + row * p.partials.stride;
      for (int64_t col = 0; col < p.cols; ++col) sums[col] += partials[col];
    }
    std::ranges::transform(sums, static_cast<T*>(p.sums.data), from_real<T>);
  });
}

}  // namespace

void sum_partials(Program& program, const Tensor& partials, const Tensor& sums) {
  write_matrix(program, sums.view({sums.numel()}), [&](const Tensor& row) {
    Arguments<ReduceParams> args;
    args.bind(args->partials, partials);
    args.bind(args->sums, row);
    args->rows = partials.rows();
    args->cols = partials.cols();
    if (!program.target().cuda) return program.call(args, sum_partials_cpu);
    if (args->rows <= kFewRows) {
      return program.launch({"ops/reduce/reduce.cu", format("ng::sum_few_partials<{}>", kernel_type(row)),
                             ceil_div(args->cols, kFewRowsThreads), kFewRowsThreads, 0, true},
                            {args});
    }
    program.launch({"ops/reduce/reduce.cu", format("ng::sum_partials<{}>", kernel_type(row)),
                    ceil_div(args->cols, kReduceCols), kReduceThreads, 0, true},
                   {args});
  });
}

}  // namespace ng::ops
