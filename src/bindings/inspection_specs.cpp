#include "bindings/inspection_specs.h"

#include "bindings/specs.h"

namespace ng::bindings {
namespace {

layers::Role read_role(const Spec& spec) {
  return spec.choice<layers::Role>("tensor",
                                   {"activation", "weight", "gradient", "output", "dgrad", "wgrad"});
}

layers::Probe read_probe(const Spec& placed) {
  const Spec spec = placed["probe"];
  return {.role = read_role(spec),
          .coded = spec.flag("coded"),
          .columnwise = spec.flag("columnwise"),
          .trial = spec.has("trial") ? std::optional(read_quantizer(spec["trial"])) : std::nullopt,
          .block_rows = spec.integer("block_rows"),
          .block_cols = spec.integer("block_cols"),
          .log = placed.integer("log"),
          .row = placed.integer("row")};
}

layers::Override read_override(const Spec& spec) {
  return {read_role(spec), spec.flag("columnwise"), read_quantizer(spec["quantizer"]), spec.flag("fake")};
}

}  // namespace

layers::Inspection optional_inspection(const Spec& linear) {
  if (!linear.has("inspection")) return {};
  const Spec spec = linear["inspection"];
  return {spec.each("probes", read_probe), spec.each("overrides", read_override), spec.tensors("logs")};
}

}  // namespace ng::bindings
