#pragma once

#include <string_view>

#include "ops/loss/cross_entropy_params.h"
#include "runtime/program.h"

namespace ng::ops {

// These throw, before they write anything, if a target is neither a class nor ignored.
void cross_entropy_cpu(std::string_view op, const CrossEntropyParams& p);
void cross_entropy_backward_cpu(std::string_view op, const CrossEntropyParams& p);

void cross_entropy_cuda(Program& program, const Arguments<CrossEntropyParams>& args, bool mean);
void cross_entropy_backward_cuda(Program& program, const Arguments<CrossEntropyParams>& args);

}  // namespace ng::ops
