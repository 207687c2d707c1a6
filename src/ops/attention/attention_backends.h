#pragma once

#include "ops/attention/attention_params.h"
#include "ops/attention/attention_pass.h"
#include "ops/attention/cudnn_rules.h"

namespace ng::ops {

struct AttentionChoice {
  cudnn::Layouts layouts;                     // Other tensors reach the back end as contiguous copies.
  std::shared_ptr<const cudnn::Graph> graph;  // Null for the tiled kernels.
  cudnn::Form form;
  std::string reason;      // Why there is no graph.
  bool pipelined = false;  // Hopper's own kernels serve, and neither of the others.
};

AttentionChoice choose_attention(const Target& target, std::string_view op, const AttentionPass& pass);

// Plans all that goes around a back end, which gets contiguous copies of the tensors whose layout it does not
// take.
using AttentionKernels = std::function<void(AttentionPass&, const Arguments<AttentionParams>&)>;
void plan_attention_pass(Program& program, AttentionPass pass, const Tensor& max_logit,
                         const cudnn::Layouts& layouts, const AttentionKernels& back_end);

// Forward or backward.
void attention_cpu(Program& program, const AttentionPass& pass, const Arguments<AttentionParams>& args);
void attention_cuda(Program& program, const AttentionPass& pass, const Arguments<AttentionParams>& args);

}  // namespace ng::ops
