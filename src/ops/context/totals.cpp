#include "ops/context/totals.h"

#include <vector>

#include "ops/context/jobs.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

constexpr int64_t kRun = 8;

void accumulate_cpu(const AccumulateParams& p) {
  cpu::parallel_rows(p.rows, p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> part(p.cols);
    for (int64_t row = begin; row < end; ++row) {
      cpu::load(p.part, p.dtype, row * p.cols, p.cols, part.data());
      float* total = p.total + p.offset_of(row);
      for (int64_t col = 0; col < p.cols; ++col) total[col] += part[col];
    }
  });
}

}  // namespace

// Not one of the program's zeros, which would take up its workspace from the first step on.
Tensor empty_total(Program& program, const Dims& shape) {
  Tensor total = program.temporary(DType::kFloat32, shape);
  fill_zero(program, total);
  return total;
}

void accumulate(Program& program, const Tensor& part, const Tensor& total) {
  ensure(part.shape == total.shape && total.dtype == DType::kFloat32 && total.has_contiguous_rows(),
         "a total is FP32, with its part's shape and contiguous rows");
  if (total.numel() == 0) return;
  Arguments<AccumulateParams> args;
  *args = {.dtype = part.dtype,
           .rows = total.rows(),
           .cols = total.cols(),
           .sizes = {total.size(1), total.size(2)},
           .strides = {total.stride(0), total.stride(1), total.stride(2)}};
  args.bind(args->part, dense(program, part));
  args.bind(args->total, total);
  if (!program.target().cuda) return program.call(args, accumulate_cpu);
  const int64_t run = total.has_aligned_rows() && total.cols() % kRun == 0 ? kRun : 1;
  program.launch({kContextKernels, format("ng::accumulate_part<{}, {}>", kernel_type(part), run),
                  ceil_div(total.numel() / run, kContextThreads), kContextThreads},
                 {args});
}

void start_softmax(Program& program, const Tensor& log_sum_exp, const Tensor& sink_logits,
                   const JoinedLayout& layout) {
  Arguments<StartSoftmaxJob> job;
  *job = {.count = log_sum_exp.numel(),
          .heads = log_sum_exp.size(1),
          .rows = log_sum_exp.size(2),
          .ranks = layout.ranks};
  job.bind(job->log_sum_exp, log_sum_exp);
  job.bind(job->sinks, dense(program, sink_logits, DType::kFloat32));
  bind_offsets(program, job, job->offsets, layout.starts);
  run_job(program, "StartSoftmaxJob", job);
}

}  // namespace ng::ops
