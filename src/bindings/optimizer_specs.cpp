#include "bindings/spec.h"
#include "ops/multi_tensor/cast.h"
#include "ops/optimizer/optimizer.h"
#include "ops/optimizer/qk_clip.h"

namespace ng::bindings {
namespace {

ops::Scaled read_scaled(const Spec& spec) { return {spec.tensor("values"), spec.tensor("scales")}; }

ops::Scaled optional_scaled(const Spec& owner, const char* key) {
  return owner.has(key) ? read_scaled(owner[key]) : ops::Scaled{};
}

void plan_scale(layers::Pass& pass, const Spec& spec) {
  ops::scale_tensors(pass.program, pass.op, {1, spec.tensor("factor"), spec.tensor("not_finite")},
                     spec.each("inputs", read_scaled), spec.each("outputs", read_scaled));
}

ops::ListedCast read_cast(const Spec& spec) {
  Tensor codes = spec.tensor("codes");
  ensure(size_of(codes.dtype) == 1, "codes are bytes");
  codes.dtype = spec.dtype("format");
  return {spec.tensor("values"), codes, spec.tensor("scale"), spec.tensor("amax"), spec.tensor("scale_inv")};
}

void plan_cast(layers::Pass& pass, const Spec& spec) {
  ops::cast_tensors(pass.program, pass.op, spec.each("casts", read_cast));
}

void plan_norm(layers::Pass& pass, const Spec& spec) {
  const std::vector<Tensor> inputs = spec.tensors("inputs");
  const bool per_tensor = spec.flag("per_tensor");
  const Tensor total = pass.program.temporary(DType::kFloat32, {1});
  const Tensor each = pass.program.temporary(DType::kFloat32, {per_tensor ? std::ssize(inputs) : 0});
  ops::norm_tensors(pass.program, pass.op, {1, spec.tensor("factor"), spec.tensor("not_finite")}, inputs,
                    total, per_tensor ? each : Tensor{});
  pass.add_result(total);
  pass.add_result(each);
}

ops::Weights read_weights(const Spec& spec) {
  return {spec.text("name"),
          spec.tensor("gradient"),
          spec.tensor("parameter"),
          optional_scaled(spec, "master"),
          spec.tensor("remainder"),
          optional_scaled(spec, "first"),
          optional_scaled(spec, "second")};
}

ops::NewtonSchulz read_iteration(const Spec& spec) {
  return {{spec.number("a"), spec.number("b"), spec.number("c")},
          spec.integer("steps"),
          spec.number("eps"),
          spec.choice<ops::MuonRate>("rate", {"original", "match_rms_adamw"})};
}

ops::MatrixShard read_shard(const Spec& spec) {
  return {
      read_weights(spec["weights"]), spec.tensor("direction"), {spec.integer("rows"), spec.integer("cols")}};
}

void plan_orthogonalize(layers::Pass& pass, const Spec& spec) {
  pass.add_result(
      ops::orthogonalized(pass.program, pass.op, read_iteration(spec["iteration"]), spec.tensor("matrix")));
}

void plan_group(layers::Pass& pass, const Spec& group, ops::StepOptions options, bool only_momenta) {
  const Spec rule = group["rule"];
  options.live_numbers = options.live_numbers.select(0, group.integer("row"));
  options.lr = group.tensor("lr");
  options.step = group.tensor("step");
  options.advances_step = group.flag("advances_step");
  options.first_run = group.flag("first_run");
  options.decoupled_decay = rule.flag("decoupled_decay");
  options.bias_correction = rule.flag("bias_correction");
  options.nesterov = rule.flag("nesterov");
  const std::vector<ops::MatrixShard> shards = group.each("shards", read_shard);
  if (only_momenta) {
    if (!shards.empty()) ops::muon_momenta(pass.program, pass.op, options, shards);
    return;
  }
  const std::vector<ops::Weights> weights = group.each("weights", read_weights);
  if (rule.text("method") == "adam") return ops::adam(pass.program, pass.op, options, weights);
  if (rule.text("method") == "sgd") return ops::sgd(pass.program, pass.op, options, weights);
  const ops::NewtonSchulz iteration = read_iteration(rule["iteration"]);
  ops::muon(pass.program, pass.op, options, iteration, weights);
  if (!shards.empty()) ops::muon_descent(pass.program, pass.op, options, iteration.rate, shards);
}

ops::HeadRows read_head_rows(const Spec& spec) {
  return {spec.text("name"),          spec.tensor("tensor"),     spec.tensor("max_logit"),
          spec.integer("kv_heads"),   spec.integer("head_size"), spec.integer("first_row"),
          spec.integer("group_rows"), spec.flag("keys")};
}

void plan_clip(layers::Pass& pass, const Spec& clip) {
  ops::qk_clip(pass.program, pass.op, clip.number("threshold"), clip.number("alpha"),
               clip.each("parts", read_head_rows));
}

void plan_step(layers::Pass& pass, const Spec& spec) {
  const std::vector<Spec> groups = spec.each("groups", +[](const Spec& group) { return group; });
  const ops::StepOptions shared{.live_numbers = spec.tensor("numbers"),
                                .skip = spec.tensor("skip"),
                                .inverse_loss_scale = spec.tensor("inverse_loss_scale"),
                                .loss_scale = spec.tensor("loss_scale"),
                                .gradient_norm = spec.tensor("gradient_norm")};
  if (shared.gradient_norm && !spec.flag("knows_norm")) {
    std::vector<Tensor> gradients;
    for (const Spec& group : groups) {
      for (const ops::Weights& weights : group.each("weights", read_weights))
        gradients.push_back(weights.gradient);
    }
    ops::norm_tensors(pass.program, pass.op, {}, gradients, shared.gradient_norm, {});
  }
  for (const Spec& group : groups) plan_group(pass, group, shared, spec.flag("only_momenta"));
  if (spec.has("qk_clip")) plan_clip(pass, spec["qk_clip"]);
}

const PassKind kScale("ScaleTensorsPass", plan_scale);
const PassKind kCast("CastTensorsPass", plan_cast);
const PassKind kNorm("NormTensorsPass", plan_norm);
const PassKind kOrthogonalize("OrthogonalizePass", plan_orthogonalize);
const PassKind kClip("QkClip", plan_clip);
const PassKind kStep("OptimizerStepPass", plan_step);

}  // namespace
}  // namespace ng::bindings
