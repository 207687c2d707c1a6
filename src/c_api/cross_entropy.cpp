#include "ops/loss/cross_entropy.h"

#include "c_api/call.h"

using namespace ng;
using namespace ng::c_api;

namespace {

ops::CrossEntropy read_problem(Call& call, const DLTensor* logits, const DLTensor* targets,
                               int64_t ignore_index, const ng_cross_entropy_options* options) {
  const auto given = call.read_optional("options", options);
  call.choice("options.reduction", given.reduction, "NG_REDUCTION_", NG_REDUCTION_MEAN);
  call.require_unused(given.reserved);
  ops::CrossEntropy problem{.logits = call.input("logits", logits),
                            .targets = call.input("targets", targets),
                            .label_smoothing = static_cast<float>(given.label_smoothing),
                            .ignore_index = ignore_index,
                            .mean = given.reduction == NG_REDUCTION_MEAN};
  Check(call.op(), "logits", problem.logits).min_rank(1);
  return problem;
}

// The caller's flat statistics, or scratch memory if they are absent, in the shape that the op gives them.
Tensor shaped(Call& call, const ops::CrossEntropy& problem, const Tensor& statistics) {
  const Dims shape = ops::cross_entropy_statistics_shape(problem);
  Check(call.op(), "statistics", statistics).dtype(DType::kFloat32).shape({shape.product()}).contiguous();
  return statistics ? statistics.view(shape) : call.program().temporary(DType::kFloat32, shape);
}

}  // namespace

ng_status ng_cross_entropy_statistics_count(const DLTensor* logits, const DLTensor* targets,
                                            const ng_cross_entropy_options* options, int64_t* count) {
  return guarded(__func__, [&, call = Call(__func__)]() mutable {
    call.require_pointer("count", count);
    *count = ops::cross_entropy_statistics_shape(read_problem(call, logits, targets, 0, options)).product();
  });
}

ng_status ng_cross_entropy(const DLTensor* logits, const DLTensor* targets, int64_t ignore_index,
                           const ng_cross_entropy_options* options, const DLTensor* loss,
                           const DLTensor* statistics, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::CrossEntropy problem = read_problem(call, logits, targets, ignore_index, options);
    const Tensor result = call.output("loss", loss);
    ops::cross_entropy(call.program(), call.op(), problem, result,
                       shaped(call, problem, call.optional_output("statistics", statistics)));
  });
}

ng_status ng_cross_entropy_backward(const DLTensor* grad_loss, const DLTensor* logits,
                                    const DLTensor* targets, const DLTensor* statistics, int64_t ignore_index,
                                    const ng_cross_entropy_options* options, const DLTensor* grad_logits,
                                    ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::CrossEntropy problem = read_problem(call, logits, targets, ignore_index, options);
    const Tensor saved = shaped(call, problem, call.input("statistics", statistics));
    const Tensor gradient = call.input("grad_loss", grad_loss);
    ops::cross_entropy_backward(call.program(), call.op(), problem, saved, gradient,
                                call.output("grad_logits", grad_logits));
  });
}
