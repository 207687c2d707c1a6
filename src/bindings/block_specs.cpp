// Hands the descriptions of blocks to the layers.
#include "bindings/attention_specs.h"
#include "bindings/linear_specs.h"
#include "bindings/parallel_specs.h"
#include "bindings/specs.h"
#include "layers/block.h"

namespace ng::bindings {
namespace {

layers::HyenaMixerOptions read_hyena_mixer(const Spec& spec) {
  std::vector<Tensor> state = spec.tensors("initial_state");
  state.resize(2);
  return {.projection = spec.tensor("projection_weight"),
          .filter = spec.tensor("weight"),
          .decay = spec.tensor("decay"),
          .log_rates = spec.tensor("log_rates"),
          .residues = spec.tensor("residues"),
          .skip = spec.tensor("skip"),
          .initial = {state[0], state[1]},
          .return_state = spec.flag("return_state"),
          .sequence_first = spec.flag("sequence_first"),
          .ranks = optional_ranks(spec)};
}

layers::BlockOptions read_block(const Spec& spec) {
  layers::BlockOptions block{.return_norm_output = spec.flag("return_norm_output"),
                             .gathers_norm_output = spec.flag("gathers_norm_output"),
                             .linears = spec.each("linears", read_linear),
                             .dropout = optional_dropout(spec),
                             .residual = spec.flag("residual"),
                             .residual_after_norm = spec.flag("residual_after_norm"),
                             .parallel = spec.flag("parallel"),
                             .backward_sm_margin = static_cast<int>(spec.integer("backward_sm_margin")),
                             .recompute = spec.flag("recompute")};
  if (spec.has("norm")) {
    block.norm = read_norm(spec["norm"]);
    block.norm->sm_margin = static_cast<int>(spec.integer("forward_sm_margin"));
  }
  if (spec.has("activation")) {
    block.middle = read_activation("LayerNormMLP", spec["activation"]);
  } else if (spec.has("attention")) {
    block.middle = read_multi_head_attention(spec["attention"]);
  } else if (spec.has("hyena_mixer")) {
    block.middle = read_hyena_mixer(spec["hyena_mixer"]);
  }
  return block;
}

void plan_blocks(layers::Pass& pass, const Spec& spec) {
  layers::plan_blocks(pass, read_precision(spec), spec.tensor("x"), spec.each("blocks", read_block));
}

void plan_hyena_mixer(layers::Pass& pass, const Spec& spec) {
  layers::plan_hyena_mixer(pass, read_hyena_mixer(spec["mixer"]), spec.tensor("x"));
}

const PassKind kBlocks("BlocksPass", plan_blocks);
const PassKind kHyenaMixer("HyenaMixerPass", plan_hyena_mixer);

}  // namespace
}  // namespace ng::bindings
