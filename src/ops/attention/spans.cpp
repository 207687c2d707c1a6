#include "ops/attention/spans.h"

#include <algorithm>
#include <cstring>

#include "ops/attention/spans_params.h"
#include "ops/copy/copy.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

constexpr const char* kFile = "ops/attention/spans.cu";

void find_on_cpu(const SpanSource& source, int64_t sequences) {
  int32_t reach = 0;
  for (int64_t sequence = 0; source.blocks > 0 && sequence < sequences; ++sequence) {
    if (source.lengths != nullptr || source.cumulative != nullptr) {
      if (source.starts != nullptr) reach = std::max(reach, source.starts[sequence]);
      source.spans[sequence] = source.from_lengths(sequence, reach);
      continue;
    }
    const uint8_t* padding = source.padding + sequence * source.rows;
    auto end = static_cast<int32_t>(source.rows);
    while (end > 0 && padding[end - 1] != 0) --end;
    const auto first = static_cast<int32_t>(std::find(padding, padding + end, 0) - padding);
    source.spans[sequence] = span_between(first, end);
  }
}

void find_spans_cpu(const FindSpansParams& p) {
  find_on_cpu(p.queries, p.sequences);
  find_on_cpu(p.keys, p.sequences);
}

void clear_padding_cpu(const ClearParams& p) {
  for (const Cleared& tensor : p.tensors) {
    cpu::parallel_rows(tensor.rows, tensor.heads * tensor.head_bytes, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (!tensor.is_outside(p.sequences, row)) continue;
        for (int64_t head = 0; head < tensor.heads; ++head) {
          std::memset(tensor.address(row) + head * tensor.head_stride, 0, tensor.head_bytes);
        }
      }
    });
  }
}

// No sequence may be longer than the mask and the bias along `axis`.
int64_t most_length(const AttentionPass& pass, int axis, int64_t rows) {
  for (const Tensor* scores : {&pass.hidden, &pass.bias}) {
    if (*scores && scores->size(axis) != 1) rows = std::min(rows, scores->size(axis));
  }
  return rows;
}

}  // namespace

void find_spans(Program& program, AttentionPass& pass) {
  const int64_t sequences = pass.sequences();
  Arguments<FindSpansParams> args;
  args->sequences = sequences;
  const auto describe = [&](SpanSource& source, Extents& extents, int axis, int64_t rows) -> Tensor {
    for (Tensor* tensor : {&extents.lengths, &extents.cumulative, &extents.padding, &extents.starts}) {
      if (!tensor->is_contiguous()) *tensor = dense(program, *tensor);
    }
    const int64_t most = most_length(pass, axis, rows);
    if (!extents || (extents.lengths && !extents.starts && most == rows)) return {};
    source = {.rows = rows,
              .most = most,
              .blocks = extents.padding ? sequences : ceil_div(sequences, kSpanThreads)};
    Tensor spans = program.temporary(DType::kInt32, {sequences, 2});
    args.bind(source.lengths, extents.lengths);
    args.bind(source.cumulative, extents.cumulative);
    args.bind(source.padding, extents.padding);
    args.bind(source.starts, extents.starts);
    args.bind(source.spans, spans);
    return spans;
  };
  pass.query_spans = describe(args->queries, pass.query_extents, 2, pass.query.size(1));
  pass.key_spans = describe(args->keys, pass.key_extents, 3, pass.key_rows());
  const int64_t blocks = args->queries.blocks + args->keys.blocks;
  if (blocks == 0) return;
  if (!program.target().cuda) return program.call(args, find_spans_cpu);
  program.launch({kFile, "ng::find_spans", blocks, kSpanThreads}, {args});
}

void clear_padding(Program& program, const AttentionPass& pass) {
  Arguments<ClearParams> args;
  args->sequences = pass.sequences();
  int count = 0;
  int64_t blocks = 0;
  bool has_vectors = true;
  const auto add = [&](const Tensor& tensor, SideOf of) {
    const bool has_spans =
        of == SideOf::kQueries ? pass.query_extents || pass.query_spans : pass.key_extents || pass.key_spans;
    if (!has_spans || tensor.numel() == 0) return;
    const int64_t size = size_of(tensor.dtype);
    Cleared& cleared = args->tensors[count++];
    cleared = {.rows = tensor.size(0) * tensor.size(1),
               .heads = tensor.size(2),
               .head_bytes = tensor.cols() * size,
               .batch_stride = tensor.stride(0) * size,
               .row_stride = tensor.stride(1) * size,
               .head_stride = tensor.stride(2) * size};
    bind_side(args, cleared.side, pass, of);
    args.bind(cleared.data, tensor);
    blocks += ceil_div(cleared.rows, kClearedRowsPerBlock);
    has_vectors &= tensor.has_aligned_rows() && cleared.head_bytes % kVectorBytes == 0;
  };
  if (pass.is_backward()) {
    add(pass.gradients.query, SideOf::kQueries);
    add(pass.gradients.key, SideOf::kKeys);
    add(pass.gradients.value, SideOf::kKeys);
  } else {
    add(pass.out, SideOf::kQueries);
  }
  if (count == 0) return;
  if (!program.target().cuda) return program.call(args, clear_padding_cpu);
  program.launch({kFile, format("ng::clear_padding<{}>", has_vectors ? 8 : 1), blocks, kSpanThreads}, {args});
}

}  // namespace ng::ops
