#include "bindings/rope_specs.h"

#include <algorithm>
#include <array>

#include "layers/rope_passes.h"

namespace ng::bindings {
namespace {

ops::Positions read_positions(const Spec& spec) {
  return {spec.tensor("starts"), spec.tensor("offsets"), spec.tensor("cu_lengths"), spec.integer("cp_size"),
          spec.integer("cp_rank")};
}

void plan_rope(layers::Pass& pass, const Spec& spec) {
  layers::plan_rope(pass, read_rope(spec["rope"]), spec.tensor("x"));
}

void plan_qkv_rope(layers::Pass& pass, const Spec& spec) {
  layers::plan_qkv_rope(
      pass, read_rope(spec["rope"]), spec.tensor("qkv"),
      {spec.integer("query_channels"), spec.integer("key_channels"), spec.integer("value_channels")});
}

void plan_l2_norm(layers::Pass& pass, const Spec& spec) {
  layers::plan_l2_norm(pass, spec.number("epsilon"), spec.tensor("x"));
}

const PassKind kRope("RopePass", plan_rope);
const PassKind kQkvRope("QkvRopePass", plan_qkv_rope);
const PassKind kL2Norm("L2NormPass", plan_l2_norm);

}  // namespace

ops::Rope read_rope(const Spec& spec) {
  return {.query_angles = spec.tensor("query_angles"),
          .key_angles = spec.tensor("key_angles"),
          .interleaved = spec.flag("interleaved"),
          .sequence_first = spec.flag("sequence_first"),
          .positions = read_positions(spec["positions"])};
}

ops::QkNorm read_qk_norm(const Spec& spec) {
  constexpr std::array kNames{"", "L2Normalization", "RMSNorm", "LayerNorm"};  // As in HeadNorm.
  const auto index = std::ranges::find(kNames, spec.text("type")) - kNames.begin();
  ensure(index < std::ssize(kNames), "a QK norm has a known name");
  return {static_cast<ops::HeadNorm>(index),
          {spec.tensor("query_gamma"), spec.tensor("query_beta"), spec.tensor("key_gamma"),
           spec.tensor("key_beta")},
          spec.number("epsilon"),
          spec.flag("zero_centered"),
          spec.flag("before_rope")};
}

}  // namespace ng::bindings
