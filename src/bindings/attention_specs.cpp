#include "bindings/attention_specs.h"

#include "bindings/kv_cache_specs.h"
#include "bindings/parallel_specs.h"
#include "bindings/rope_specs.h"
#include "bindings/specs.h"
#include "layers/stored_matrix.h"

namespace ng::bindings {
namespace {

ops::Extents optional_extents(const Spec& owner, const char* key) {
  if (!owner.has(key)) return {};
  const Spec spec = owner[key];
  return {.lengths = spec.tensor("lengths"),
          .cumulative = spec.tensor("cumulative"),
          .padding = spec.tensor("padding"),
          .starts = spec.tensor("starts"),
          .longest = spec.integer("longest")};
}

std::optional<layers::Fp8AttentionOptions> optional_fp8(const Spec& owner) {
  if (!owner.has("fp8")) return std::nullopt;
  const Spec spec = owner["fp8"];
  return {{read_quantizer(spec["input"]), read_quantizer(spec["grad_output"]), spec.flag("fuses"),
           optional_state(spec), spec.integer("state_index")}};
}

layers::Context optional_context(const Spec& owner) {
  if (!owner.has("context")) return {};
  const Spec spec = owner["context"];
  return {optional_ranks(spec, "heads"), optional_ranks(spec, "keys"), spec.flag("gathers")};
}

ops::Operand optional_codes(const Spec& owner, const char* key) {
  if (!owner.has(key)) return {};
  const Spec spec = owner[key];
  return {layers::retyped(spec.tensor("bytes"), spec.dtype("format")), spec.tensor("scale_inv")};
}

void plan_attention(layers::Pass& pass, const Spec& spec) {
  layers::plan_attention(pass, spec.has("dtype") ? std::optional(spec.dtype("dtype")) : std::nullopt,
                         read_attention(spec["attention"]),
                         {spec.tensor("query"), spec.tensor("key"), spec.tensor("value")},
                         {{optional_codes(spec, "query_codes"), optional_codes(spec, "key_codes"),
                           optional_codes(spec, "value_codes")},
                          spec.flag("quantizes_output")});
}

const PassKind kAttention("AttentionPass", plan_attention);

}  // namespace

layers::DotProductAttentionOptions read_attention(const Spec& spec) {
  const Spec window = spec["window"];
  const Spec heads = spec["heads"];
  const ops::Dropout dropout = optional_dropout(spec);
  return {
      .layout = spec.choice<layers::Layout>("layout", {"sbhd", "bshd", "thd"}),
      .heads = heads.integer("queries"),
      .kv_heads = heads.integer("keys"),
      .key_size = heads.integer("key_size"),
      .value_size = heads.integer("value_size"),
      .attention = {.window = {window.integer("left"), window.integer("right"), window.flag("bottom_right")},
                    .query_extents = optional_extents(spec, "query_extents"),
                    .key_extents = optional_extents(spec, "key_extents"),
                    .hidden = spec.tensor("hidden"),
                    .bias = spec.tensor("bias"),
                    .bias_before_scale = spec.flag("bias_before_scale"),
                    .alibi = spec.flag("alibi"),
                    .alibi_slopes = spec.tensor("alibi_slopes"),
                    .has_sink = spec.flag("has_sink"),
                    .sink_logits = spec.tensor("sink_logits"),
                    .scale = spec.number("scale"),
                    .dropout = dropout.probability,
                    .random_state = dropout.random_state,
                    .deterministic = spec.flag("deterministic"),
                    .wants_max_logit = spec.flag("wants_max_logit"),
                    .splits = spec.integer("splits"),
                    .backend = spec.choice<ops::AttentionBackend>("backend", {"fastest", "cudnn", "tiled"})},
      .mask_name = spec.text("mask_name"),
      .cached_step = spec.has("cached_step") ? read_cached_step(spec["cached_step"]) : layers::CachedStep{},
      .fp8 = optional_fp8(spec),
      .running_max_logit = spec.tensor("running_max_logit"),
      .recompute = spec.flag("recompute"),
      .context = optional_context(spec)};
}

layers::MultiHeadAttentionOptions read_multi_head_attention(const Spec& spec) {
  ops::Rope rope = spec.has("rope") ? read_rope(spec["rope"]) : ops::Rope{};
  rope.grouped = spec.flag("grouped");
  return {read_attention(spec["attention"]), spec.tensor("encoder_output"), rope,
          spec.has("qk_norm") ? read_qk_norm(spec["qk_norm"]) : ops::QkNorm{}};
}

}  // namespace ng::bindings
