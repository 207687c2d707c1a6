// Each iteration is X = (a I + b G + c G G) X with G = X X^T, or its mirror image for a tall X, so nothing is
// transposed. Matrices of one shape go through it together, and share every launch but the products.
#include <algorithm>
#include <cmath>
#include <map>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/gemm/gemm.h"
#include "ops/optimizer/muon_params.h"
#include "ops/optimizer/update.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

constexpr const char* kFile = "ops/optimizer/muon.cu";
constexpr int64_t kMostSteps = 99;
// Bounds the workspace, at 10 bytes an element, unless one matrix is larger.
constexpr int64_t kMostElementsTogether = int64_t{1} << 24;

class Stack {
 public:
  Stack(Program& program, DType dtype, int64_t count, const Dims& shape)
      : shape_(shape), all_(program.temporary(dtype, {count, round_up(shape.product(), kMuonChunk)})) {}

  const Tensor& all() const { return all_; }
  Tensor operator[](int64_t i) const { return all_.select(0, i).slice(0, 0, shape_.product()).view(shape_); }

  template <class Params>
  Arguments<Params> arguments() const {
    Arguments<Params> args;
    args->stack = {nullptr, all_.size(0), shape_.product()};
    args.bind(args->stack.data, all_);
    return args;
  }

 private:
  Dims shape_;
  Tensor all_;
};

// Replaces each element with function(value, matrix, index in the matrix).
template <class Function>
void transform_cpu(const MatrixStack& stack, Function function) {
  cpu::parallel_rows(stack.count * stack.chunks_each(), kMuonChunk, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const int64_t matrix = chunk / stack.chunks_each();
      const int64_t first = chunk % stack.chunks_each() * kMuonChunk;
      bf16* elements = stack.data + matrix * stack.pitch();
      for (int64_t i = first; i < std::min(first + kMuonChunk, stack.size); ++i) {
        elements[i] = from_float<bf16>(function(to_float(elements[i]), matrix, i));
      }
    }
  });
}

void normalize_cpu(const NormalizeParams& p) {
  transform_cpu(p.stack, [&](float x, int64_t matrix, int64_t /*i*/) { return x * p.factor(matrix); });
}

void polynomial_cpu(const PolynomialParams& p) {
  transform_cpu(p.stack, [&](float gram, int64_t matrix, int64_t i) {
    return p.value(gram, p.squares[matrix * p.stack.pitch() + i], i % (p.side + 1) == 0);
  });
}

template <class Params>
void over_stack(Program& program, const Arguments<Params>& args, const char* kernel,
                void (*on_cpu)(const Params&)) {
  if (!program.target().cuda) return program.call(args, on_cpu);
  program.launch({kFile, kernel, args->stack.count * args->stack.chunks_each(), kMuonThreads}, {args});
}

void normalize(Program& program, std::string_view op, const Stack& x, float eps) {
  std::vector<Tensor> matrices(x.all().size(0));
  for (int64_t i = 0; i < std::ssize(matrices); ++i) matrices[i] = x[i];
  const Tensor norms = program.temporary(DType::kFloat32, {std::ssize(matrices)});
  norm_tensors(program, op, {}, matrices, {}, norms);
  auto args = x.arguments<NormalizeParams>();
  args->eps = eps;
  args.bind(args->norms, norms);
  over_stack(program, args, "ng::normalize_matrices", normalize_cpu);
}

Stack orthogonalize(Program& program, std::string_view op, const NewtonSchulz& iteration, Stack x) {
  const int64_t count = x.all().size(0);
  const Dims shape = x[0].shape;
  const bool tall = shape[0] > shape[1];
  const int64_t side = std::min(shape[0], shape[1]);
  Stack next(program, DType::kBFloat16, count, shape);
  const Stack gram(program, DType::kBFloat16, count, {side, side});
  const Stack squares(program, DType::kFloat32, count, {side, side});
  auto polynomial = gram.arguments<PolynomialParams>();
  polynomial->side = side;
  std::tie(polynomial->a, polynomial->b, polynomial->c) = std::tuple_cat(iteration.coefficients);
  polynomial.bind(polynomial->squares, squares.all());
  const auto product = [&](const Tensor& a, const Tensor& b, const Tensor& out) {
    gemm(program, op, {.data = a}, {.data = b}, out);
  };

  normalize(program, op, x, iteration.eps);
  for (int64_t step = 0; step < iteration.steps; ++step) {
    for (int64_t i = 0; i < count; ++i) {
      const Tensor wide = tall ? x[i].transposed() : x[i];
      product(wide, wide, gram[i]);
      product(gram[i], gram[i], squares[i]);
    }
    over_stack(program, polynomial, "ng::gram_polynomial", polynomial_cpu);
    for (int64_t i = 0; i < count; ++i)
      product(tall ? x[i] : gram[i], tall ? gram[i] : x[i].transposed(), next[i]);
    std::swap(x, next);
  }
  return x;
}

float rate_factor(MuonRate rate, const Dims& shape) {
  const auto rows = static_cast<double>(shape[0]);
  const auto cols = static_cast<double>(shape[1]);
  return static_cast<float>(rate == MuonRate::kOriginal ? std::sqrt(std::max(1.0, rows / cols))
                                                        : 0.2 * std::sqrt(std::max(rows, cols)));
}

void step_together(Program& program, std::string_view op, const NewtonSchulz& iteration,
                   const Tensor& coefficients, std::span<const Weights> weights) {
  const Dims& shape = weights.front().gradient.shape;
  const Stack directions(program, DType::kBFloat16, std::ssize(weights), shape);
  std::vector<Weights> stage;
  for (const Weights& w : weights) {
    stage.push_back({.gradient = w.gradient, .parameter = directions[std::ssize(stage)], .first = w.first});
  }
  update_weights(program, Update::kMuonMomentum, coefficients, stage);
  const Stack orthogonal = orthogonalize(program, op, iteration, directions);
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    stage[i] = weights[i];
    stage[i].gradient = orthogonal[i];
    stage[i].first = {};
  }
  update_weights(program, Update::kMuonDescent, coefficients, stage, rate_factor(iteration.rate, shape));
}

void check_iteration(std::string_view op, const NewtonSchulz& iteration) {
  require(iteration.steps >= 0 && iteration.steps <= kMostSteps, "{}: ns_steps is {}. Pass 0 to {}.", op,
          iteration.steps, kMostSteps);
  require(iteration.eps > 0, "{}: eps is {}. Pass a positive number.", op, iteration.eps);
  for (const float coefficient : iteration.coefficients) {
    require(std::isfinite(coefficient), "{}: ns_coefficients holds {}. Pass finite numbers.", op,
            coefficient);
  }
}

Weights checked_shard(std::string_view op, const MatrixShard& shard) {
  Weights w = checked_weights(op, std::span(&shard.weights, 1)).front();
  Check(op, "the momentum buffer of " + w.name, w.first.values).present();
  Check(op, "the direction of " + w.name, shard.direction).dtype(DType::kBFloat16).shape(w.gradient.shape);
  return w;
}

}  // namespace

void muon(Program& program, std::string_view op, StepOptions options, const NewtonSchulz& iteration,
          std::span<const Weights> weights) {
  check_iteration(op, iteration);
  std::map<std::pair<int64_t, int64_t>, std::vector<Weights>> by_shape;
  for (const Weights& w : checked_weights(op, weights)) {
    require(w.gradient.rank() == 2, "{}: {} has shape {}, and Muon takes only matrices. Train it with Adam.",
            op, w.name, w.gradient.shape);
    require(!w.second.values, "{}: {} has a second moment, which Muon does not use. Leave it out.", op,
            w.name);
    Check(op, "the momentum buffer of " + w.name, w.first.values).present();
    if (w.gradient.numel() > 0) by_shape[{w.gradient.size(0), w.gradient.size(1)}].push_back(w);
  }
  options.decoupled_decay = true;
  const Tensor coefficients = begin_step(program, op, options);
  for (const auto& [shape, alike] : by_shape) {
    const size_t together = std::max<int64_t>(1, kMostElementsTogether / (shape.first * shape.second));
    for (size_t first = 0; first < alike.size(); first += together) {
      step_together(program, op, iteration, coefficients,
                    std::span(alike).subspan(first, std::min(together, alike.size() - first)));
    }
  }
}

void muon_momenta(Program& program, std::string_view op, const StepOptions& options,
                  std::span<const MatrixShard> shards) {
  std::vector<Weights> stage;
  for (const MatrixShard& shard : shards) {
    const Weights w = checked_shard(op, shard);
    stage.push_back({.gradient = w.gradient, .parameter = shard.direction, .first = w.first});
  }
  update_weights(program, Update::kMuonMomentum, begin_step(program, op, options), stage);
}

Tensor orthogonalized(Program& program, std::string_view op, const NewtonSchulz& iteration,
                      const Tensor& matrix) {
  check_iteration(op, iteration);
  Check(op, "the matrix", matrix).present().dtype(DType::kBFloat16).rank(2);
  Tensor result = program.temporary(DType::kBFloat16, matrix.shape);
  if (matrix.numel() == 0) return result;
  const Stack stack(program, DType::kBFloat16, 1, matrix.shape);
  copy(program, matrix, stack[0]);
  copy(program, orthogonalize(program, op, iteration, stack)[0], result);
  return result;
}

void muon_descent(Program& program, std::string_view op, StepOptions options, MuonRate rate,
                  std::span<const MatrixShard> shards) {
  std::map<float, std::vector<Weights>> by_rate;
  for (const MatrixShard& shard : shards) {
    Weights w = checked_shard(op, shard);
    w.gradient = shard.direction;
    w.first = {};
    if (w.gradient.numel() > 0) by_rate[rate_factor(rate, shard.whole)].push_back(std::move(w));
  }
  options.decoupled_decay = true;
  const Tensor coefficients = begin_step(program, op, options);
  for (const auto& [factor, alike] : by_rate)
    update_weights(program, Update::kMuonDescent, coefficients, alike, factor);
}

}  // namespace ng::ops
