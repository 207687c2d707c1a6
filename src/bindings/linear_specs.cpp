#include "bindings/linear_specs.h"

#include "bindings/inspection_specs.h"
#include "bindings/parallel_specs.h"
#include "bindings/specs.h"
#include "bindings/tensor_specs.h"
#include "layers/expert_passes.h"

namespace ng::bindings {
namespace {

layers::Recipe read_recipe(const Spec& spec) {
  return {read_quantizer(spec["input"]),       read_quantizer(spec["weight"]),
          read_quantizer(spec["grad_output"]), spec.flag("fast_forward"),
          spec.flag("fast_input_gradient"),    spec.flag("fast_weight_gradient")};
}

layers::RowCounts read_row_counts(const Spec& spec) {
  return {spec.tensor("tensor"), spec.integers("values")};
}

void plan_regroup(layers::Pass& pass, const Spec& spec) {
  layers::plan_regroup(pass, spec.tensor("x"), read_row_counts(spec["source"]),
                       read_row_counts(spec["result"]), spec.integer("rows"));
}

void plan_expert_loop(layers::Pass& pass, const Spec& spec) {
  layers::plan_expert_loop(pass, read_precision(spec), spec.tensor("x"), spec.each("linears", read_linear),
                           spec.integers("row_counts"));
}

void plan_cache_refill(layers::Pass& pass, const Spec& spec) {
  const layers::Precision precision{.dtype = spec.dtype("dtype"), .converts = true};
  layers::Linear(pass, precision, read_linear(spec["linear"])).refill_cache(pass);
}

const PassKind kCacheRefill("CacheRefillPass", plan_cache_refill);
const PassKind kRegroup("RegroupPass", plan_regroup);
const PassKind kExpertLoop("ExpertLoopPass", plan_expert_loop);

}  // namespace

layers::LinearOptions read_linear(const Spec& spec) {
  return {.weight = read_weight(spec["weight"]),
          .biases = spec.tensors("biases"),
          .recipe = spec.has("recipe") ? std::optional(read_recipe(spec["recipe"])) : std::nullopt,
          .state = optional_state(spec),
          .product_index = spec.integer("product_index"),
          .random_state = spec.tensor("random_state"),
          .save_original_input = spec.flag("save_original_input"),
          .delay_weight_gradient = spec.flag("delay_weight_gradient"),
          .row_counts = spec.has("row_counts") ? read_row_counts(spec["row_counts"]) : layers::RowCounts{},
          .inspection = optional_inspection(spec),
          .sharding = optional_sharding(spec)};
}

layers::Precision read_precision(const Spec& pass) {
  return {pass.has("recipe") ? read_recipe(pass["recipe"]) : layers::Recipe{},
          pass.dtype("dtype", pass.tensor("x").dtype), pass.has("dtype"), pass.flag("tf32")};
}

}  // namespace ng::bindings
