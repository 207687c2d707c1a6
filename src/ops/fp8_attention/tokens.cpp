#include "ops/fp8_attention/tokens.h"

#include <algorithm>
#include <limits>

#include "ops/attention/heads.h"
#include "ops/copy/copy.h"
#include "ops/fp8_attention/tokens_params.h"
#include "runtime/cpu/convert.h"

namespace ng::ops {
namespace {

constexpr const char* kFile = "ops/fp8_attention/tokens.cu";

void tokens_cpu(const TokensParams& p, const Run& run) {
  float* values = run.values[0];
  if (p.real_rows != nullptr && p.real_rows[run.row] == 0) return void(std::fill_n(values, run.count, 0.0F));
  for (int64_t done = 0; done < run.count;) {
    const int64_t col = run.col + done;
    const int64_t count = std::min(run.count - done, p.head_size - col % p.head_size);
    cpu::load(p.heads.first, 0, p.row_offset(run.row) + p.col_offset(col), count, values + done);
    done += count;
  }
  if (p.factor == nullptr) return;
  for (int64_t i = 0; i < run.count; ++i) values[i] *= *p.factor;
}

void mark_real_rows_cpu(const RealRowsParams& p) {
  for (int64_t index = 0; index < p.count; ++index) p.mark(index);
}

Dims matrix_shape(const Tensor& heads) {
  return {heads.size(0) * heads.size(1), heads.size(2) * heads.size(3)};
}

}  // namespace

Producer tokens(Program& program, const Tensor& heads, DType dtype, const TokensOptions& options) {
  const Dims shape = matrix_shape(heads);
  require(shape[0] <= std::numeric_limits<int>::max(),
          "FP8 attention: a tensor has {} tokens, and the limit is 2^31 - 1. Split the batch.", shape[0]);
  const Tensor x = heads.has_contiguous_rows() ? heads : dense(program, heads);
  Arguments<TokensParams> args;
  args->length = Divisor::of(shape[0] == 0 ? 0 : x.size(1));
  args->head_size = x.cols();
  bind_heads(args, args->heads, x);
  args.bind(args->real_rows, options.real_rows);
  args.bind(args->factor, options.factor);
  Producer producer{
      .rows = shape[0],
      .cols = shape[1],
      .dtype = dtype,
      .file = kFile,
      .template_prefix = format("ng::Tokens<{}, {}", kernel_type(x), static_cast<bool>(options.real_rows)),
      .aligned = x.cols() % 8 == 0 && x.row_alignment() >= std::min(kVectorBytes, 8 * size_of(x.dtype))};
  producer.bind(args, tokens_cpu);
  return producer;
}

void write_tokens(Program& program, const Tensor& heads, const std::function<void(const Tensor&)>& write) {
  if (const auto matrix = heads.try_view(matrix_shape(heads))) return write(*matrix);
  const Tensor matrix = program.temporary(heads.dtype, matrix_shape(heads));
  write(matrix);
  copy(program, matrix.view(heads.shape), heads);
}

Tensor RealRows::of(SideOf side) {
  const bool queries = side == SideOf::kQueries;
  const Tensor page_table = queries ? Tensor{} : pass_.page_table;
  Tensor& flags = flags_[queries ? 0 : 1];
  if (flags || !(page_table || (queries ? pass_.query_extents : pass_.key_extents))) return flags;
  if (!flags_[0] && !flags_[1]) find_spans(program_, pass_);

  const Tensor& heads = queries ? pass_.query : pass_.key;
  flags = program_.zeros(DType::kUInt8, {heads.size(0), heads.size(1)});
  Arguments<RealRowsParams> args;
  bind_side(args, args->side, pass_, side);
  args->sequences = pass_.sequences();
  args->count = (args->side.packed ? 1 : args->sequences) * args->side.rows;
  args.bind(args->page_table, dense(program_, page_table));
  args->page_size = heads.size(1);
  args->pages = heads.size(0);
  args.bind(args->flags, flags);
  if (program_.target().cuda) {
    program_.launch({kFile, "ng::mark_real_rows", ceil_div(args->count, kSpanThreads), kSpanThreads}, {args});
  } else {
    program_.call(args, mark_real_rows_cpu);
  }
  return flags;
}

}  // namespace ng::ops
