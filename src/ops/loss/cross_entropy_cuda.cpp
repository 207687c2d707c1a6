#include "ops/loss/cross_entropy_backends.h"

namespace ng::ops {
namespace {

constexpr const char* kFile = "ops/loss/cross_entropy.cu";
constexpr int kMeanThreads = 1024;

// Threads to a row: the most that leave each one a full set of loads in flight.
int64_t choose_team(const CrossEntropyParams& p) {
  const int64_t sets_of_loads = p.classes * size_of(p.logits.dtype) / (kVectorBytes * kLossRunsInFlight);
  for (const int64_t team : {kLossThreads, 32}) {
    if (sets_of_loads >= team) return team;
  }
  return 8;
}

Launch over_rows(const char* kernel, const CrossEntropyParams& p) {
  const int64_t team = choose_team(p);
  return {kFile, format("ng::{}<{}, {}>", kernel, kernel_type(p.logits.dtype), team),
          ceil_div(p.rows, kLossThreads / team), kLossThreads};
}

}  // namespace

void cross_entropy_cuda(Program& program, const Arguments<CrossEntropyParams>& args) {
  program.launch(over_rows("cross_entropy_rows", *args), {args});
}

void cross_entropy_merge_cuda(Program& program, const Arguments<CrossEntropyParams>& args) {
  program.launch({kFile, format("ng::cross_entropy_merge<{}>", kLossThreads),
                  ceil_div(args->rows, kLossThreads), kLossThreads},
                 {args});
}

void cross_entropy_mean_cuda(Program& program, const Arguments<CrossEntropyParams>& args) {
  program.launch({kFile, format("ng::cross_entropy_mean<{}>", kMeanThreads), 1, kMeanThreads}, {args});
}

void cross_entropy_backward_cuda(Program& program, const Arguments<CrossEntropyParams>& args) {
  program.launch(over_rows("cross_entropy_backward", *args), {args});
}

}  // namespace ng::ops
