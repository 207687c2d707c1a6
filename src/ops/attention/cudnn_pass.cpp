#include "ops/attention/cudnn_pass.h"

#include <algorithm>
#include <utility>

#include "ops/attention/attention_backends.h"
#include "ops/attention/cudnn_ragged_params.h"
#include "ops/copy/copy.h"

namespace ng::ops::cudnn {
namespace {

static_assert(kRaggedTensors == kOffsets);

constexpr const char* kFile = "ops/attention/cudnn_ragged.cu";

bool is_of_keys(int port) { return port == kKey || port == kValue || port == kGradKey || port == kGradValue; }

// cuDNN checks the stride even of an axis of size 1, so that gets a plausible one.
Tensor with_plausible_strides(Tensor tensor) {
  int64_t extent = 1;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    if (tensor.size(axis) == 1) tensor.strides[axis] = extent;
    extent = std::max(extent, tensor.size(axis) * tensor.stride(axis));
  }
  return tensor;
}

// A contiguous tensor that a problem can be built with, and that plan() gives memory.
Tensor stand_in(const AttentionPass& pass, DType dtype, const Dims& shape) {
  return Tensor::stand_in(dtype, shape, pass.query.buffer);
}

// With packed sequences, backward takes the query's offsets for those of its gradient, which is contiguous.
bool needs_dense_query(const AttentionPass& pass, const Form& form) {
  return pass.is_backward() && form.query_rows > 0;
}

// The tensors that can be ragged, by port, as [batch, length, heads, head size or 1].
std::array<Tensor, kOffsets> row_tensors(const AttentionPass& pass, const Form& form) {
  const Dims& shape = pass.query.shape;
  Tensor statistics;
  if (pass.log_sum_exp) {
    statistics = form.ragged ? stand_in(pass, DType::kFloat32, shape.with_last(1))
                             : pass.log_sum_exp.view({shape[0], shape[2], shape[1], 1});
  }
  const auto rows = with_plausible_strides;
  return {needs_dense_query(pass, form) ? stand_in(pass, pass.query.dtype, shape) : rows(pass.query),
          rows(pass.key),
          rows(pass.value),
          rows(pass.out),
          form.ragged || !statistics ? statistics : rows(statistics).transposed(1, 2),
          rows(pass.grad_out),
          rows(pass.gradients.query),
          rows(pass.gradients.key),
          rows(pass.gradients.value)};
}

// Without its repetitions over sequences and heads, unless each of them is to have a gradient.
Tensor distinct_bias(const AttentionPass& pass) {
  Tensor bias = pass.bias;
  for (const int axis : {0, 1}) {
    if (bias.stride(axis) == 0 && !pass.gradients.bias) bias = bias.slice(axis, 0, 1);
  }
  return bias;
}

// Keeps the shape and strides that the graph was built for.
void place(Tensor& port, const Tensor& memory) {
  port.buffer = memory.buffer;
  port.offset = memory.offset;
}

// Whether the window or the extents may leave rows that cuDNN does not write.
bool may_leave_rows(const AttentionPass& pass, const Arguments<AttentionParams>& args) {
  if (pass.query_extents || pass.key_extents) return true;
  const SpanPair whole{args->queries.span(0), args->keys.span(0)};
  const SpanPair seen = within_window(whole, args->left, args->right, args->bottom_right);
  return seen.queries.length < whole.queries.length ||
         (pass.is_backward() && seen.keys.length < whole.keys.length);
}

void plan_ragged(Program& program, AttentionPass& pass, const Arguments<AttentionParams>& args,
                 const Form& form, Problem problem, const std::function<void(const Problem&)>& run) {
  Arguments<RaggedParams> ragged;
  const auto allocate = [&](Port port) {
    Tensor& tensor = problem.ports[port];
    place(tensor, program.temporary(tensor.dtype, tensor.shape));
    return tensor;
  };
  ragged->capacity = form.sequences;
  const std::array<Tensor, kOffsets> tensors = row_tensors(pass, form);
  for (int port = 0; port < kOffsets; ++port) {
    const Tensor& tensor = tensors[port];
    if (!tensor) continue;
    const int64_t batch_stride = tensor.size(0) == 1 ? 0 : tensor.stride(0);
    const int64_t end = std::max(tensor.size(0) * batch_stride, tensor.size(1) * tensor.stride(1));
    ragged->tensors[port] = {nullptr, batch_stride, tensor.stride(1), end, is_of_keys(port)};
    ragged.bind(ragged->tensors[port].offsets, allocate(offsets_of(static_cast<Port>(port))));
  }

  // The spans that the tiled kernels get, and those that the op does not clear.
  AttentionPass rest = pass;
  const bool shares = pass.query_extents.padding || pass.key_extents.padding;
  const bool clears = may_leave_rows(pass, args);
  const auto describe = [&](RaggedSide& side, Port lengths, Tensor& left_over, Tensor& written) {
    ragged.bind(side.lengths, allocate(lengths));
    if (shares)
      ragged.bind(side.left_over, left_over = program.temporary(DType::kInt32, {args->sequences, 2}));
    if (clears) ragged.bind(side.written, written = program.temporary(DType::kInt32, {args->sequences, 2}));
  };
  describe(ragged->queries, kQueryLengths, rest.query_spans, pass.query_spans);
  describe(ragged->keys, kKeyLengths, rest.key_spans, pass.key_spans);
  if (pass.log_sum_exp) {
    const Tensor statistics = program.temporary(DType::kFloat32, tensors[kLogSumExp].shape);
    place(problem.ports[kLogSumExp], statistics);
    ragged.bind(ragged->statistics, statistics);
  }
  const auto move_statistics = [&] {
    Arguments<AttentionParams> written = args;
    written.bind(written->queries.spans, pass.query_spans);
    program.launch({kFile, format("ng::move_statistics<{}>", pass.is_backward()),
                    ceil_div(pass.log_sum_exp.numel(), kRaggedThreads), kRaggedThreads},
                   {written, ragged});
  };

  program.launch({kFile, "ng::lay_out_ragged", form.sequences + 1, kRaggedThreads}, {args, ragged});
  if (pass.is_backward()) move_statistics();
  run(problem);
  if (!pass.is_backward() && pass.log_sum_exp) move_statistics();
  if (!shares) return;
  Arguments<AttentionParams> left_over = args;
  left_over.bind(left_over->queries.spans, rest.query_spans);
  left_over.bind(left_over->keys.spans, rest.key_spans);
  attention_cuda(program, rest, left_over);
}

}  // namespace

bool has_blind_queries(const AttentionPass& pass) {
  const int64_t beyond = pass.window.bottom_right ? pass.window.right : pass.window.left;
  return beyond >= 0 && beyond < pass.query.size(1) - pass.key.size(1);
}

Problem problem_of(const AttentionPass& pass, const Form& form) {
  Problem problem{.left = form.window.left,
                  .right = form.window.right,
                  .bottom_right = form.window.bottom_right,
                  .scale = pass.scale,
                  .dropout = pass.dropout};
  auto& ports = problem.ports;
  const std::array<Tensor, kOffsets> tensors = row_tensors(pass, form);
  for (int port = 0; port < kOffsets; ++port) {
    Tensor tensor = tensors[port];
    if (!tensor) continue;
    if (form.ragged) {
      tensor.shape[0] = form.sequences;
      tensor.shape[1] = is_of_keys(port) ? form.keys : form.queries;
      tensor.strides[0] = tensor.size(1) * tensor.stride(1);  // The offsets take its place.
      ports[offsets_of(static_cast<Port>(port))] =
          stand_in(pass, DType::kInt64, {form.sequences + 1, 1, 1, 1});
    }
    ports[port] = tensor.transposed(1, 2);
  }
  if (form.ragged) {
    ports[kQueryLengths] = ports[kKeyLengths] = stand_in(pass, DType::kInt32, {form.sequences, 1, 1, 1});
  }

  const int64_t heads = pass.query.size(2);
  if (pass.bias) ports[kBias] = stand_in(pass, pass.bias.dtype, distinct_bias(pass).shape);
  if (pass.gradients.bias) ports[kGradBias] = ports[kBias];
  if (pass.alibi) ports[kSlopes] = stand_in(pass, DType::kFloat32, {1, heads, 1, 1});
  if (pass.dropout != 0) ports[kSeed] = ports[kCounter] = stand_in(pass, DType::kInt64, {1, 1, 1, 1});
  if (pass.is_backward()) {
    problem.deterministic = pass.deterministic;
    problem.query_rows = form.query_rows;
    problem.key_rows = form.key_rows;
  } else if (pass.has_sink) {  // Backward finds the sink's share in log_sum_exp.
    ports[kSinks] = stand_in(pass, DType::kFloat32, {1, heads, 1, 1});
  }
  return problem;
}

void plan(Program& program, AttentionPass& pass, const Arguments<AttentionParams>& args, const Form& form,
          const std::function<void(const Problem&)>& run) {
  Problem problem = problem_of(pass, form);
  auto& ports = problem.ports;
  if (needs_dense_query(pass, form)) place(ports[kQuery], dense(program, pass.query));
  if (ports[kBias]) place(ports[kBias], dense(program, distinct_bias(pass)));
  if (ports[kGradBias]) place(ports[kGradBias], program.temporary(pass.bias.dtype, pass.bias.shape));
  if (ports[kSlopes]) place(ports[kSlopes], dense(program, pass.alibi_slopes));
  if (ports[kSinks]) place(ports[kSinks], dense(program, pass.sink_logits));
  if (ports[kSeed]) {
    place(ports[kSeed], pass.random_state.slice(0, 0, 1));
    place(ports[kCounter], pass.random_state.slice(0, 1, 1));
  }
  form.ragged ? plan_ragged(program, pass, args, form, problem, run) : run(problem);
  if (ports[kGradBias]) copy(program, ports[kGradBias], pass.gradients.bias);
}

}  // namespace ng::ops::cudnn
