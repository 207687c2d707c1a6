// Planning a stage forward also records how to plan its gradient. Backward plays those records in reverse.
#include "layers/chain.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "core/checks.h"
#include "layers/flow.h"
#include "ops/copy/copy.h"
#include "ops/qk_norm/l2_norm.h"
#include "ops/quantize/dequantize.h"
#include "ops/scale/scale.h"

namespace ng::layers {
namespace {

// Where the value also went, and so where more of its gradient comes from. It is the index of a result, or
// else negative: the input went to an AddStage.
using Branch = int64_t;
constexpr Branch kNoBranch = 0;

struct Backward {
  Pass& pass;
  const BackwardArguments& arguments;
  Flow grad;
  std::map<Branch, Tensor> from_addends;

  Tensor gradient_of(Branch branch) const {
    if (branch == kNoBranch) return {};
    return branch < 0 ? from_addends.at(branch)
                      : ops::as_matrix(pass.program, arguments.gradients.at(branch));
  }
};

// Turns the gradient of a stage's result into that of its input, and adds its parameters' to the pass.
using Record = std::function<void(Backward&)>;

Dims matrix_shape(const Dims& shape) { return {shape.with_last(1).product(), shape.back()}; }

Dims resolve(std::string_view op, Dims wanted, const Dims& shape) {
  const auto fail_to_fit = [&] {
    fail(Fault::kInvalidArgument, "{}: shape is {}, but the input has shape {}. Pass one of {} elements.", op,
         wanted, shape, shape.product());
  };
  if (const auto open = std::ranges::find(wanted, -1); open != wanted.end()) {
    const int64_t known = -wanted.product();
    if (known <= 0 || shape.product() % known != 0) fail_to_fit();
    *open = shape.product() / known;
  }
  if (wanted.empty() || wanted.product() != shape.product()) fail_to_fit();
  return wanted;
}

void check_addend(std::string_view op, const Tensor& addend, const Dims& shape) {
  Check(op, "the extra input", addend).present().wide();
  require(
      addend.shape == shape,
      "{}: the extra input has shape {}, but what it is added to has {}. Pass one of that shape: expand() "
      "makes it without a copy.",
      op, addend.shape, shape);
}

// The values that the codes of `x` stand for.
ops::Formula rounded(Pass& pass, const ops::Producer& x, const ops::Quantizer& quantizer) {
  const ops::Operand codes = ops::quantize(pass.program, x, quantizer, {.rowwise = true}).rowwise;
  if (!codes.is_quantized()) return {ops::identity(pass.program, codes.data, x.dtype)};
  ops::Producer values = ops::dequantize(pass.program, pass.op, codes, x.dtype);
  values.cols = x.cols;  // NVFP4's rows are whole blocks.
  return {values};
}

class Chain {
 public:
  Chain(Pass& pass, Precision precision, const Tensor& x, std::span<const Stage> stages)
      : pass_(pass),
        program_(pass.program),
        precision_(std::move(precision)),
        x_(x),
        rest_(stages),
        value_(pass.program, x),
        shape_(x.shape),
        wanted_(pass.wants_gradient(x)) {
    for (const Stage& stage : stages) {
      const auto* add = std::get_if<AddStage>(&stage.options);
      if (add != nullptr && add->addend.buffer == x.buffer) branches_.push_back(-1 - std::ssize(branches_));
    }
  }

  // Adds the results to the pass, and returns the records.
  std::vector<Record> plan_forward();

 private:
  void plan(LinearOptions options);
  void plan(const NormStage& stage);
  void plan(const L2NormStage& stage);
  void plan(const BiasStage& stage);
  void plan(const ActivationStage& stage);
  void plan(const ScaleStage& stage);
  void plan(const ops::Dropout& dropout);
  void plan(const ReshapeStage& stage) { reshape(resolve(pass_.op, stage.shape, shape_)); }
  void plan(const QuantizeStage& stage);
  void plan(const AddStage& stage);
  void plan(const OutputStage& stage);
  void plan(const CollectiveStage& stage);

  void reshape(const Dims& shape);
  void convert(DType dtype);
  void record_conversion();
  void record_addend(const Tensor& addend);
  DType compute_dtype(DType otherwise) const { return precision_.converts ? precision_.dtype : otherwise; }

  // The options of the next stage, or of one `further` on, if they are of this type.
  template <class Options>
  const Options* peek(size_t further = 0) const {
    return further < rest_.size() ? std::get_if<Options>(&rest_[further].options) : nullptr;
  }
  const Stage& next() { return std::exchange(rest_, rest_.subspan(1)).front(); }

  // For the stage that was just planned, if a gradient has to reach its result.
  void record(Record gradient);
  // Hands one of the branches that leave the stage's input to a stage that can add its gradient for free.
  Branch adopt_branch();

  Pass& pass_;
  Program& program_;
  Precision precision_;
  Tensor x_;
  std::span<const Stage> rest_;
  Flow value_;
  Dims shape_;
  bool wanted_;                   // A gradient has to reach the value.
  bool is_product_ = false;       // The value is a bare product.
  std::vector<Branch> branches_;  // Those whose gradients no record adds yet.
  Branch last_addend_ = kNoBranch;
  Tensor plain_input_;  // A result that the next linear stage is to write, along with its codes.
  std::optional<ops::PendingProduct> pending_;  // The value, until the next stage's activation takes it.
  std::vector<Tensor> further_results_;
  size_t products_ = 0;
  std::vector<Record> records_;
};

// The branches leave before the stage, so backward adds their gradients after it. A stage whose input wants
// no gradient must have dropped them.
void Chain::record(Record gradient) {
  const std::vector<Branch> branches = std::exchange(branches_, {});
  is_product_ = false;
  if (!wanted_) return;
  for (const Branch branch : branches)
    records_.emplace_back([branch](Backward& b) { b.grad.add(b.pass.op, b.gradient_of(branch)); });
  if (gradient) records_.push_back(std::move(gradient));
}

Branch Chain::adopt_branch() {
  if (branches_.empty()) return kNoBranch;
  const Branch branch = branches_.back();
  branches_.pop_back();
  return branch;
}

void Chain::reshape(const Dims& shape) {
  const Dims before = matrix_shape(std::exchange(shape_, shape));
  if (before == matrix_shape(shape)) return;
  value_.reshape(matrix_shape(shape));
  record([before](Backward& b) { b.grad.reshape(before); });
}

void Chain::record_conversion() {
  record([dtype = value_.dtype()](Backward& b) { b.grad.convert(dtype); });
}

void Chain::convert(DType dtype) {
  if (dtype == value_.dtype()) return;
  record_conversion();
  value_.convert(dtype);
}

void Chain::plan(LinearOptions options) {
  const Tensor weight = options.weight.parts.at(0);
  Check(pass_.op, "weight", weight).present().wide().rank(2);
  Precision precision = precision_;
  precision.dtype = compute_dtype(weight.dtype);
  ensure(options.weight.parts.size() == 1 && !options.weight.transposed && !options.delay_weight_gradient,
         "a chain's products are plain ones");
  // A bias that does not fit is left for its own stage to refuse.
  if (const auto* stage = peek<BiasStage>();
      stage != nullptr && options.biases.empty() && stage->bias.shape == Dims{weight.rows()})
    options.biases = {std::get<BiasStage>(next().options).bias};
  const bool biased = !options.biases.empty();
  Linear linear(pass_, precision, std::move(options));
  linear.check_input(pass_, shape_);
  convert(precision.dtype);
  shape_ = linear.output_shape(pass_, shape_);

  Tensor addend;
  if (const auto* add = peek<AddStage>(); add != nullptr && add->addend.dtype == precision.dtype) {
    addend = add->addend;
    check_addend(next().op, addend, shape_);
  }
  // Another product is sure to hand the activation to a writer.
  if (const auto* stage = peek<ActivationStage>();
      stage != nullptr && !stage->keeps_codes && peek<LinearOptions>(1) != nullptr)
    pending_.emplace(stage->activation);
  value_.set(linear.forward(pass_, value_.producer(), wanted_,
                            {.plain_input = std::exchange(plain_input_, {}),
                             .addend = ops::as_matrix(program_, addend),
                             .pending = pending_ ? &*pending_ : nullptr}));
  wanted_ = linear.differentiates();
  record([linear, index = products_++, branch = adopt_branch()](Backward& b) {
    Linear own = linear;  // One forward plan may be followed by several backward ones.
    const Tensor grad_x =
        own.backward(b.pass, b.grad.producer(), b.arguments.linears.at(index), b.gradient_of(branch));
    if (grad_x) b.grad.set(grad_x);
  });
  is_product_ = !biased;
  if (addend) record_addend(addend);
}

void Chain::plan(const NormStage& stage) {
  const ops::Norm& given = stage.norm;
  const Dims& trailing = given.gamma.shape;
  Check(pass_.op, "weight", given.gamma).present().wide();
  Check(pass_.op, "bias", given.beta).like(given.gamma);
  require(shape_.size() >= trailing.size() && std::equal(trailing.rbegin(), trailing.rend(), shape_.rbegin()),
          "{}: the input has shape {}, but normalized_shape is {}. Make those its last dimensions.", pass_.op,
          shape_, trailing);
  const Dims shape = shape_;
  convert(compute_dtype(given.gamma.dtype));
  reshape({Dims(shape.begin(), shape.end() - std::ssize(trailing)).product(), trailing.product()});

  ops::Norm norm = given;
  norm.gamma = ops::reshape(program_, given.gamma, {trailing.product()});
  norm.beta = ops::reshape(program_, given.beta, {trailing.product()});
  const Tensor x = value_.matrix();
  const auto statistics = ops::NormStatistics::allocate(program_, norm, x.rows());
  value_.set(ops::Formula{ops::normalize(program_, pass_.op, norm, x, statistics), 2});
  const bool to_input = wanted_;
  wanted_ = wanted_ || pass_.wants_gradient(given.gamma) || pass_.wants_gradient(given.beta);
  for (const Tensor& tensor : {x, norm.gamma, statistics.mean, statistics.inverse_deviation}) {
    if (wanted_) program_.keep(tensor);
  }
  norm.sm_margin = stage.backward_sm_margin;
  record([=, branch = adopt_branch()](Backward& b) {
    const ops::NormGradients gradients{
        b.pass.room_for_gradient(x, to_input),
        b.pass.room_for_gradient(norm.gamma, b.pass.wants_gradient(given.gamma)),
        b.pass.room_for_gradient(norm.beta, b.pass.wants_gradient(given.beta))};
    ops::normalize_backward(b.pass.program, b.pass.op, norm, x, statistics, b.grad.matrix(),
                            b.gradient_of(branch), gradients);
    b.pass.add_gradient(given.gamma, gradients.gamma);
    b.pass.add_gradient(given.beta, gradients.beta);
    if (to_input) b.grad.set(gradients.x);
  });
  reshape(shape);
}

void Chain::plan(const L2NormStage& stage) {
  const Tensor x = value_.matrix();
  const Tensor y = program_.temporary(x.dtype, x.shape);
  ops::l2_normalize(program_, pass_.op, stage.epsilon, x, y);
  value_.set(y);
  if (wanted_) program_.keep(x);
  record([x, stage](Backward& b) {
    const Tensor grad_x = b.pass.room_for_gradient(x, true);
    ops::l2_normalize_backward(b.pass.program, b.pass.op, stage.epsilon, x, b.grad.matrix(), grad_x);
    b.grad.set(grad_x);
  });
}

void Chain::plan(const BiasStage& stage) {
  const Tensor& bias = stage.bias;
  Check(pass_.op, "bias", bias).present().wide().rank(1);
  require(shape_.back() == bias.cols(),
          "{}: the input has shape {}, but bias has {} elements. Make that its last dimension.", pass_.op,
          shape_, bias.cols());
  value_.apply([&](auto x) { return ops::bias_dropout_add(program_, pass_.op, x[0], bias, {}, {}); });
  if (!pass_.wants_gradient(bias)) return;
  record([bias, to_input = std::exchange(wanted_, true)](Backward& b) {
    b.grad.sum_columns(b.pass.new_gradient(bias), to_input);
  });
}

void Chain::plan(const ActivationStage& stage) {
  const ops::Activation& activation = stage.activation;
  require(!activation.gated || shape_.back() % 2 == 0,
          "{}: the input has shape {}. A gated activation needs an even last dimension.", pass_.op, shape_);
  convert(compute_dtype(value_.dtype()));
  ops::Formula x = value_.formula();
  x.prepare(program_);
  value_.set(x);
  value_.apply([&](auto inputs) { return ops::activate(program_, pass_.op, activation, inputs[0]); });
  if (const auto pending = std::exchange(pending_, std::nullopt))
    value_.set(ops::Formula{pending->feed(value_.producer(), wanted_)});
  shape_ = shape_.with_last(value_.producer().cols);
  if (wanted_ && stage.keeps_codes) x = rounded(pass_, x.producer, {.scaling = ops::Scaling::kCurrent});
  if (wanted_) x.keep(program_);
  record([x, activation](Backward& b) {
    b.grad.set(ops::compose(b.pass.program, {x, b.grad.formula()}, [&](auto inputs) {
      return ops::activate_backward(b.pass.program, b.pass.op, activation, inputs[0], inputs[1]);
    }));
  });
}

void Chain::plan(const ScaleStage& stage) {
  const auto scale = [factor = stage.factor](Pass& pass, Flow& flow) {
    flow.apply([&](auto x) { return ops::scale(pass.program, pass.op, x[0], factor); });
  };
  scale(pass_, value_);
  record([scale](Backward& b) { scale(b.pass, b.grad); });
}

void Chain::plan(const ops::Dropout& dropout) {
  ensure(dropout.probability != 0 && dropout.path_probability == 0, "a chain's dropout drops elements");
  const auto drop = [dropout](Pass& pass, Flow& flow) {
    flow.apply([&](auto x) { return ops::bias_dropout_add(pass.program, pass.op, x[0], {}, dropout, {}); });
  };
  drop(pass_, value_);
  if (wanted_) program_.keep(dropout.random_state);
  record([drop](Backward& b) { drop(b.pass, b.grad); });
}

void Chain::plan(const QuantizeStage& stage) {
  const size_t index = products_++;
  if (stage.forward.custom || stage.backward.custom) pass_.calls_back = true;
  if (stage.forward.quantizes() && peek<LinearOptions>() == nullptr) {
    ops::Quantizer quantizer = with_state(pass_.op, stage.forward, stage.state, 0);
    quantizer.random_state = stage.random_state;
    value_.set(rounded(pass_, value_.producer(), quantizer));
  }
  if (!stage.backward.quantizes() || is_product_) return;
  record([index, bare = stage.backward](Backward& b) {
    const LinearBackwardArguments& arguments = b.arguments.linears.at(index);
    ops::Quantizer quantizer = with_state(b.pass.op, bare, arguments.state, 0);
    quantizer.random_state = arguments.random_state;
    b.grad.set(rounded(b.pass, b.grad.producer(), quantizer));
  });
}

void Chain::record_addend(const Tensor& addend) {
  if (addend.buffer == x_.buffer && pass_.wants_gradient(addend)) {
    record([branch = --last_addend_, dtype = addend.dtype](Backward& b) {
      b.from_addends[branch] = ops::cast(b.pass.program, b.grad.matrix(), dtype);
    });
  } else if (pass_.wants_gradient(addend)) {
    wanted_ = true;
    record([addend](Backward& b) {
      b.pass.add_gradient(addend, addend.dtype == b.grad.dtype() ? b.grad.take() : b.grad.matrix());
    });
  }
}

void Chain::plan(const AddStage& stage) {
  const Tensor& addend = stage.addend;
  check_addend(pass_.op, addend, shape_);
  if (addend.dtype == DType::kFloat32 && value_.dtype() != DType::kFloat32) {
    record_conversion();
  } else if (addend.dtype != value_.dtype()) {
    convert(DType::kFloat32);
  }
  value_.add(pass_.op, addend);
  record_addend(addend);
}

void Chain::plan(const OutputStage& stage) {
  const auto* linear = peek<LinearOptions>();
  Tensor result;
  if (stage.hollow) {
    result = program_.temporary(value_.dtype(), {1}).repeated(shape_);
  } else if (!value_.is_spare() && linear != nullptr &&
             value_.dtype() == compute_dtype(linear->weight.parts.at(0).dtype)) {
    plain_input_ = program_.temporary(value_.dtype(), matrix_shape(shape_));
    result = plain_input_.view(shape_);
  } else {
    result = value_.take().view(shape_);
  }
  further_results_.push_back(result);
  branches_.push_back(std::ssize(further_results_));
  is_product_ = false;
}

void Chain::plan(const CollectiveStage& stage) {
  const ops::Ranks& ranks = stage.ranks;
  pass_.calls_back = true;
  if (stage.collective == ops::Collective::kSum) {
    const Tensor terms = ops::materialize(program_, value_.producer());  // Backward may read the value.
    ops::sum_across(program_, ranks, terms);
    value_.set(terms);
    return record({});
  }
  const bool gathers = stage.collective == ops::Collective::kAllGather;
  const Dims before = shape_;
  shape_ = gathers ? ops::gathered_shape(program_, pass_.op, "the input", ranks, shape_)
                   : ops::scattered_shape(pass_.op, "the input", ranks, shape_);
  const auto move = [ranks](Program& program, Flow& flow, const Dims& shape, bool joins) {
    const Tensor given = ops::reshape(program, flow.matrix(), shape);
    const Tensor moved = (joins ? ops::all_gather : ops::reduce_scatter)(program, ranks, given);
    flow.set(moved.view(matrix_shape(moved.shape)));
  };
  move(program_, value_, before, gathers);
  record([move, gathers, after = shape_](Backward& b) { move(b.pass.program, b.grad, after, !gathers); });
}

std::vector<Record> Chain::plan_forward() {
  const std::string name = pass_.op;
  while (!rest_.empty()) {
    if (!wanted_) branches_.clear();
    const Stage& stage = next();
    pass_.op = stage.op;
    std::visit([this](const auto& options) { plan(options); }, stage.options);
  }
  pass_.op = name;
  record({});
  pass_.add_result(value_.take().view(shape_));
  for (const Tensor& result : further_results_) pass_.add_result(result);
  return std::move(records_);
}

}  // namespace

void plan_chain(Pass& pass, const Precision& precision, const Tensor& x, const std::vector<Stage>& stages) {
  Check(pass.op, "the input", x).present().wide().min_rank(1);
  pass.follower = [x, records = Chain(pass, precision, x, stages).plan_forward()](
                      Pass& later, const BackwardArguments& given) {
    Backward backward{later, given, {later.program, given.gradients.at(0)}, {}};
    for (const Record& record : std::views::reverse(records)) record(backward);
    if (later.wants_gradient(x)) later.add_gradient(x, backward.grad.take());
  };
}

}  // namespace ng::layers
