#include "layers/multi_head_attention.h"

#include "core/checks.h"

namespace ng::layers {
namespace {

// RoPE for rows that have these extents. Unless a cache gives their positions, those start again with each
// packed sequence.
ops::Rope rope_for(const MultiHeadAttentionOptions& options, const ops::Positions& positions,
                   const ops::Extents& extents, int64_t kv_heads) {
  ops::Rope rope = options.rope;
  rope.positions = positions;
  if (const Context& context = options.core.context; context && rope.query_angles) {
    rope.positions.cp_size = context.size();
    rope.positions.cp_rank = context.rank();
  }
  rope.sequence_first = options.core.layout == Layout::kSequenceFirst;
  rope.kv_heads = kv_heads;
  rope.grouped = rope.grouped && kv_heads > 0;
  if (rope.query_angles && extents.starts && !rope.positions.starts) {
    rope.positions.offsets = extents.starts;
    if (extents.cumulative.buffer != extents.starts.buffer) rope.positions.cu_lengths = extents.cumulative;
  }
  return rope;
}

}  // namespace

MultiHeadAttention::MultiHeadAttention(const MultiHeadAttentionOptions& options)
    : layout_(options.core.layout), encoder_output_(options.encoder_output), core_(options.core) {
  const DotProductAttentionOptions& core = options.core;
  ops::Rope first = rope_for(options, options.rope.positions, core.attention.query_extents,
                             encoder_output_ ? 0 : core.kv_heads);
  if (encoder_output_) first.key_angles = {};
  projections_.emplace_back(core.heads, core.key_size, first, options.norm);
  if (!encoder_output_) return;
  ops::Rope second = rope_for(options, {}, core.attention.key_extents, core.kv_heads);
  second.query_angles = second.key_angles;
  projections_.emplace_back(0, core.key_size, second, options.norm);
}

void MultiHeadAttention::check_input(const Pass& pass, const Dims& shape) const {
  const auto check_axes = [&](const char* name, const Dims& given) {
    const bool packed = layout_ == Layout::kPacked;
    require(given.size() == (packed ? 2U : 3U), "{}: {} has shape {}. Pass {}.", pass.op, name, given,
            packed ? "two dimensions for packed sequences: tokens and hidden"
                   : "three dimensions: sequence, batch and hidden, in the layer's order");
  };
  check_axes("the input", shape);
  if (!encoder_output_) return;
  Check(pass.op, "encoder_output", encoder_output_).wide();
  check_axes("encoder_output", encoder_output_.shape);
  const int batch_axis = layout_ == Layout::kSequenceFirst ? 1 : 0;
  require(layout_ == Layout::kPacked || encoder_output_.size(batch_axis) == shape[batch_axis],
          "{}: encoder_output has shape {}, and the input {}. Give both the same batch size.", pass.op,
          encoder_output_.shape, shape);
}

bool MultiHeadAttention::fuses_fp8() const {
  const std::optional<Fp8AttentionOptions>& fp8 = core_.options().fp8;
  return fp8 && fp8->quantizes() && fp8->fuses;
}

std::optional<QuantizerTarget> MultiHeadAttention::codes_for(Pass& pass, const Linear& next,
                                                             int64_t tokens) const {
  if (!fuses_fp8()) return std::nullopt;
  return next.offer_input(pass, tokens, core_.options().heads * core_.options().value_size);
}

ops::Producer MultiHeadAttention::forward(Pass& pass, const std::vector<Projection>& projections,
                                          const std::optional<QuantizerTarget>& codes) {
  std::optional<ops::Quantizer> quantizer;
  if (const DotProductAttentionOptions& core = core_.options();
      core.fp8 && fuses_fp8() && !core.cached_step) {
    quantizer = Fp8Attention(*core.fp8).quantizer(pass, Fp8Attention::kValue);  // A cache holds values.
  }
  std::vector<Heads> heads;
  bool wanted = false;
  for (size_t i = 0; i < projections_.size(); ++i) {
    heads.push_back(projections_[i].forward(pass, projections.at(i).tensor, projections[i].wants_gradient,
                                            quantizer, core_.options().context));
    wanted = wanted || projections_[i].differentiates();
  }
  Heads inputs = heads.back();
  inputs.query = heads.front().query;
  inputs.scales_inv.front() = heads.front().scales_inv.front();
  const Tensor out = core_.forward(pass, inputs, wanted, codes);
  if (differentiates()) {
    for (const ProjectedHeads& projection : projections_) projection.keep(pass.program);
  }
  return ops::identity(pass.program, out);
}

std::vector<ops::Producer> MultiHeadAttention::backward(Pass& pass, const Tensor& grad_out,
                                                        std::span<const ops::ScaleState> states) const {
  std::vector<ProjectedHeads::Gradients> gradients;
  gradients.reserve(projections_.size());
  for (const ProjectedHeads& projection : projections_)
    gradients.push_back(projection.allocate_gradients(pass.program));
  const Heads& last = gradients.back().heads;
  ProjectedHeads::Gradients& first = gradients.front();
  core_.backward(pass, grad_out, {first.heads.query, last.key, last.value}, states,
                 projections_.front().only_rotates() ? &first.query_sums : nullptr);
  std::vector<ops::Producer> producers;
  producers.reserve(projections_.size());
  for (size_t i = 0; i < projections_.size(); ++i)
    producers.push_back(projections_[i].backward(pass, gradients[i]));
  return producers;
}

}  // namespace ng::layers
