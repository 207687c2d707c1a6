#pragma once

#include "ops/context/context_params.h"
#include "ops/copy/copy.h"

namespace ng::ops {

inline constexpr const char* kContextKernels = "ops/context/context.cu";

// `name` is that of the job's type.
template <class Job>
void run_job(Program& program, const char* name, const Arguments<Job>& job) {
  if (program.target().cuda) {
    return program.launch({kContextKernels, format("ng::run_context_job<ng::{}>", name),
                           ceil_div(job->count, kContextThreads), kContextThreads},
                          {job});
  }
  program.call(job, [](const Job& bound) {
    for (int64_t index = 0; index < bound.count; ++index) bound.run(index);
  });
}

// `field` is a member of `args`. Absent `starts` leave it null.
template <class Params>
void bind_offsets(Program& program, Arguments<Params>& args, PackedOffsets& field, const Tensor& starts) {
  if (!starts) return;
  field.sequences = starts.numel() - 1;
  args.bind(field.data, dense(program, starts));
}

}  // namespace ng::ops
