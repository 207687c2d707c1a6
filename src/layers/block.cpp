#include "layers/block.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

#include "core/checks.h"
#include "ops/copy/copy.h"

namespace ng::layers {
namespace {

class Block {
 public:
  Block(Pass& pass, const Precision& precision, const BlockOptions& options) : options_(options) {
    for (const LinearOptions& linear : options.linears) linears_.emplace_back(pass, precision, linear);
    if (const auto* attention = std::get_if<SelfAttentionOptions>(&options.middle))
      attention_.emplace(*attention);
    if (const auto* mixer = std::get_if<HyenaMixerOptions>(&options.middle)) mixer_.emplace(*mixer);
    ensure(linears_.size() == (options.middle.index() == 0 ? 1U : 2U),
           "a middle stage lies between two linears");
  }

  // x is a matrix, and `shape` its shape as the caller sees it.
  Tensor forward(Pass& pass, const Tensor& x, const Dims& shape, bool input_wants_gradient);
  // Returns the gradient of x, if it is wanted. `grad_further` are those of further_results().
  Tensor backward(Pass& pass, const Tensor& grad_out, std::span<const Tensor> grad_further,
                  std::span<const LinearBackwardArguments> arguments);

  bool differentiates() const { return linears_.back().differentiates(); }
  const std::vector<Tensor>& further_results() const { return further_results_; }
  const std::vector<Linear>& linears() const { return linears_; }

 private:
  ops::Producer normalize(Pass& pass, const ops::Norm& norm, const Tensor& x, bool differentiates);
  Tensor normalize_backward(Pass& pass, const ops::Norm& norm, const Tensor& grad_y,
                            const Tensor& grad_residual) const;

  BlockOptions options_;
  std::vector<Linear> linears_;
  std::optional<SelfAttention> attention_;
  std::optional<HyenaMixer> mixer_;
  bool input_wants_gradient_ = false;
  Tensor input_;
  ops::NormStatistics statistics_;
  Tensor norm_output_;
  Tensor hidden_;                        // The activation's input.
  std::vector<Tensor> further_results_;  // The norm's output and the mixer's state, where they are asked for.
};

ops::Producer Block::normalize(Pass& pass, const ops::Norm& norm, const Tensor& x, bool differentiates) {
  Program& program = pass.program;
  input_ = x;
  statistics_ = ops::NormStatistics::allocate(program, norm, x.rows());
  if (options_.return_norm_output) norm_output_ = program.temporary(x.dtype, x.shape);
  if (differentiates) {
    for (const Tensor& tensor : {x, norm.gamma, statistics_.mean, statistics_.inverse_deviation})
      program.keep(tensor);
  }
  return ops::normalize(program, pass.op, norm, x, statistics_);
}

Tensor Block::forward(Pass& pass, const Tensor& x, const Dims& shape, bool input_wants_gradient) {
  Program& program = pass.program;
  linears_.front().check_input(pass, shape);
  require(
      !(attention_ || mixer_) || shape.size() == 3,
      "{}: the input has shape {}. Pass three dimensions: sequence, batch and hidden, in the layer's order.",
      pass.op, shape);
  input_wants_gradient_ = input_wants_gradient;

  const std::optional<ops::Norm>& norm = options_.norm;
  bool wanted =
      input_wants_gradient || (norm && (pass.wants_gradient(norm->gamma) || pass.wants_gradient(norm->beta)));
  ops::Producer next = norm ? normalize(pass, *norm, x, wanted) : ops::identity(program, x);
  Linear::Extras extras{.plain_input = norm_output_, .transposed_output = mixer_.has_value()};
  if (norm_output_) further_results_.push_back(norm_output_.view(shape));

  if (linears_.size() == 2) {
    hidden_ = linears_.front().forward(pass, next, wanted, std::exchange(extras, {}));
    wanted = linears_.front().differentiates();
    if (attention_) {
      next = attention_->forward(pass, hidden_.view(shape.with_last(hidden_.cols())), wanted);
    } else if (mixer_) {
      next = mixer_->forward(pass, hidden_, shape, wanted);
      wanted = mixer_->differentiates();
      extras.transposed_input_gradient = true;
      std::ranges::copy(mixer_->final_state(), std::back_inserter(further_results_));
    } else {
      next = ops::activate(program, pass.op, std::get<ops::Activation>(options_.middle), hidden_);
      if (wanted) program.keep(hidden_);
    }
  }

  const Tensor residual = options_.residual ? x : Tensor{};
  if (!options_.dropout) extras.addend = residual;
  Tensor y = linears_.back().forward(pass, next, wanted, extras);
  if (!options_.dropout) return y;
  if (differentiates()) program.keep(options_.dropout.random_state);
  return ops::materialize(program,
                          ops::bias_dropout_add(program, pass.op, y, {}, options_.dropout, residual));
}

Tensor Block::normalize_backward(Pass& pass, const ops::Norm& norm, const Tensor& grad_y,
                                 const Tensor& grad_residual) const {
  const auto gradient_of = [&](const Tensor& tensor, bool wanted) {
    return wanted ? pass.program.temporary(tensor.dtype, tensor.shape) : Tensor{};
  };
  const ops::NormGradients gradients{gradient_of(input_, input_wants_gradient_),
                                     gradient_of(norm.gamma, pass.wants_gradient(norm.gamma)),
                                     gradient_of(norm.beta, pass.wants_gradient(norm.beta))};
  ops::normalize_backward(pass.program, pass.op, norm, input_, statistics_, grad_y, grad_residual, gradients);
  pass.add_gradient(norm.gamma, gradients.gamma);
  pass.add_gradient(norm.beta, gradients.beta);
  return gradients.x;
}

Tensor Block::backward(Pass& pass, const Tensor& grad_out, std::span<const Tensor> grad_further,
                       std::span<const LinearBackwardArguments> arguments) {
  Program& program = pass.program;
  if (!differentiates()) return {};
  const Tensor grad_norm_output = norm_output_ ? ops::as_matrix(program, grad_further.front()) : Tensor{};
  ops::Producer next = ops::bias_dropout_add(program, pass.op, grad_out, {}, options_.dropout, {});
  if (linears_.size() == 2) {
    const Tensor grad = linears_.back().backward(pass, next, arguments.back(), {});
    if (!grad) return {};
    if (attention_) {
      next = attention_->backward(pass, grad);
    } else if (mixer_) {
      const Tensor grad_hidden = mixer_->backward(pass, grad, grad_further.subspan(norm_output_ ? 1 : 0));
      if (!grad_hidden) return {};
      next = ops::identity(program, grad_hidden);
    } else {
      next =
          ops::activate_backward(program, pass.op, std::get<ops::Activation>(options_.middle), hidden_, grad);
    }
  }
  const Tensor grad_residual = options_.residual && input_wants_gradient_ ? grad_out : Tensor{};
  const Tensor grad = linears_.front().backward(pass, next, arguments.front(),
                                                options_.norm ? grad_norm_output : grad_residual);
  return grad && options_.norm ? normalize_backward(pass, *options_.norm, grad, grad_residual) : grad;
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
  std::span<const LinearBackwardArguments> unused = arguments.linears;
  std::vector<Linear> linears;
  for (Block& block : std::views::reverse(blocks)) {
    ensure(unused.size() >= block.linears().size(), "each linear stage has backward arguments");
    const size_t further = block.further_results().size();
    grad = block.backward(pass, grad, gradients.last(further), unused.last(block.linears().size()));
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
  Tensor matrix = ops::as_matrix(pass.program, ops::cast(pass.program, x, precision.dtype));
  bool wanted = pass.wants_gradient(x);
  std::vector<Block> blocks;
  for (const BlockOptions& block_options : options) {
    Block& block = blocks.emplace_back(pass, precision, block_options);
    matrix = block.forward(pass, matrix, x.shape.with_last(matrix.cols()), wanted);
    wanted = block.differentiates();
  }
  pass.add_result(matrix.view(x.shape.with_last(matrix.cols())));
  for (const Block& block : blocks) {
    for (const Tensor& result : block.further_results()) pass.add_result(result);
  }
  pass.follower = [x, blocks](Pass& later, const BackwardArguments& given) {
    plan_backward(later, given, x, blocks);
  };
}

}  // namespace ng::layers
