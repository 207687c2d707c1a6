#include "bindings/specs.h"

#include <tvm/ffi/container/array.h>

#include "layers/block.h"
#include "layers/single_op.h"

namespace ng::bindings {
namespace {

namespace ffi = tvm::ffi;

// One named tuple of a description.
class Spec {
 public:
  Spec(Fields fields, std::span<const Tensor> arguments)
      : fields_(std::move(fields)), arguments_(arguments) {}

  bool has(const char* key) const { return fields_.at(key) != nullptr; }
  bool flag(const char* key) const { return fields_.at(key).cast<bool>(); }
  int64_t integer(const char* key) const { return fields_.at(key).cast<int64_t>(); }
  float number(const char* key) const { return static_cast<float>(fields_.at(key).cast<double>()); }
  std::string text(const char* key) const { return fields_.at(key).cast<std::string>(); }
  Tensor tensor(const char* key) const { return argument(fields_.at(key)); }
  Spec operator[](const char* key) const { return {fields_.at(key).cast<Fields>(), arguments_}; }

  std::vector<Tensor> tensors(const char* key) const {
    std::vector<Tensor> result;
    for (const ffi::Any& item : fields_.at(key).cast<ffi::Array<ffi::Any>>())
      result.push_back(argument(item));
    return result;
  }

  template <class Value>
  std::vector<Value> each(const char* key, Value (*read)(const Spec&)) const {
    std::vector<Value> result;
    for (const Fields& item : fields_.at(key).cast<ffi::Array<Fields>>())
      result.push_back(read({item, arguments_}));
    return result;
  }

  // The floating-point type of that name, or `otherwise` for None.
  DType dtype(const char* key, DType otherwise = DType::kFloat32) const {
    if (!has(key)) return otherwise;
    for (const DType candidate :
         {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kE4M3, DType::kE5M2}) {
      if (format("{}", candidate) == text(key)) return candidate;
    }
    fail(Fault::kInvalidArgument, "The compute dtype is {}. Use float32, float16 or bfloat16.", text(key));
  }

 private:
  Tensor argument(const ffi::Any& index) const {
    if (index == nullptr) return {};
    ensure(index.cast<size_t>() < arguments_.size(), "a description names one of its pass's arguments");
    return arguments_[index.cast<size_t>()];
  }

  Fields fields_;
  std::span<const Tensor> arguments_;
};

ops::Quantizer read_quantizer(const Spec& spec) {
  return {.scaling = spec.text("scaling") == "delayed" ? ops::Scaling::kDelayed : ops::Scaling::kCurrent,
          .format = spec.dtype("format"),
          .power_of_two = spec.flag("power_of_two"),
          .amax_epsilon = spec.number("amax_epsilon")};
}

layers::Recipe read_recipe(const Spec& spec) {
  return {read_quantizer(spec["input"]),       read_quantizer(spec["weight"]),
          read_quantizer(spec["grad_output"]), spec.flag("fast_forward"),
          spec.flag("fast_input_gradient"),    spec.flag("fast_weight_gradient")};
}

ops::ScaleState read_state(const Spec& spec) { return {spec.tensor("scale"), spec.tensor("amax_history")}; }

ops::ScaleState optional_state(const Spec& owner) {
  return owner.has("state") ? read_state(owner["state"]) : ops::ScaleState{};
}

ops::Dropout optional_dropout(const Spec& owner) {
  if (!owner.has("dropout")) return {};
  return {owner["dropout"].number("probability"), owner["dropout"].tensor("random_state")};
}

ops::Norm read_norm(const Spec& spec) {
  return {spec.flag("rms"), spec.tensor("gamma"), spec.tensor("beta"), spec.number("epsilon"),
          spec.flag("zero_centered")};
}

ops::Rope read_rope(const Spec& spec) {
  return {spec.tensor("query_angles"), spec.tensor("key_angles"), spec.flag("interleaved"),
          spec.flag("sequence_first")};
}

ops::Attention read_attention(const Spec& spec) {
  const ops::Dropout dropout = optional_dropout(spec);
  return {.mask = spec.flag("causal") ? ops::Mask::kCausal : ops::Mask::kNone,
          .scale = spec.number("scale"),
          .dropout = dropout.probability,
          .random_state = dropout.random_state,
          .deterministic = spec.flag("deterministic")};
}

layers::LinearOptions read_linear(const Spec& spec) {
  return {.weights = spec.tensors("weights"),
          .biases = spec.tensors("biases"),
          .state = optional_state(spec),
          .product_index = spec.integer("product_index"),
          .fill_weight_cache = spec.flag("fill_weight_cache"),
          .weight_cache = spec.tensor("weight_cache"),
          .save_original_input = spec.flag("save_original_input"),
          .delay_weight_gradient = spec.flag("delay_weight_gradient")};
}

layers::BlockOptions read_block(const Spec& spec) {
  layers::BlockOptions block{.return_norm_output = spec.flag("return_norm_output"),
                             .linears = spec.each("linears", read_linear),
                             .dropout = optional_dropout(spec),
                             .residual = spec.flag("residual")};
  if (spec.has("norm")) block.norm = read_norm(spec["norm"]);
  if (spec.has("activation")) {
    auto activation = ops::Activation::named("LayerNormMLP", spec["activation"].text("name"));
    activation.limit = spec["activation"].number("limit");
    activation.alpha = spec["activation"].number("alpha");
    block.middle = activation;
  } else if (spec.has("self_attention")) {
    const Spec inner = spec["self_attention"];
    layers::SelfAttentionOptions options{inner.integer("heads"), inner.integer("head_size"),
                                         read_rope(inner["rope"]), read_attention(inner["attention"])};
    options.rope.kv_heads = inner.integer("kv_heads");
    options.rope.grouped = inner.flag("grouped");
    block.middle = options;
  }
  return block;
}

layers::LinearBackwardArguments read_linear_backward(const Spec& spec) {
  return {optional_state(spec), spec.tensors("accumulators"), spec.flag("overwrite")};
}

void plan_blocks(layers::Pass& pass, const Spec& spec) {
  const Tensor x = spec.tensor("x");
  const layers::Precision precision{spec.has("recipe") ? read_recipe(spec["recipe"]) : layers::Recipe{},
                                    spec.dtype("dtype", x.dtype), spec.has("dtype"), spec.flag("tf32")};
  layers::plan_blocks(pass, precision, x, spec.each("blocks", read_block));
}

void plan_norm(layers::Pass& pass, const Spec& spec) {
  ops::Norm norm = read_norm(spec["norm"]);
  norm.sm_margin = static_cast<int>(spec.integer("forward_sm_margin"));
  layers::plan_norm(pass, spec.dtype("dtype", norm.gamma.dtype), norm,
                    static_cast<int>(spec.integer("backward_sm_margin")), spec.tensor("x"));
}

void plan_attention(layers::Pass& pass, const Spec& spec) {
  ops::Attention attention = read_attention(spec["attention"]);
  attention.query = spec.tensor("query");
  attention.key = spec.tensor("key");
  attention.value = spec.tensor("value");
  layers::plan_attention(pass, spec.has("dtype") ? std::optional(spec.dtype("dtype")) : std::nullopt,
                         attention, spec.flag("sequence_first"));
}

void plan_quantize(layers::Pass& pass, const Spec& spec) {
  ops::Quantizer quantizer = read_quantizer(spec["quantizer"]);
  quantizer.scale = spec.tensor("scale");
  quantizer.amax = spec.tensor("amax");
  layers::plan_quantize(pass, quantizer, spec.tensor("x"));
}

}  // namespace

void plan_forward(layers::Pass& pass, const Fields& fields, std::span<const Tensor> arguments) {
  const Spec spec(fields, arguments);
  const std::string kind = spec.text("kind");
  if (kind == "BlocksPass") return plan_blocks(pass, spec);
  if (kind == "NormPass") return plan_norm(pass, spec);
  if (kind == "AttentionPass") return plan_attention(pass, spec);
  if (kind == "QuantizePass") return plan_quantize(pass, spec);
  if (kind == "RopePass") return layers::plan_rope(pass, read_rope(spec["rope"]), spec.tensor("x"));
  if (kind == "BiasDropoutAddPass") {
    return layers::plan_bias_dropout_add(pass, spec.tensor("x"), spec.tensor("bias"), optional_dropout(spec),
                                         spec.tensor("residual"));
  }
  if (kind == "CrossEntropyPass") {
    return layers::plan_cross_entropy(
        pass, {spec.tensor("logits"), spec.tensor("targets"), spec.number("label_smoothing"),
               spec.integer("ignore_index"), spec.flag("mean")});
  }
  ensure(kind == "ScaleUpdatePass", "a description is of a known kind");
  ops::update_scales(pass.program, pass.op,
                     {spec.dtype("format"), spec.number("margin"), spec.flag("most_recent")},
                     spec.each("states", read_state));
}

layers::BackwardArguments read_backward(const Fields& fields, std::span<const Tensor> arguments) {
  const Spec spec(fields, arguments);
  return {spec.tensors("gradients"), spec.each("linears", read_linear_backward)};
}

}  // namespace ng::bindings
