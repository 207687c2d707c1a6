#include "ops/attention/per_head.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "ops/attention/per_head_params.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

constexpr const char* kFile = "ops/attention/per_head.cu";

float max_logit_cpu(const AttentionParams& p, int64_t head, int64_t rows) {
  float largest = -std::numeric_limits<float>::infinity();
  for (int64_t i = 0; i < rows; ++i) {
    const QueryRow query(p, head, i);
    if (query.is_real) largest = std::max(largest, largest_score(p, query));
  }
  return largest;
}

float sink_gradient_cpu(const AttentionParams& p, int64_t head, int64_t rows) {
  std::vector<float> out(p.value_size);
  std::vector<float> grad_out(p.value_size);
  double sum = 0;
  for (int64_t i = 0; i < rows; ++i) {
    const QueryRow query(p, head, i);
    if (!query.is_real) continue;
    const auto load = [&](const HeadsRef& from, std::vector<float>& to) {
      cpu::load(from.first.data, from.first.dtype, from.offset(query.batch, head, query.row), p.value_size,
                to.data());
    };
    load(p.out, out);
    load(p.grad_out, grad_out);
    sum += sink_term(p, head, query, std::inner_product(out.begin(), out.end(), grad_out.begin(), 0.0F));
  }
  return static_cast<float>(sum);
}

// `reducer` is the CUDA twin of `on_cpu`.
void reduce(Program& program, const Arguments<AttentionParams>& args, const Tensor& result,
            float (*on_cpu)(const AttentionParams&, int64_t head, int64_t rows), const std::string& reducer) {
  const int64_t heads = args->query_heads;
  const int64_t rows = (args->queries.packed ? 1 : args->sequences) * args->queries.rows;
  Arguments<HeadReduction> reduction;
  *reduction = {.rows = rows,
                .chunks = ceil_div(rows, kRowsPerChunk),
                .result_stride = result.stride(0),
                .dtype = result.dtype};
  reduction.bind(reduction->result, result);
  if (!program.target().cuda) {
    return program.add({args, reduction}, [on_cpu](void** arguments, Stream) {
      const auto& p = *static_cast<const AttentionParams*>(arguments[0]);
      const auto& to = *static_cast<const HeadReduction*>(arguments[1]);
      cpu::parallel_for(p.query_heads, [&](int64_t head) {
        const float value = on_cpu(p, head, to.rows);
        cpu::store(to.result, to.dtype, head * to.result_stride, 1, &value);
      });
    });
  }
  reduction.bind(reduction->partials, program.temporary(DType::kFloat32, {heads, reduction->chunks}));
  program.launch({kFile, format("ng::reduce_rows<{}>", reducer), heads * reduction->chunks, kPerHeadThreads},
                 {args, reduction});
  program.launch({kFile, format("ng::reduce_chunks<{}::Op>", reducer), heads, kPerHeadThreads}, {reduction});
}

}  // namespace

Tensor default_alibi_slopes(Program& program, int64_t heads) {
  Tensor slopes = program.temporary(DType::kFloat32, {heads});
  Arguments<SlopesParams> args;
  args->heads = heads;
  args.bind(args->slopes, slopes);
  if (program.target().cuda) {
    program.launch({kFile, "ng::alibi_slopes", ceil_div(heads, kPerHeadThreads), kPerHeadThreads}, {args});
  } else {
    program.call(args, [](const SlopesParams& p) {
      for (int64_t head = 0; head < p.heads; ++head) p.slopes[head] = alibi_slope(head, p.heads);
    });
  }
  return slopes;
}

void reduce_max_logit(Program& program, const Arguments<AttentionParams>& args, const Tensor& max_logit) {
  reduce(program, args, max_logit, max_logit_cpu, "ng::MaxLogit");
}

void reduce_sink_gradient(Program& program, const AttentionPass& pass,
                          const Arguments<AttentionParams>& args) {
  const int64_t width = kVectorBytes / size_of(pass.out.dtype);
  const bool has_vectors =
      pass.out.has_aligned_rows() && pass.grad_out.has_aligned_rows() && pass.out.cols() % width == 0;
  reduce(program, args, pass.gradients.sink_logits, sink_gradient_cpu,
         format("ng::SinkGradient<{}, {}>", kernel_type(pass.out), has_vectors ? width : 1));
}

}  // namespace ng::ops
