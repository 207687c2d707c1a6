#include "layers/block.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <tuple>
#include <utility>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "runtime/profiler.h"

namespace ng::layers {
namespace {

// A matrix, and whether a gradient has to reach it.
struct Value {
  Tensor matrix;
  bool wants_gradient = false;
};

class Block {
 public:
  Block(Pass& pass, const Precision& precision, const BlockOptions& options)
      : options_(options), precision_(precision) {
    for (const LinearOptions& linear : options.linears) linears_.emplace_back(pass, precision, linear);
    if (const auto* attention = std::get_if<MultiHeadAttentionOptions>(&options.middle))
      attention_.emplace(*attention);
    if (const auto* mixer = std::get_if<HyenaMixerOptions>(&options.middle)) mixer_.emplace(*mixer);
    const size_t around_middle = encoder_output() ? 3 : 2;
    ensure(options.middle.index() == 0 ? linears_.size() <= 1 : linears_.size() == around_middle,
           "a middle stage lies between linears");
    ensure(!linears_.empty() || options.norm, "a block does something");
    ensure(!options.residual_after_norm || (options.norm && !options.return_norm_output && !options.parallel),
           "a norm's output that is the residual is nothing else");
    ensure(!options.recompute || std::holds_alternative<ops::Activation>(options.middle),
           "a block that recomputes has an activation");
  }

  // `shape` is that of x as the caller sees it. `previous` is the output of the block before, or x.
  Value forward(Pass& pass, const Value& x, const Value& previous, const Dims& shape);
  // Returns the gradient of x, if it is wanted. A residual adds `grad_residual` to it. `grad_further` are the
  // gradients of further_results().
  Tensor backward(Pass& pass, const Tensor& grad_out, const Tensor& grad_residual,
                  std::span<const Tensor> grad_further, std::span<const LinearBackwardArguments> arguments,
                  std::span<const ops::ScaleState> attention_states);

  const Dims& output_shape() const { return output_shape_; }
  bool is_parallel() const { return options_.parallel; }
  const std::vector<Tensor>& further_results() const { return further_results_; }
  const std::vector<Linear>& linears() const { return linears_; }

 private:
  Tensor encoder_output() const { return attention_ ? attention_->encoder_output() : Tensor{}; }
  bool gathers_norm_output() const {
    return options_.gathers_norm_output && linears_.front().sharding().input() == Share::kRows;
  }
  ops::Producer normalize(Pass& pass, const ops::Norm& norm, const Tensor& x, bool differentiates);
  Tensor normalize_backward(Pass& pass, const ops::Norm& norm, const Tensor& grad_y,
                            const Tensor& grad_residual) const;
  ops::Producer attend(Pass& pass, MultiHeadAttention& attention,
                       const std::optional<QuantizerTarget>& codes);
  // The middle stage's output, and whether a gradient has to reach it. It adds to the last linear's `extras`.
  std::pair<ops::Producer, bool> middle_forward(Pass& pass, Linear::Extras& extras);
  // The same, after the first linear, which takes `extras` and leaves the last one's there.
  std::pair<ops::Producer, bool> first_half(Pass& pass, const ops::Producer& x, bool wanted,
                                            Linear::Extras& extras);
  // Has the linears keep no input, if any gradient needs what lies between them.
  bool plan_to_recompute(Pass& pass, const Tensor& x, bool wanted);
  // Computes again what forward() has dropped.
  void recompute(Pass& pass);
  // The gradient of the middle stage's input, if it is wanted.
  std::optional<ops::Producer> middle_backward(Pass& pass, const Tensor& grad,
                                               std::span<const Tensor> grad_further,
                                               std::span<const LinearBackwardArguments> arguments,
                                               std::span<const ops::ScaleState> attention_states);
  // Drop path tells samples apart by their axes.
  Tensor with_axes(Program& program, const Tensor& matrix) const {
    if (!matrix || options_.dropout.path_probability == 0) return matrix;
    return ops::reshape(program, matrix, output_shape_);
  }

  BlockOptions options_;
  Precision precision_;
  std::vector<Linear> linears_;
  std::optional<MultiHeadAttention> attention_;
  std::optional<HyenaMixer> mixer_;
  bool input_wants_gradient_ = false;
  bool differentiates_ = false;
  bool recomputes_ = false;
  Dims hidden_shape_;  // Under sequence parallelism it has all ranks' rows.
  Dims output_shape_;
  Tensor input_;
  ops::NormStatistics statistics_;
  Tensor norm_output_;
  Tensor hidden_;                        // The first linear's output.
  std::vector<Tensor> further_results_;  // The norm's output and the mixer's state, where they are asked for.
};

ops::Producer Block::normalize(Pass& pass, const ops::Norm& norm, const Tensor& x, bool differentiates) {
  Program& program = pass.program;
  input_ = x;
  statistics_ = ops::NormStatistics::allocate(program, norm, x.rows());
  if (options_.return_norm_output || options_.residual_after_norm)
    norm_output_ = program.temporary(x.dtype, x.shape);
  if (differentiates) {
    for (const Tensor& tensor : {x, norm.gamma, statistics_.mean, statistics_.inverse_deviation})
      program.keep(tensor);
  }
  return ops::normalize(program, pass.op, norm, x, statistics_);
}

ops::Producer Block::attend(Pass& pass, MultiHeadAttention& attention,
                            const std::optional<QuantizerTarget>& codes) {
  Program& program = pass.program;
  std::vector<MultiHeadAttention::Projection> projections{
      {hidden_.view(hidden_shape_), linears_.front().differentiates()}};
  if (const Tensor context = encoder_output()) {
    Linear& linear = linears_[1];
    linear.check_input(pass, context.shape, "encoder_output");
    const Dims shape = linear.output_shape(pass, context.shape, "encoder_output");
    if (!precision_.converts) Check(pass.op, "encoder_output", context).dtype(precision_.dtype);
    const Tensor matrix = ops::as_matrix(program, ops::cast(program, context, precision_.dtype));
    const Tensor key_value =
        linear.forward(pass, ops::identity(program, matrix), pass.wants_gradient(context), {});
    projections.push_back({key_value.view(shape), linear.differentiates()});
  }
  const ProfileStage stage(program, "attention");
  return attention.forward(pass, projections, codes);
}

std::pair<ops::Producer, bool> Block::middle_forward(Pass& pass, Linear::Extras& extras) {
  Program& program = pass.program;
  const bool wanted = linears_.front().differentiates();
  if (attention_) {
    MultiHeadAttention& attention = *attention_;
    if (wanted && attention.recomputes()) linears_.back().drop_input();
    extras.quantized_input = attention.codes_for(pass, linears_.back(), hidden_.rows());
    ops::Producer heads = attend(pass, attention, extras.quantized_input);
    return {std::move(heads), attention.differentiates()};
  }
  if (mixer_) {
    const ProfileStage stage(program, "mixer");
    ops::Producer mixed = mixer_->forward(pass, hidden_, hidden_shape_, wanted);
    extras.transposed_input_gradient = true;
    std::ranges::copy(mixer_->final_state(), std::back_inserter(further_results_));
    return {std::move(mixed), mixer_->differentiates()};
  }
  if (recomputes_) {
    linears_.front().keep_product(pass);
  } else if (wanted) {
    program.keep(hidden_);
  }
  return {ops::activate(program, pass.op, std::get<ops::Activation>(options_.middle), hidden_), wanted};
}

std::pair<ops::Producer, bool> Block::first_half(Pass& pass, const ops::Producer& x, bool wanted,
                                                 Linear::Extras& extras) {
  std::optional<ops::PendingProduct> pending;
  if (const auto* activation = std::get_if<ops::Activation>(&options_.middle))
    extras.pending = &pending.emplace(*activation);
  if (attention_) extras.pending = attention_->offer_to_multiply();
  hidden_ = linears_.front().forward(pass, x, wanted, std::exchange(extras, {}));
  auto [values, differentiates] = middle_forward(pass, extras);
  if (pending) values = pending->feed(std::move(values), differentiates && !recomputes_);
  return {std::move(values), differentiates};
}

bool Block::plan_to_recompute(Pass& pass, const Tensor& x, bool wanted) {
  if (!wanted && !linears_.front().differentiates() && !linears_.back().trains_weight()) return false;
  for (Linear& linear : linears_) linear.drop_input();
  input_ = x;
  pass.program.keep(x);
  if (options_.norm) {
    pass.program.keep(options_.norm->gamma);
    pass.program.keep(options_.norm->beta);
  }
  return true;
}

void Block::recompute(Pass& pass) {
  Program& program = pass.program;
  Linear& last = linears_.back();
  if (attention_ && attention_->recomputes() && attention_->differentiates()) {
    const ProfileStage stage(program, "recompute");
    const auto [values, codes] = attention_->repeat(pass, last.lacks_input());
    if (!last.lacks_input()) return;
    return codes.columnwise ? last.restore_input(codes)
                            : last.restore_input(pass, ops::identity(program, values));
  }
  if (!recomputes_) return;
  const ProfileStage stage(program, "recompute");
  const std::optional<ops::Norm>& norm = options_.norm;
  const ops::Producer x = norm ? normalize(pass, *norm, input_, false) : ops::identity(program, input_);
  const auto& activation = std::get<ops::Activation>(options_.middle);
  ops::PendingProduct pending(activation);
  hidden_ = linears_.front().repeat(pass, x, {.plain_input = norm_output_, .pending = &pending});
  if (last.lacks_input())
    last.restore_input(pass, pending.feed(ops::activate(program, pass.op, activation, hidden_), true));
  pending.settle(program);
}

Value Block::forward(Pass& pass, const Value& x, const Value& previous, const Dims& shape) {
  Program& program = pass.program;
  if (!linears_.empty()) linears_.front().check_input(pass, shape);
  if (attention_) attention_->check_input(pass, shape);
  require(
      !mixer_ || shape.size() == 3,
      "{}: the input has shape {}. Pass three dimensions: sequence, batch and hidden, in the layer's order.",
      pass.op, shape);
  input_wants_gradient_ = x.wants_gradient;
  hidden_shape_ = output_shape_ = linears_.empty() ? shape : linears_.front().output_shape(pass, shape);
  if (linears_.size() > 1) output_shape_ = linears_.back().output_shape(pass, hidden_shape_);

  const std::optional<ops::Norm>& norm = options_.norm;
  bool wanted =
      x.wants_gradient || (norm && (pass.wants_gradient(norm->gamma) || pass.wants_gradient(norm->beta)));
  recomputes_ = options_.recompute && plan_to_recompute(pass, x.matrix, wanted);
  ops::Producer next =
      norm ? normalize(pass, *norm, x.matrix, wanted && !recomputes_) : ops::identity(program, x.matrix);
  if (linears_.empty()) {
    differentiates_ = wanted;
    return {ops::materialize(program, next), wanted};
  }
  Linear::Extras extras{.plain_input = norm_output_, .transposed_output = mixer_.has_value()};
  if (options_.return_norm_output) further_results_.push_back(norm_output_.view(shape));

  if (linears_.size() > 1) std::tie(next, wanted) = first_half(pass, next, wanted, extras);

  Tensor residual;
  if (options_.residual) residual = options_.residual_after_norm ? norm_output_ : previous.matrix;
  if (!options_.dropout) extras.addend = residual;
  Tensor y = linears_.back().forward(pass, next, wanted, extras);
  if (options_.return_norm_output && gathers_norm_output())
    further_results_.front() =
        ops::all_gather(program, linears_.front().sharding().ranks, further_results_.front());
  differentiates_ = linears_.back().differentiates();
  if (options_.dropout) {
    pass.calls_back |= !options_.dropout.sharers.empty();
    ops::agree_on_paths(program, options_.dropout);
    if (differentiates_) {
      program.keep(options_.dropout.random_state);
      program.keep(options_.dropout.starts);
    }
    y = ops::materialize(program, ops::bias_dropout_add(program, pass.op, with_axes(program, y), {},
                                                        options_.dropout, with_axes(program, residual)));
  }
  return {y, differentiates_ || previous.wants_gradient};
}

Tensor Block::normalize_backward(Pass& pass, const ops::Norm& norm, const Tensor& grad_y,
                                 const Tensor& grad_residual) const {
  const ProfileStage stage(pass.program, "norm");
  const ops::NormGradients gradients{pass.room_for_gradient(input_, input_wants_gradient_),
                                     pass.room_for_gradient(norm.gamma, pass.wants_gradient(norm.gamma)),
                                     pass.room_for_gradient(norm.beta, pass.wants_gradient(norm.beta))};
  ops::Norm backward = norm;
  backward.sm_margin = options_.backward_sm_margin;
  ops::normalize_backward(pass.program, pass.op, backward, input_, statistics_, grad_y, grad_residual,
                          gradients);
  pass.add_gradient(norm.gamma, gradients.gamma);
  pass.add_gradient(norm.beta, gradients.beta);
  return gradients.x;
}

std::optional<ops::Producer> Block::middle_backward(Pass& pass, const Tensor& grad,
                                                    std::span<const Tensor> grad_further,
                                                    std::span<const LinearBackwardArguments> arguments,
                                                    std::span<const ops::ScaleState> attention_states) {
  Program& program = pass.program;
  if (attention_) {
    const std::vector<ops::Producer> gradients = [&] {
      const ProfileStage stage(program, "attention");
      return attention_->backward(pass, grad, attention_states);
    }();
    if (const Tensor context = encoder_output(); context && linears_[1].differentiates())
      pass.add_gradient(context, linears_[1].backward(pass, gradients.back(), arguments[1], {}));
    return linears_.front().differentiates() ? std::optional(gradients.front()) : std::nullopt;
  }
  if (mixer_) {
    const ProfileStage stage(program, "mixer");
    const Tensor grad_hidden =
        mixer_->backward(pass, grad, grad_further.subspan(options_.return_norm_output ? 1 : 0));
    return grad_hidden ? std::optional(ops::identity(program, grad_hidden)) : std::nullopt;
  }
  return ops::activate_backward(program, pass.op, std::get<ops::Activation>(options_.middle), hidden_, grad);
}

Tensor Block::backward(Pass& pass, const Tensor& grad_out, const Tensor& grad_residual,
                       std::span<const Tensor> grad_further,
                       std::span<const LinearBackwardArguments> arguments,
                       std::span<const ops::ScaleState> attention_states) {
  Program& program = pass.program;
  const std::optional<ops::Norm>& norm = options_.norm;
  if (!differentiates_) return {};
  if (norm && linears_.empty()) return normalize_backward(pass, *norm, grad_out, {});
  recompute(pass);
  std::optional<ops::Producer> next =
      ops::bias_dropout_add(program, pass.op, with_axes(program, grad_out), {}, options_.dropout, {});
  if (linears_.size() > 1) {
    const Tensor grad = linears_.back().backward(pass, *next, arguments.back(), {});
    next = grad ? middle_backward(pass, grad, grad_further, arguments, attention_states) : std::nullopt;
  }
  if (!next) return {};

  // What reaches the norm's output, and the input, other than through the linears.
  Tensor to_norm_output =
      options_.return_norm_output ? ops::as_matrix(program, grad_further.front()) : Tensor{};
  if (to_norm_output && gathers_norm_output())
    to_norm_output = ops::reduce_scatter(program, linears_.front().sharding().ranks, to_norm_output);
  Tensor to_input;
  if (options_.residual && options_.residual_after_norm) {
    to_norm_output = grad_residual;
  } else if (options_.residual && input_wants_gradient_) {
    to_input = grad_residual;
  }
  const Tensor grad =
      linears_.front().backward(pass, *next, arguments.front(), norm ? to_norm_output : to_input);
  return grad && norm ? normalize_backward(pass, *norm, grad, to_input) : grad;
}

void plan_weight_gradients(Pass& pass, const BackwardArguments& arguments,
                           const std::vector<Linear>& linears) {
  for (size_t i = linears.size(); i-- > 0;) {
    if (linears[i].owes_weight_gradient()) linears[i].weight_gradient(pass, arguments.linears.at(i));
  }
}

// Takes the blocks by value: one forward plan may be followed by several backward ones.
void plan_backward(Pass& pass, const BackwardArguments& arguments, const Tensor& x,
                   std::vector<Block> blocks) {
  std::span<const Tensor> gradients = arguments.gradients;
  Tensor grad = ops::as_matrix(pass.program, gradients.front());
  Tensor grad_residual = grad;
  std::span<const LinearBackwardArguments> unused = arguments.linears;
  std::vector<Linear> linears;
  for (Block& block : std::views::reverse(blocks)) {
    ensure(unused.size() >= block.linears().size(), "each linear stage has backward arguments");
    const size_t further = block.further_results().size();
    grad_residual = block.backward(pass, grad, grad_residual, gradients.last(further),
                                   unused.last(block.linears().size()), arguments.attention_states);
    // Blocks in parallel have the same gradient of the output, and sum those of the input.
    if (!block.is_parallel()) grad = grad_residual;
    gradients = gradients.first(gradients.size() - further);
    unused = unused.first(unused.size() - block.linears().size());
    linears.insert(linears.begin(), block.linears().begin(), block.linears().end());
  }
  pass.add_gradient(x, grad);
  if (std::ranges::none_of(linears, &Linear::owes_weight_gradient)) return;
  pass.follower = [linears](Pass& later, const BackwardArguments& given) {
    plan_weight_gradients(later, given, linears);
  };
}

}  // namespace

void plan_blocks(Pass& pass, const Precision& precision, const Tensor& x,
                 const std::vector<BlockOptions>& options) {
  Check(pass.op, "the input", x).present().wide().min_rank(1);
  Value input;
  Value output{ops::as_matrix(pass.program, ops::cast(pass.program, x, precision.dtype)),
               pass.wants_gradient(x)};
  Dims shape = x.shape;
  std::vector<Block> blocks;
  for (const BlockOptions& block_options : options) {
    ensure(!block_options.parallel || !blocks.empty(), "a parallel block has one before it");
    if (!block_options.parallel) input = output;
    if (!block_options.parallel && !blocks.empty()) shape = blocks.back().output_shape();
    Block& block = blocks.emplace_back(pass, precision, block_options);
    output = block.forward(pass, input, output, shape);
  }
  pass.add_result(output.matrix.view(blocks.back().output_shape()));
  for (const Block& block : blocks) {
    for (const Tensor& result : block.further_results()) pass.add_result(result);
  }
  pass.follower = [x, blocks](Pass& later, const BackwardArguments& given) {
    plan_backward(later, given, x, blocks);
  };
}

}  // namespace ng::layers
