#pragma once

#include <string_view>

#include "ops/loss/cross_entropy_params.h"
#include "runtime/program.h"

namespace ng::ops {

// These throw, before they write anything, if a target is neither a class nor ignored.
void cross_entropy_cpu(std::string_view op, const CrossEntropyParams& p);
void cross_entropy_backward_cpu(std::string_view op, const CrossEntropyParams& p);

// The further steps of forward: of the ranks' summaries, and of the rows' losses.
void cross_entropy_merge_cpu(const CrossEntropyParams& p);
void cross_entropy_mean_cpu(const CrossEntropyParams& p);

void cross_entropy_cuda(Program& program, const Arguments<CrossEntropyParams>& args);
void cross_entropy_merge_cuda(Program& program, const Arguments<CrossEntropyParams>& args);
void cross_entropy_mean_cuda(Program& program, const Arguments<CrossEntropyParams>& args);
void cross_entropy_backward_cuda(Program& program, const Arguments<CrossEntropyParams>& args);

}  // namespace ng::ops
