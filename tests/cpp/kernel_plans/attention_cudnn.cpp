// The launches around a ragged cuDNN graph, which itself needs a device.
#include "ops/attention/cudnn_pass.h"
#include "plans.h"

namespace ng {
namespace {

void plan_attention_cudnn(Program& program) {
  const Tensor heads = program.temporary(DType::kBFloat16, {3, 100, 4, 64});
  for (const bool backward : {false, true}) {
    ops::AttentionPass pass = ops::AttentionPass::model({heads, heads, heads}, backward);
    ops::cudnn::plan(program, pass, {}, {.ragged = true, .sequences = 4, .queries = 128, .keys = 128},
                     [](const ops::cudnn::Problem&) {});
  }
}

const KernelPlans kPlans("attention_cudnn", plan_attention_cudnn);

}  // namespace
}  // namespace ng
