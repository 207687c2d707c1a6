#include "layers/linear.h"

#include <utility>

#include "core/checks.h"
#include "ops/copy/copy.h"

namespace ng::layers {
namespace {

using ops::Scaling;

constexpr int kInput = 0;
constexpr int kWeight = 1;

Tensor stack(Program& program, const std::vector<Tensor>& parts, DType dtype) {
  if (parts.size() <= 1) return parts.empty() ? Tensor{} : parts.front();
  Dims shape = parts.front().shape;
  shape[0] = 0;
  for (const Tensor& part : parts) shape[0] += part.size(0);
  Tensor whole = program.temporary(dtype, shape);
  int64_t first = 0;
  for (const Tensor& part : parts) {
    ops::copy(program, part, whole.slice(0, std::exchange(first, first + part.size(0)), part.size(0)));
  }
  return whole;
}

ops::Quantizer with_state(std::string_view op, ops::Quantizer quantizer, const ops::ScaleState& state,
                          int64_t slot) {
  if (!state.scale && quantizer.scaling != Scaling::kDelayed) return quantizer;
  Check(op, "fp8_meta's scale", state.scale).present().dtype(DType::kFloat32).rank(1);
  Check(op, "fp8_meta's amax_history", state.amax_history).present().dtype(DType::kFloat32).rank(2);
  require(slot < state.scale.cols() && slot < state.amax_history.cols() && state.amax_history.rows() > 0,
          "{}: fp8_meta's scale has shape {} and its amax_history {}, but slot {} is needed. Restore their "
          "shapes.",
          op, state.scale.shape, state.amax_history.shape, slot);
  quantizer.scale = state.scale.slice(0, slot, 1);
  quantizer.amax = state.amax_history.select(0, 0).slice(0, slot, 1);
  return quantizer;
}

ops::Quantizer with_noise(std::string_view op, ops::Quantizer quantizer, const Tensor& random_state,
                          int stream) {
  if (!quantizer.stochastic) return quantizer;
  Check(op, "the random state", random_state).present().random_state();
  quantizer.random_state = random_state;
  quantizer.noise_stream = static_cast<uint8_t>(stream);
  return quantizer;
}

// A new matrix that holds a * b^T.
Tensor product(Pass& pass, DType dtype, const ops::Operand& a, const ops::Operand& b,
               const ops::GemmOptions& options, bool transposed) {
  if (transposed && !options.bias && !options.addend)
    return product(pass, dtype, b, a, options, false).transposed();
  Tensor out = pass.program.temporary(dtype, {a.data.rows(), b.data.rows()});
  ops::gemm(pass.program, pass.op, a, b, out, options);
  return out;
}

}  // namespace

Linear::Linear(const Pass& pass, const Precision& precision, LinearOptions options)
    : precision_(precision),
      options_(std::move(options)),
      weight_wants_gradient_(pass.wants_gradient(options_.weights)),
      bias_wants_gradient_(pass.wants_gradient(options_.biases)) {
  const auto& weights = options_.weights;
  const auto& biases = options_.biases;
  ensure(!weights.empty() && (biases.empty() || biases.size() == weights.size()), "each bias has a weight");
  for (size_t i = 0; i < weights.size(); ++i) {
    Check(pass.op, "weight", weights[i]).present().wide().rank(2).dtype(weights[0].dtype);
    Check(pass.op, "weight", weights[i]).shape({weights[i].rows(), weights[0].cols()});
    if (!biases.empty())
      Check(pass.op, "bias", biases[i]).wide().dtype(biases[0].dtype).shape({weights[i].rows()});
    out_features_ += weights[i].rows();
  }
  in_features_ = weights[0].cols();
  require(precision.converts || weights[0].dtype == precision.dtype,
          "{}: the input has dtype {}, but weight has {}. Convert one of them, or run under the framework's "
          "autocast.",
          pass.op, precision.dtype, weights[0].dtype);
}

void Linear::check_input(const Pass& pass, const Dims& shape) const {
  require(!shape.empty() && shape.back() == in_features_,
          "{}: the input has shape {}, but weight has shape {}. Make the input's last dimension {}.", pass.op,
          shape, Dims{out_features_, in_features_}, in_features_);
}

ops::Quantizer Linear::forward_quantizer(const Pass& pass, int role) const {
  const ops::Quantizer& bare = role == kInput ? precision_.recipe.input : precision_.recipe.weight;
  return with_noise(pass.op, with_state(pass.op, bare, options_.state, 3 * options_.product_index + role),
                    options_.random_state, role);
}

ops::Producer Linear::weight(Program& program) const {
  const bool quantized = precision_.recipe.weight.scaling != Scaling::kNone;
  const DType dtype = quantized ? options_.weights.front().dtype : precision_.dtype;
  return ops::identity(program, stack(program, options_.weights, dtype), precision_.dtype);
}

ops::Quantized Linear::quantize_weight(Pass& pass) const {
  const ops::Quantizer quantizer = forward_quantizer(pass, kWeight);
  if (options_.weight_cache)
    return ops::stored(options_.weight_cache, quantizer, out_features_, in_features_);
  ops::Usage usage{.rowwise = true};
  if (options_.fill_weight_cache) {
    usage.storage =
        pass.program.temporary(DType::kUInt8, {ops::storage_bytes(quantizer, out_features_, in_features_)});
    pass.add_weight_cache(usage.storage);
  }
  return ops::quantize(pass.program, weight(pass.program), quantizer, usage);
}

Tensor Linear::forward(Pass& pass, const ops::Producer& x, bool input_wants_gradient, const Extras& extras) {
  Program& program = pass.program;
  check_input(pass, {x.rows, x.cols});
  input_wants_gradient_ = input_wants_gradient;
  transposed_input_gradient_ = extras.transposed_input_gradient;
  if (options_.save_original_input) original_input_ = x.source;

  input_ = ops::quantize(program, x, forward_quantizer(pass, kInput),
                         {.rowwise = true,
                          .columnwise = weight_wants_gradient_ && !original_input_,
                          .plain = extras.plain_input});
  weight_ = quantize_weight(pass);
  Tensor y = product(pass, precision_.dtype, input_.rowwise, weight_.rowwise,
                     {stack(program, options_.biases, precision_.dtype), extras.addend,
                      precision_.recipe.fast_forward, precision_.tf32},
                     extras.transposed_output);

  if (weight_wants_gradient_ && original_input_) {
    program.keep(original_input_);
    input_.keep_scale(program);
  } else if (weight_wants_gradient_) {
    input_.columnwise.keep(program);
  }
  if (!options_.weight_cache && !options_.fill_weight_cache) weight_.columnwise = {};
  if (input_wants_gradient && weight_.columnwise) {
    weight_.columnwise.keep(program);
  } else if (input_wants_gradient) {
    for (const Tensor& part : options_.weights) program.keep(part);
    weight_.keep_scale(program);
  }
  if (differentiates()) program.keep(options_.random_state);
  return y;
}

Tensor Linear::backward(Pass& pass, const ops::Producer& grad_y, const LinearBackwardArguments& arguments,
                        const Tensor& addend) {
  Program& program = pass.program;
  const Recipe& recipe = precision_.recipe;
  ops::Usage usage{.rowwise = input_wants_gradient_, .columnwise = weight_wants_gradient_};
  if (bias_wants_gradient_)
    usage.column_sums = program.temporary(options_.biases.front().dtype, {out_features_});
  const ops::Quantizer quantizer =
      with_state(pass.op, recipe.grad_output, arguments.state, 2 * options_.product_index);
  const ops::Quantized grad =
      ops::quantize(program, grad_y, with_noise(pass.op, quantizer, arguments.random_state, 0), usage);
  if (bias_wants_gradient_) pass.add_gradient(options_.biases, usage.column_sums);

  const auto transpose_again = [&](const ops::Producer& values, int role, const ops::Quantized& earlier) {
    const ops::Quantizer again = ops::repeating(forward_quantizer(pass, role), earlier);
    return ops::quantize(program, values, again, {.columnwise = true}).columnwise;
  };
  Tensor grad_x;
  if (input_wants_gradient_) {
    if (!weight_.columnwise) weight_.columnwise = transpose_again(weight(program), kWeight, weight_);
    grad_x = product(pass, precision_.dtype, grad.rowwise, weight_.columnwise,
                     {{}, addend, recipe.fast_input_gradient, precision_.tf32}, transposed_input_gradient_);
  }
  if (!weight_wants_gradient_) return grad_x;

  if (original_input_)
    input_.columnwise = transpose_again(ops::identity(program, original_input_), kInput, input_);
  grad_columnwise_ = grad.columnwise;
  if (options_.delay_weight_gradient) {
    grad_columnwise_.keep(program);
    input_.columnwise.keep(program);
  } else {
    weight_gradient(pass, arguments);
  }
  return grad_x;
}

void Linear::weight_gradient(Pass& pass, const LinearBackwardArguments& arguments) const {
  const auto multiply = [&](int64_t first_row, const Tensor& out, const Tensor& addend) {
    ops::gemm(pass.program, pass.op, grad_columnwise_.rows(pass.program, first_row, out.rows()),
              input_.columnwise, out, {{}, addend, precision_.recipe.fast_weight_gradient, precision_.tf32});
  };
  if (arguments.accumulators.empty()) {
    const Tensor gradient =
        pass.program.temporary(options_.weights.front().dtype, {out_features_, in_features_});
    multiply(0, gradient, {});
    return pass.add_gradient(options_.weights, gradient);
  }
  int64_t first_row = 0;
  for (size_t i = 0; i < options_.weights.size(); ++i) {
    const Tensor& part = options_.weights[i];
    const Tensor& accumulator = arguments.accumulators.at(i);
    Check(pass.op, "main_grad", accumulator).wide().shape(part.shape).writable();
    if (accumulator) multiply(first_row, accumulator, arguments.overwrite ? Tensor{} : accumulator);
    first_row += part.rows();
  }
}

}  // namespace ng::layers
