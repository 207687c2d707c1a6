#include "bindings/specs.h"
#include "layers/permute_passes.h"
#include "layers/router_passes.h"
#include "ops/permute/route_map.h"

namespace ng::bindings {
namespace {

layers::RowScales read_row_scales(const Spec& codes) {
  return {read_quantizer(codes["quantizer"]).blocks(), codes.integer("cols"), codes.tensor("scale_inv")};
}

void plan_permute(layers::Pass& pass, const Spec& spec) {
  const layers::Permutation permutation{spec.choice<layers::Routing>("routing", {"mask", "index", "chunks"}),
                                        spec.tensor("choices"), spec.tensor("order"), spec.integer("rows")};
  const bool is_codes = spec.has("codes");
  layers::plan_permute(pass, permutation, spec.tensor("x"), spec.tensor("probs"),
                       is_codes ? read_row_scales(spec["codes"]) : layers::RowScales{}, is_codes);
}

void plan_unpermute(layers::Pass& pass, const Spec& spec) {
  layers::plan_unpermute(pass, spec.tensor("map"), spec.tensor("x"), spec.tensor("weights"),
                         spec.integer("tokens"));
}

void plan_count_routes(layers::Pass& pass, const Spec& spec) {
  layers::plan_count_routes(pass, spec.tensor("mask"));
}

void plan_check_chunks(layers::Pass& pass, const Spec& spec) {
  ops::check_chunks(pass.program, pass.op, spec.tensor("sizes"), spec.tensor("order"), spec.integer("rows"));
}

void plan_route(layers::Pass& pass, const Spec& spec) {
  const ops::Router router{
      spec.integer("topk"),
      spec.choice<ops::ScoreFunction>("function", {"softmax", "sigmoid"}),
      spec.choice<ops::Weighting>("weighting", {"chosen_among_chosen", "chosen_among_all", "all_among_all"}),
      spec.number("scale"),
      spec.integer("groups"),
      spec.integer("group_topk"),
      spec.tensor("bias")};
  layers::plan_route(pass, router, spec.tensor("logits"));
}

void plan_balance_loss(layers::Pass& pass, const Spec& spec) {
  layers::plan_balance_loss(pass,
                            {spec.tensor("counts"), spec.integer("tokens"), spec.integer("experts"),
                             spec.integer("topk"), spec.number("coefficient")},
                            spec.tensor("probs"));
}

const PassKind kPermute("PermutePass", plan_permute);
const PassKind kUnpermute("UnpermutePass", plan_unpermute);
const PassKind kCountRoutes("CountRoutesPass", plan_count_routes);
const PassKind kCheckChunks("CheckChunksPass", plan_check_chunks);
const PassKind kRoute("RoutePass", plan_route);
const PassKind kBalanceLoss("BalanceLossPass", plan_balance_loss);

}  // namespace
}  // namespace ng::bindings
