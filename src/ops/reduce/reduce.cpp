#include "ops/reduce/reduce.h"

#include <vector>

#include "ops/copy/copy.h"
#include "ops/reduce/reduce_params.h"
#include "runtime/cpu/convert.h"

namespace ng::ops {
namespace {

void sum_partials_cpu(const ReduceParams& p) {
  std::vector<float> sums(p.cols);
  for (int64_t row = 0; row < p.rows; ++row) cpu::accumulate(p.partials, row, 0, p.cols, sums.data());
  cpu::store(p.sums, 0, 0, p.cols, sums.data());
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
    program.launch({"ops/reduce/reduce.cu", format("ng::sum_partials<{}>", kernel_type(row)),
                    ceil_div(args->cols, kReduceCols), kReduceThreads},
                   {args});
  });
}

}  // namespace ng::ops
