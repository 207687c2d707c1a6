#include "ops/loss/cross_entropy.h"

#include <string>

#include "core/checks.h"
#include "ops/collective/collective.h"
#include "ops/copy/copy.h"
#include "ops/loss/cross_entropy_backends.h"

namespace ng::ops {
namespace {

constexpr int64_t kSummaryFloats = sizeof(RowSummary) / sizeof(float);

void check(std::string_view op, const CrossEntropy& problem, const Tensor& statistics) {
  const Tensor& logits = problem.logits;
  const Tensor& targets = problem.targets;
  Check(op, "the input", logits).present().wide().min_rank(1);
  require(logits.cols() > 0 || logits.rows() == 0,
          "{}: the input has shape {}. Pass one or more classes in its last dimension.", op, logits.shape);
  Check(op, "the target", targets)
      .present()
      .shape(Dims(logits.shape.begin(), logits.shape.end() - 1))
      .integer();
  check_probability(op, "label_smoothing", problem.label_smoothing);
  Check(op, "statistics", statistics)
      .present()
      .dtype(DType::kFloat32)
      .shape(cross_entropy_statistics_shape(problem))
      .contiguous();
}

// For the loss, and for its gradient.
void check_like_loss(const Check& check, const CrossEntropy& problem) {
  check.present().dtype(DType::kFloat32);
  problem.mean ? check.scalar() : check.shape(problem.targets.shape);
}

// As a matrix of one column, a tensor needs no copy however far apart its elements are.
Tensor as_column(Tensor tensor) {
  tensor.shape.push_back(1);
  tensor.strides.push_back(1);
  return tensor;
}

// The parameters that forward and backward share.
Arguments<CrossEntropyParams> arguments(Program& program, const CrossEntropy& problem,
                                        const Tensor& statistics) {
  Arguments<CrossEntropyParams> args;
  args->rows = problem.logits.rows();
  args->classes = problem.logits.cols();
  args->first_class = problem.ranks.rank * args->classes;
  args->all_classes = problem.ranks.size * args->classes;
  args->ignore_index = problem.ignore_index;
  args->smoothing = problem.label_smoothing;
  args->inverse_classes = 1.0F / static_cast<float>(args->all_classes);
  args.bind(args->logits, as_matrix(program, problem.logits));
  args.bind(args->targets, as_matrix(program, as_column(problem.targets)));
  args.bind(args->summaries, statistics);
  if (problem.mean) args.bind(args->counted, statistics.select(0, args->rows * kSummaryFloats));
  return args;
}

}  // namespace

// A RowSummary for each row and then, for a mean, the number of targets that are not ignored.
Dims cross_entropy_statistics_shape(const CrossEntropy& problem) {
  return {problem.targets.numel() * kSummaryFloats + (problem.mean ? 1 : 0)};
}

void cross_entropy(Program& program, std::string_view op, const CrossEntropy& problem, const Tensor& loss,
                   const Tensor& statistics) {
  check(op, problem, statistics);
  check_like_loss(Check(op, "loss", loss).writable(), problem);
  if (problem.ranks) compare_shapes(program, op, "the input", problem.ranks, problem.logits.shape);

  const Tensor losses = problem.mean ? program.temporary(DType::kFloat32, problem.targets.shape) : loss;
  write_matrix(program, as_column(losses), [&](const Tensor& column) {
    Arguments<CrossEntropyParams> args = arguments(program, problem, statistics);
    args.bind(args->losses, column);
    if (problem.mean) args.bind(args->mean_loss, loss);
    const bool cuda = program.target().cuda;
    if (cuda) {
      cross_entropy_cuda(program, args);
    } else {
      program.call(args, [op = std::string(op)](const CrossEntropyParams& p) { cross_entropy_cpu(op, p); });
    }
    if (problem.ranks) {
      args.bind(args->parts,
                all_gather(program, problem.ranks, statistics.slice(0, 0, args->rows * kSummaryFloats)));
      args->part_count = problem.ranks.size;
      cuda ? cross_entropy_merge_cuda(program, args) : program.call(args, cross_entropy_merge_cpu);
    }
    if (problem.mean)
      cuda ? cross_entropy_mean_cuda(program, args) : program.call(args, cross_entropy_mean_cpu);
  });
}

void cross_entropy_backward(Program& program, std::string_view op, const CrossEntropy& problem,
                            const Tensor& statistics, const Tensor& grad_loss, const Tensor& grad_logits) {
  check(op, problem, statistics);
  check_like_loss(Check(op, "grad_loss", grad_loss), problem);
  Check(op, "grad_logits", grad_logits).present().like(problem.logits).writable();

  write_matrix(program, grad_logits, [&](const Tensor& matrix) {
    Arguments<CrossEntropyParams> args = arguments(program, problem, statistics);
    args.bind(args->grad_losses, as_matrix(program, as_column(grad_loss)));
    if (problem.mean) args->grad_losses.stride = 0;
    args.bind(args->grad_logits, matrix);
    if (program.target().cuda) return cross_entropy_backward_cuda(program, args);
    program.call(args,
                 [op = std::string(op)](const CrossEntropyParams& p) { cross_entropy_backward_cpu(op, p); });
  });
}

}  // namespace ng::ops
