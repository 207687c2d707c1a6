#include "layers/linear.h"

#include <utility>

#include "core/checks.h"
#include "layers/tap.h"
#include "ops/collective/shared_amax.h"
#include "ops/copy/copy.h"
#include "ops/custom/custom.h"
#include "ops/grouped/grouped_gemm.h"
#include "runtime/profiler.h"

namespace ng::layers {
namespace {

using ops::Scaling;

constexpr int kInput = 0;
constexpr int kWeight = 1;
constexpr int64_t kLeastKeptWeight = 1 << 19;  // Elements. Smaller ones take next to no time to quantize.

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

ops::Quantizer with_noise(std::string_view op, ops::Quantizer quantizer, const Tensor& random_state,
                          int stream) {
  if (!quantizer.stochastic) return quantizer;
  Check(op, "the random state", random_state).present().random_state();
  quantizer.random_state = random_state;
  quantizer.noise_stream = static_cast<uint8_t>(stream);
  return quantizer;
}

// A tap that is at work has to see the values of all rows.
bool travels_unquantized(const Tap& tap, Share share, const ops::Quantizer& quantizer, int64_t rows) {
  return share == Share::kRows && !(tap.is_idle() && gathers_exactly(quantizer, rows));
}

Precision with_recipe(Precision precision, const std::optional<Recipe>& recipe) {
  if (recipe) precision.recipe = *recipe;
  return precision;
}

// For `count` slots, `step` apart.
ops::Quantizer with_states(std::string_view op, ops::Quantizer quantizer, const ops::ScaleState& state,
                           int64_t first, int64_t count, int64_t step) {
  const int64_t slot = first + (count - 1) * step;
  if (!state.scale && quantizer.scaling != Scaling::kDelayed) return quantizer;
  Check(op, "fp8_meta's scale", state.scale).present().dtype(DType::kFloat32).rank(1);
  Check(op, "fp8_meta's amax_history", state.amax_history).present().dtype(DType::kFloat32).rank(2);
  require(slot < state.scale.cols() && slot < state.amax_history.cols() && state.amax_history.rows() > 0,
          "{}: fp8_meta's scale has shape {} and its amax_history {}, but slot {} is needed. Restore their "
          "shapes.",
          op, state.scale.shape, state.amax_history.shape, slot);
  const auto chosen = [&](const Tensor& slots) {
    Tensor view = slots.slice(0, first, count);
    if (count > 1) view.strides[0] *= step;
    return view;
  };
  quantizer.scale = chosen(state.scale);
  quantizer.amax = chosen(state.amax_history.select(0, 0));
  return quantizer;
}

}  // namespace

ops::Quantizer with_state(std::string_view op, ops::Quantizer quantizer, const ops::ScaleState& state,
                          int64_t slot) {
  return with_states(op, std::move(quantizer), state, slot, 1, 1);
}

QuantizerTarget QuantizerTarget::allocate(Program& program, const ops::Quantizer& quantizer, int64_t rows,
                                          int64_t cols, bool columnwise) {
  const auto temporary = [&](DType dtype, const Dims& shape) { return program.temporary(dtype, shape); };
  return {quantizer,
          ops::lay_out(temporary, quantizer, rows, cols, {.rowwise = true, .columnwise = columnwise})};
}

// Current scaling measures again. With a known scale it would skip a rounding that comes with measuring.
ops::Quantizer once_more(const ops::Quantizer& quantizer, const ops::Quantized& earlier) {
  return quantizer.scaling == Scaling::kCurrent ? quantizer : ops::repeating(quantizer, earlier);
}

Linear::Linear(Pass& pass, const Precision& precision, LinearOptions options)
    : precision_(with_recipe(precision, options.recipe)),
      options_(std::move(options)),
      weight_(pass.op, precision_, options_.weight, static_cast<bool>(options_.row_counts),
              options_.sharding.ranks),
      weight_wants_gradient_(pass.wants_gradient(weight_.parts())),
      bias_wants_gradient_(pass.wants_gradient(options_.biases)) {
  const auto& biases = options_.biases;
  ensure(biases.empty() || biases.size() == weight_.parts().size(), "each bias has a weight");
  for (size_t i = 0; i < biases.size(); ++i) {
    const int64_t size = weight_.parts()[i].size(weight_.is_transposed() ? 1 : 0);
    Check(pass.op, "bias", biases[i]).wide().dtype(biases[0].dtype).shape({size});
  }
  const Recipe& recipe = precision_.recipe;
  if (recipe.input.custom || recipe.weight.custom || recipe.grad_output.custom) pass.calls_back = true;
  ensure(static_cast<bool>(sharding().ranks) == (sharding().split != Split::kNone), "a split has ranks");
  ensure(!sharding().ranks || !is_grouped(), "experts do not communicate");
  if (sharding().ranks) pass.calls_back = true;
}

void Linear::check_input(const Pass& pass, const Dims& shape, const char* name) const {
  require(!shape.empty() && shape.back() == weight_.in_features(),
          "{}: {} has shape {}, but weight has shape {}. Make {}'s last dimension {}.", pass.op, name, shape,
          is_grouped() ? weight_.parts().front().shape : weight_.shape(), name, weight_.in_features());
}

Dims Linear::output_shape(Pass& pass, const Dims& shape, const char* name) const {
  Dims result = shape;
  if (sharding().ranks && sharding().sequence) {
    require(
        shape.size() >= 2,
        "{}: {} has shape {}, but sequence_parallel is True. Give it a first axis for the ranks to share.",
        pass.op, name, shape);
    result = sharding().split == Split::kColumns
                 ? ops::gathered_shape(pass.program, pass.op, name, sharding().ranks, shape)
                 : ops::scattered_shape(pass.op, name, sharding().ranks, shape);
  }
  return result.with_last(out_features());
}

ops::Quantizer Linear::forward_quantizer(const Pass& pass, int role) const {
  const ops::Quantizer& bare = role == kInput ? precision_.recipe.input : precision_.recipe.weight;
  const ops::Quantizer quantizer =
      with_states(pass.op, bare, options_.state, 3 * options_.product_index + role, products(), 3);
  return with_noise(pass.op, quantizer, options_.random_state, role);
}

Tap Linear::tap(Pass& pass, Role role, const LinearBackwardArguments* arguments) const {
  const bool forward = arguments == nullptr;
  return {{pass, options_.inspection, precision_.dtype, forward ? options_.inspection.logs : arguments->logs,
           forward || role == Role::kWeight || role == Role::kInput ? options_.random_state
                                                                    : arguments->random_state},
          role,
          role == Role::kWeight || role == Role::kGradWeight ? weight_.groups() : groups_};
}

// The codes then take at most twice the memory of those of x, so what a layer holds still follows its tokens.
bool Linear::keeps_weight_codes(int64_t rows) const {
  const bool saves_memory =
      drops_input_ || options_.save_original_input || !weight_wants_gradient_ || sharding().ranks;
  return input_wants_gradient_ && !saves_memory && weight_.shape().product() >= kLeastKeptWeight &&
         products() * out_features() <= 2 * rows && precision_.recipe.weight.scaling != Scaling::kNone;
}

Tensor Linear::multiply(Pass& pass, const ops::Operand& rows, const ops::GroupedOperand& weight,
                        Multiplication how) const {
  Program& program = pass.program;
  ops::GemmOptions& options = how.options;
  if (!is_grouped()) {
    if (how.biased) options.bias = stack(program, options_.biases, precision_.dtype);
    const bool swaps = how.transposed && !options.bias && !options.addend;
    const ops::Operand& a = swaps ? weight.operand : rows;
    const ops::Operand& b = swaps ? rows : weight.operand;
    const Tensor out = program.temporary(precision_.dtype, {a.data.rows(), b.data.rows()});
    if (swaps || how.pending == nullptr || !how.pending->accept(program, a, b, out, options))
      ops::gemm_mixed(program, pass.op, a, b, out, options);
    return swaps ? out.transposed() : out;
  }
  ensure(!options.addend, "a grouped product has no addend");
  Tensor out = pass.program.temporary(precision_.dtype,
                                      {groups_.rows, weight_.matrix_shape()[weight.columnwise ? 1 : 0]});
  ops::grouped_gemm(pass.program, pass.op, {rows, groups_}, weight, out,
                    {.bias = how.biased ? ops::PerGroup{options_.biases} : ops::PerGroup{},
                     .fast_accumulation = options.fast_accumulation});
  return out;
}

Tensor Linear::multiply(Pass& pass, Gathering& rows, const ops::GroupedOperand& weight,
                        Multiplication how) const {
  Program& program = pass.program;
  if (!rows.has_pieces()) return multiply(pass, rows.rowwise(program), weight, std::move(how));
  ops::GemmOptions& options = how.options;
  if (how.biased) options.bias = stack(program, options_.biases, precision_.dtype);
  const Tensor addend = options.addend;
  Tensor out = program.temporary(precision_.dtype, {rows.rows(), weight.operand.data.rows()});
  rows.for_each_piece(program, [&](const ops::Operand& piece, int64_t first) {
    const int64_t count = piece.data.rows();
    if (addend) options.addend = addend.slice(0, first, count);
    ops::gemm_mixed(program, pass.op, piece, weight.operand, out.slice(0, first, count), options);
  });
  return out;
}

Summation Linear::sum_products(Pass& pass, const ops::Operand& rows, const ops::GroupedOperand& weight,
                               bool fast_accumulation, int64_t pieces) const {
  Program& program = pass.program;
  const auto write = [&](const Tensor& out, int64_t first) {
    ops::gemm_mixed(program, pass.op, rows.rows(program, first, out.rows()), weight.operand, out,
                    {.fast_accumulation = fast_accumulation, .tf32 = precision_.tf32});
  };
  const Dims shape{rows.data.rows(), weight.operand.data.rows()};
  return {program, sharding().ranks, precision_.dtype, shape, sharding().sequence, pieces, write};
}

ops::Quantized Linear::encode_input(Pass& pass, const Tap& tap, const ops::Producer& x,
                                    const ops::Quantizer& quantizer, const ops::Usage& usage) const {
  if (!gathers_values_) return encode(pass, tap, sharding().input(), x, quantizer, usage);
  ops::Quantized values = ops::quantize(pass.program, x, {}, usage);
  values.scale = quantizer.scale;  // For once_more(), when the rows have been gathered.
  values.amax = quantizer.knows_amax ? quantizer.amax : Tensor{};
  return values;
}

ops::Quantized Linear::encode(Pass& pass, const Tap& tap, Share share, ops::Producer rows,
                              const ops::Quantizer& quantizer, ops::Usage usage) const {
  if (share == Share::kAll) return tap.quantize(rows, quantizer, usage);
  if (share == Share::kRows && quantizer.blocks() == Blocks::kNone && std::exchange(usage.columnwise, false))
    usage.rowwise = true;
  const ops::Quantizer shared = ops::with_shared_amax(pass.program, sharding().ranks, rows, quantizer, usage);
  return tap.quantize(rows, shared, usage);
}

Tensor Linear::forward_product(Pass& pass, const Tap& input, const Tap& output,
                               const ops::Quantizer& quantizer, const ops::GroupedOperand& weight,
                               const Extras& extras) {
  Program& program = pass.program;
  ops::Operand rows = input_.rowwise;
  std::optional<Gathering> arriving;
  if (gathers_values_) {
    const Tensor values = ops::all_gather(program, sharding().ranks, rows.data);
    const ops::Quantized whole = input.quantize(ops::identity(program, values), quantizer, {.rowwise = true});
    rows = whole.rowwise;
    input_.scale = whole.scale;
    input_.amax = whole.amax;
  } else if (sharding().input() == Share::kRows) {
    arriving.emplace(program, sharding().ranks, input_, ops::Usage{.rowwise = true},
                     sharding().forward_pieces);
  }
  const bool fast = precision_.recipe.fast_forward;
  Tensor y = output.result(extras.addend, extras.pending, [&](const Tensor& addend) {
    const Multiplication how{
        {{}, addend, fast, precision_.tf32}, true, extras.transposed_output, extras.pending};
    if (arriving) return multiply(pass, *arriving, weight, how);
    if (sharding().split != Split::kRows) return multiply(pass, rows, weight, how);
    return sum_products(pass, rows, weight, fast, sharding().forward_pieces)
        .finish(program, pass.op, stack(program, options_.biases, precision_.dtype), addend);
  });
  if (arriving) arriving->finish(program);
  return y;
}

void Linear::refill_cache(Pass& pass) const {
  weight_.refill_cache(pass.program, forward_quantizer(pass, kWeight));
}

std::optional<QuantizerTarget> Linear::offer_input(Pass& pass, int64_t rows, int64_t cols) const {
  const ops::Quantizer quantizer = forward_quantizer(pass, kInput);
  const bool per_tensor = quantizer.scaling == Scaling::kDelayed || quantizer.scaling == Scaling::kCurrent;
  const bool needs_others = sharding().ranks && quantizer.scaling == Scaling::kCurrent;
  if (!per_tensor || needs_others || options_.save_original_input || is_grouped() ||
      tap(pass, Role::kInput).changes())
    return std::nullopt;
  return QuantizerTarget::allocate(pass.program, quantizer, rows, cols,
                                   weight_wants_gradient_ && !drops_input_);
}

Tensor Linear::forward(Pass& pass, const ops::Producer& x, bool input_wants_gradient, const Extras& extras) {
  Program& program = pass.program;
  check_input(pass, {x.rows, x.cols});
  input_wants_gradient_ = input_wants_gradient;
  transposed_input_gradient_ = extras.transposed_input_gradient;
  if (options_.save_original_input && !drops_input_) original_input_ = x.source;
  if (is_grouped()) {
    Check(pass.op, "m_splits", options_.row_counts.tensor).shape({weight_.experts()});
    groups_ = options_.row_counts.groups(program, pass.op, x.rows);
  }

  const Tap input = tap(pass, Role::kInput);
  const ops::Quantizer quantizer = forward_quantizer(pass, kInput);
  gathers_values_ = travels_unquantized(input, sharding().input(), quantizer, x.rows);
  if (extras.quantized_input) {
    input_ = extras.quantized_input->quantized;
    input.observe_codes(input_.rowwise);
  } else {
    input_ = encode_input(pass, input, x, quantizer,
                          {.rowwise = true,
                           .columnwise = weight_wants_gradient_ && !original_input_ && !drops_input_,
                           .plain = extras.plain_input});
  }
  const ops::GroupedOperand weight =
      tap(pass, Role::kWeight).rowwise(weight_, forward_quantizer(pass, kWeight), keeps_weight_codes(x.rows));
  Tensor y = forward_product(pass, input, tap(pass, Role::kOutput), quantizer, weight, extras);

  if (weight_wants_gradient_ && (original_input_ || drops_input_)) {
    program.keep(original_input_);
    input_.keep_scale(program);
  } else if (weight_wants_gradient_ && sharding().input() == Share::kRows) {
    (input_.columnwise.blocks == Blocks::kNone ? input_.rowwise : input_.columnwise).keep(program);
    input_.keep_scale(program);
  } else if (weight_wants_gradient_) {
    input_.columnwise.keep(program);
  }
  if (input_wants_gradient) tap(pass, Role::kWeight).keep(weight_);
  if (differentiates()) {
    program.keep(options_.random_state);
    groups_.keep(program);
  }
  return y;
}

// The forward pass has measured what these taps see.
Tap Linear::tap_again(Pass& pass, Role role) const {
  const LinearBackwardArguments unlogged;
  return tap(pass, role, &unlogged);
}

void Linear::restore_input(Pass& pass, const ops::Producer& x) {
  const ops::Quantizer again = once_more(forward_quantizer(pass, kInput), input_);
  input_ = encode_input(pass, tap_again(pass, Role::kInput), x, again, {.columnwise = true});
}

void Linear::keep_product(Pass& pass) const {
  Program& program = pass.program;
  input_.keep_scale(program);
  weight_.keep(program);
  if (tap(pass, Role::kWeight).changes()) weight_.keep_values(program);
  for (const Tensor& bias : options_.biases) program.keep(bias);
  program.keep(options_.random_state);
  groups_.keep(program);
}

Tensor Linear::repeat(Pass& pass, const ops::Producer& x, const Extras& extras) {
  const ops::Quantizer again = once_more(forward_quantizer(pass, kInput), input_);
  const Tap input = tap_again(pass, Role::kInput);
  input_ = encode_input(pass, input, x, again,
                        {.rowwise = true, .columnwise = weight_wants_gradient_, .plain = extras.plain_input});
  const ops::GroupedOperand weight =
      tap_again(pass, Role::kWeight).repeat(weight_, forward_quantizer(pass, kWeight), input_wants_gradient_);
  return forward_product(pass, input, tap_again(pass, Role::kOutput), again, weight, extras);
}

std::optional<Gathering> Linear::regather_input(Pass& pass) {
  if (!weight_wants_gradient_ || sharding().input() != Share::kRows) return std::nullopt;
  return Gathering(pass.program, sharding().ranks, input_, {.columnwise = true}, 0);
}

// NOLINTNEXTLINE(readability-function-cognitive-complexity): it orders all of the products.
Tensor Linear::backward(Pass& pass, const ops::Producer& grad_y, const LinearBackwardArguments& arguments,
                        const Tensor& addend) {
  Program& program = pass.program;
  const Recipe& recipe = precision_.recipe;
  ops::Usage usage{.rowwise = input_wants_gradient_, .columnwise = weight_wants_gradient_};
  const Tensor grad_bias =
      bias_wants_gradient_ ? program.temporary(options_.biases.front().dtype, {products() * out_features()})
                           : Tensor{};
  usage.column_sums = grad_bias && is_grouped() ? grad_bias.view({products(), out_features()}) : grad_bias;
  const ops::Quantizer quantizer = with_noise(
      pass.op,
      with_states(pass.op, recipe.grad_output, arguments.state, 2 * options_.product_index, products(), 2),
      arguments.random_state, 0);
  const Tap output = tap(pass, Role::kGradOutput, &arguments);
  const bool gathers = sharding().output() == Share::kRows && (usage.rowwise || usage.columnwise);
  const bool as_values = gathers && travels_unquantized(output, Share::kRows, quantizer, grad_y.rows);
  ops::Quantized grad = as_values ? ops::quantize(program, grad_y, {}, usage)
                                  : encode(pass, output, sharding().output(), grad_y, quantizer, usage);
  if (bias_wants_gradient_) pass.add_gradient(options_.biases, grad_bias);
  usage.column_sums = {};

  std::optional<Gathering> arriving;
  if (as_values) {
    const Tensor values = ops::all_gather(program, sharding().ranks, grad.rowwise.data);
    grad = output.quantize(ops::identity(program, values), quantizer, usage);
  } else if (gathers) {
    arriving.emplace(program, sharding().ranks, grad, usage, sharding().backward_pieces);
  }
  // Where x is gathered again, that runs beside the product for its gradient.
  if (sharding().input() == Share::kRows) restore_original_input(pass);
  std::optional<Gathering> input = regather_input(pass);
  bool owes_weight = weight_wants_gradient_;
  const auto finish_weight = [&] {
    if (arriving) grad = arriving->finish(program);
    if (std::exchange(owes_weight, false)) differentiate_weight(pass, grad.columnwise, input, arguments);
  };

  ops::ProductPair pair;
  const bool in_a_row = input_wants_gradient_ && owes_weight && !options_.delay_weight_gradient &&
                        !sharding().ranks && tap(pass, Role::kGradWeight, &arguments).is_idle() &&
                        tap(pass, Role::kGradInput, &arguments).is_idle();
  pair_ = in_a_row ? &pair : nullptr;
  Tensor grad_x;
  if (input_wants_gradient_) {
    const ops::GroupedOperand weight =
        tap(pass, Role::kWeight, &arguments).columnwise(weight_, forward_quantizer(pass, kWeight));
    // The shorter sum goes last, to leave the shorter tail. If that is the input's, L2 then holds its
    // gradient.
    if (in_a_row && !is_grouped() && grad_y.rows > out_features()) finish_weight();
    grad_x = tap(pass, Role::kGradInput, &arguments).result(addend, nullptr, [&](const Tensor& added) {
      const Multiplication how{
          {{}, added, recipe.fast_input_gradient, precision_.tf32, pair_}, false, transposed_input_gradient_};
      if (arriving) return multiply(pass, *arriving, weight, how);
      if (sharding().split != Split::kColumns) return multiply(pass, grad.rowwise, weight, how);
      Summation sum =
          sum_products(pass, grad.rowwise, weight, recipe.fast_input_gradient, sharding().backward_pieces);
      finish_weight();  // While the sum travels.
      return sum.finish(program, pass.op, {}, added);
    });
  }
  finish_weight();
  pair_ = nullptr;
  return grad_x;
}

void Linear::restore_original_input(Pass& pass) {
  if (!weight_wants_gradient_ || !original_input_) return;
  const ops::Quantizer again = ops::repeating(forward_quantizer(pass, kInput), input_);
  const ops::Producer x = ops::identity(pass.program, std::exchange(original_input_, {}));
  input_ = encode_input(pass, tap_again(pass, Role::kInput), x, again, {.columnwise = true});
}

void Linear::differentiate_weight(Pass& pass, const ops::Operand& grad_columnwise,
                                  std::optional<Gathering>& input, const LinearBackwardArguments& arguments) {
  Program& program = pass.program;
  restore_original_input(pass);
  if (input) input_ = input->finish(program);
  if (gathers_values_) {
    const ops::Quantizer again = once_more(forward_quantizer(pass, kInput), input_);
    input_ = tap_again(pass, Role::kInput)
                 .quantize(ops::identity(program, input_.rowwise.data), again, {.columnwise = true});
  }
  grad_columnwise_ = grad_columnwise;
  if (!options_.delay_weight_gradient) return weight_gradient(pass, arguments);
  grad_columnwise_.keep(program);
  input_.columnwise.keep(program);
  groups_.keep(program);
}

void Linear::weight_gradient(Pass& pass, const LinearBackwardArguments& arguments) const {
  const std::vector<Tensor>& parts = weight_.parts();
  const std::vector<Tensor>& accumulators = arguments.accumulators;
  ensure(accumulators.empty() || accumulators.size() == parts.size(), "each weight has an accumulator");
  for (size_t i = 0; i < accumulators.size(); ++i)
    Check(pass.op, "main_grad", accumulators[i]).wide().shape(parts[i].shape).writable();
  const ProfileStage stage(pass.program, "wgrad");
  const Tap result = tap(pass, Role::kGradWeight, &arguments);
  const bool adds = !arguments.overwrite;
  if (weight_.part_axis() == 1 && parts.size() > 1) {  // Their gradients are no rows of one matrix.
    ensure(accumulators.empty() && result.is_idle(), "transposed parts have plain gradients");
    int64_t first = 0;
    for (size_t i = 0; i < parts.size(); first += parts[i++].cols()) {
      if (const Tensor gradient = pass.new_gradient(parts[i])) gradient_rows(pass, first, gradient, false);
    }
    return;
  }
  Tensor whole;
  if (accumulators.empty() || !result.is_idle()) {
    whole = whole_gradient(pass, accumulators.empty() ? parts.front().dtype : DType::kFloat32);
    result.finish(whole);
  }
  if (accumulators.empty()) return pass.add_gradient(parts, whole);
  if (is_grouped() && !result.changes()) return experts_gradients(pass, {}, accumulators, adds);
  int64_t first_row = 0;
  for (size_t i = 0; i < parts.size(); first_row += parts[i++].rows()) {
    if (!accumulators[i]) continue;
    if (result.changes()) {
      result.deliver(whole.slice(0, first_row, parts[i].rows()), accumulators[i], adds);
    } else {
      gradient_rows(pass, first_row, accumulators[i], adds);
    }
  }
}

Tensor Linear::whole_gradient(Pass& pass, DType dtype) const {
  Tensor whole = pass.program.temporary(dtype, weight_.shape());
  is_grouped() ? experts_gradients(pass, whole, {}, false) : gradient_rows(pass, 0, whole, false);
  return whole;
}

void Linear::gradient_rows(Pass& pass, int64_t first_row, const Tensor& out, bool adds) const {
  const bool transposed = weight_.is_transposed();
  const ops::Operand grad = grad_columnwise_.rows(pass.program, first_row, out.size(transposed ? 1 : 0));
  ops::gemm_mixed(
      pass.program, pass.op, transposed ? input_.columnwise : grad, transposed ? grad : input_.columnwise,
      out, {{}, adds ? out : Tensor{}, precision_.recipe.fast_weight_gradient, precision_.tf32, pair_});
}

void Linear::experts_gradients(Pass& pass, const Tensor& whole, const std::vector<Tensor>& accumulators,
                               bool adds) const {
  const Dims& shape = weight_.matrix_shape();
  const ops::PerGroup out{accumulators, whole ? whole.view({products(), shape[0], shape[1]}) : Tensor{}};
  if (!whole) out.check(pass.op, "main_grad", products(), shape, true);
  const bool transposed = weight_.is_transposed();
  ops::grouped_gemm_over_rows(
      pass.program, pass.op, {transposed ? input_.columnwise : grad_columnwise_, groups_, true},
      {transposed ? grad_columnwise_ : input_.columnwise, groups_, true}, out,
      {.accumulate = adds, .fast_accumulation = precision_.recipe.fast_weight_gradient});
}

}  // namespace ng::layers
