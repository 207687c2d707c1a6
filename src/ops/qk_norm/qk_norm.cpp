#include "ops/qk_norm/qk_norm.h"

#include <array>
#include <utility>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/qk_norm/qk_norm_backends.h"
#include "ops/reduce/reduce.h"
#include "ops/rope/rope_backends.h"

namespace ng::ops {
namespace {

constexpr std::array kKindNames{"query", "key", "value"};

// One launch, forward or backward, while its tensors are being bound.
class HeadPass {
 public:
  // `x` lends its shape and type.
  HeadPass(Program& program, std::string_view op, const QkNorm& norm, const Rope& rope, const char* name,
           const Tensor& x)
      : program_(program), op_(op), x_(x), rope_(plan_rope(program, op, rope, name, x)) {
    if (x.cols() > kLargestNormalizedHead) {
      fail(Fault::kUnsupported, "{}: the head size is {}. Pass heads of at most {} channels.", op, x.cols(),
           kLargestNormalizedHead);
    }
    require(norm.epsilon >= 0, "{}: the QK norm's eps is {}. Pass 0 or more.", op, norm.epsilon);
    aligned_ = rope_.aligned_angles;
    args_->heads[0] = rope_.args->query_heads;
    args_->heads[1] = args_->heads[2] = rope_.args->kv_heads.value;
    args_->tokens = rope_.args->positions.grid.rows();
    args_->gamma_offset = norm.zero_centered ? 1.0F : 0.0F;
    args_->epsilon = norm.epsilon;
    args_->weight = norm.kind == HeadNorm::kL2 ? 1.0F : 1.0F / static_cast<float>(x.cols());
    args_->normalizes = static_cast<bool>(norm);
    args_->centers = norm.kind == HeadNorm::kLayer;
    args_->before_rope = norm.before_rope;
    bind_parameters(norm, 0, norm.parameters.query_gamma, norm.parameters.query_beta);
    bind_parameters(norm, 1, norm.parameters.key_gamma, norm.parameters.key_beta);
  }

  void read_packed() { bind(rope_.args, rope_.args->x, as_tokens(program_, x_)); }
  void write_packed(const Tensor& grad_x, bool keeps_values) {
    bind(args_, args_->grad_x, destination(grad_x, keeps_values));
  }

  void bind_sorted(const SortedHeads& heads, bool backward) {
    const std::array parts{heads.query, heads.key, heads.value};
    if (!heads.value) args_->heads[2] = 0;
    for (const int kind : {0, 1, 2}) {
      if (args_->heads[kind] == 0) continue;
      Dims shape = x_.shape;
      shape.end()[-2] = args_->heads[kind];
      const std::string name = format(backward ? "the {}'s gradient" : "the {}'s result", kKindNames[kind]);
      Check(op_, name, parts[kind]).present().dtype(x_.dtype).shape(shape);
      if (!backward) Check(op_, name, parts[kind]).writable();
      bind(args_, args_->sorted[kind],
           backward ? as_tokens(program_, parts[kind]) : destination(parts[kind], false));
    }
  }

  // Returns the partial sums of a backward pass that has parameters.
  Tensor run(bool backward) {
    const bool on_gpu = program_.target().cuda;
    args_->partial_rows = normalize_heads_partial_rows_cpu(args_->tokens);
    const Launch launch = on_gpu ? normalize_heads_launch(program_.target(), *rope_.args, *args_,
                                                          {x_.dtype, gamma_, aligned_, backward})
                                 : Launch{};
    Tensor partials;
    if (backward && gamma_) {
      partials = program_.temporary(DType::kFloat32, {args_->partial_rows, 4, x_.cols()});
      args_.bind(args_->partials, partials);
    }
    if (x_.numel() == 0) return partials ? partials.slice(0, 0, 0) : partials;
    if (on_gpu) {
      program_.launch(launch, {rope_.args, args_});
    } else {
      program_.add({rope_.args, args_}, [backward](void** arguments, Stream) {
        (backward ? normalize_heads_backward_cpu : normalize_heads_cpu)(
            *static_cast<const RopeParams*>(arguments[0]), *static_cast<const QkNormParams*>(arguments[1]));
      });
    }
    for (const auto& [staged, tensor] : copies_) copy(program_, staged, tensor);
    return partials;
  }

  bool has_heads(int kind) const { return args_->heads[kind] > 0; }

 private:
  template <class Params>
  void bind(Arguments<Params>& args, MatrixRef& field, const Tensor& matrix) {
    args.bind(field, matrix);
    aligned_ &= matrix.has_aligned_rows();
  }

  void bind_parameters(const QkNorm& norm, int kind, const Tensor& gamma, const Tensor& beta) {
    const std::string weight = format("the {} norm's weight", kKindNames[kind]);
    const std::string bias = format("the {} norm's bias", kKindNames[kind]);
    const bool has_gamma = norm.kind == HeadNorm::kRms || norm.kind == HeadNorm::kLayer;
    require(has_gamma || !(gamma || norm.zero_centered),
            "{}: {} is given or zero-centered, but only RMSNorm and LayerNorm have one. Leave it out.", op_,
            weight);
    require(norm.kind == HeadNorm::kLayer || !beta,
            "{}: {} is given, but only LayerNorm has one. Leave it out.", op_, bias);
    if (!has_gamma || !has_heads(kind)) return;
    if (!gamma_) gamma_ = gamma;
    Check(op_, weight, gamma).present().wide().dtype(gamma_.dtype).shape({x_.cols()});
    Check(op_, bias, beta).like(gamma);
    args_.bind(args_->gamma[kind], dense(program_, gamma));
    args_.bind(args_->beta[kind], dense(program_, beta));
  }

  // A matrix of tokens whose values end up in `tensor`.
  Tensor destination(const Tensor& tensor, bool is_partly_written) {
    const Dims shape{args_->tokens, tensor.size(-2) * tensor.cols()};
    const std::optional<Tensor> matrix = tensor.try_view(shape);
    if (matrix && matrix->has_contiguous_rows()) return *matrix;
    const Tensor staged = program_.temporary(tensor.dtype, tensor.shape);
    if (is_partly_written) copy(program_, tensor, staged);
    copies_.emplace_back(staged, tensor);
    return staged.view(shape);
  }

  Program& program_;
  std::string_view op_;
  Tensor x_;
  RopePlan rope_;
  Arguments<QkNormParams> args_;
  Tensor gamma_;
  bool aligned_ = true;
  std::vector<std::pair<Tensor, Tensor>> copies_;
};

}  // namespace

SortedHeads SortedHeads::of(const Tensor& sorted, int64_t kv_heads) {
  const int64_t queries = sorted.size(-2) - 2 * kv_heads;
  return {sorted.slice(-2, 0, queries), sorted.slice(-2, queries, kv_heads),
          sorted.slice(-2, queries + kv_heads, kv_heads)};
}

void normalize_heads(Program& program, std::string_view op, const QkNorm& norm, const Rope& rope,
                     const Tensor& x, const SortedHeads& y) {
  HeadPass pass(program, op, norm, rope, "x", x);
  pass.read_packed();
  pass.bind_sorted(y, false);
  pass.run(false);
}

void normalize_heads_backward(Program& program, std::string_view op, const QkNorm& norm, const Rope& rope,
                              const Tensor& x, const SortedHeads& grad_y, const Tensor& grad_x,
                              const QkNormParameters& gradients) {
  HeadPass pass(program, op, norm, rope, norm ? "x" : "grad_x", norm ? x : grad_x);
  Check(op, "grad_x", grad_x).present().like(norm ? x : grad_x).writable();
  // In the order of the partial sums.
  const std::array outputs{gradients.query_gamma, gradients.query_beta, gradients.key_gamma,
                           gradients.key_beta};
  for (const int i : {0, 1, 2, 3}) {
    const std::string name =
        format("the gradient of the {} norm's {}", kKindNames[i / 2], i % 2 == 0 ? "weight" : "bias");
    Check(op, name, outputs[i]).wide().shape({grad_x.cols()}).writable();
    require(!outputs[i] || norm.kind == HeadNorm::kLayer || (norm.kind == HeadNorm::kRms && i % 2 == 0),
            "{}: {} is asked for, but this norm has no such parameter. Leave it out.", op, name);
  }
  if (norm) pass.read_packed();
  pass.bind_sorted(grad_y, true);
  pass.write_packed(grad_x, rope.kv_heads > 0 && !grad_y.value);
  const Tensor partials = pass.run(true);
  for (const int i : {0, 1, 2, 3}) {
    if (!outputs[i]) continue;
    pass.has_heads(i / 2) ? sum_partials(program, partials.select(1, i), outputs[i])
                          : fill_zero(program, outputs[i]);
  }
}

}  // namespace ng::ops
