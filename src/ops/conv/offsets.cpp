#include "ops/conv/offsets.h"

#include <algorithm>
#include <limits>
#include <string>

#include "core/checks.h"
#include "ops/conv/signal.h"
#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

void fill_if(Program& program, const Tensor& flag, bool if_set, float value, const Tensor& result) {
  ensure(result.rank() == 2, "one stride leads from row to row");
  Arguments<FillIfParams> args;
  *args = {.if_set = if_set,
           .value = value,
           .rows = result.rows(),
           .cols = result.cols(),
           .row_stride = result.stride(-2),
           .col_stride = result.stride(-1)};
  args.bind(args->flag, flag);
  args.bind(args->data, result);
  program.launch({"ops/conv/offsets.cu", format("ng::fill_if<{}>", kernel_type(result)),
                  std::min<int64_t>(args->rows, program.target().multiprocessors), kFillThreads},
                 {args});
}

}  // namespace

void check_offsets(std::string_view op, const Tensor& offsets) {
  Check(op, "cu_seqlens", offsets).present().rank(1).integer();
  require(offsets.numel() > 0, "{}: cu_seqlens has shape {}. Pass 0, and then the end of each sequence.", op,
          offsets.shape);
}

int64_t longest_sequence(std::string_view op, const Offsets& offsets) {
  require(offsets[0] == 0, "{}: cu_seqlens[0] is {}. Start the offsets at 0.", op, offsets[0]);
  int64_t longest = 0;
  for (int64_t i = 1; i <= offsets.sequences; ++i) {
    require(offsets[i] >= offsets[i - 1], "{}: cu_seqlens[{}] is {}, after {}. Pass offsets that never fall.",
            op, i, offsets[i], offsets[i - 1]);
    require(offsets[i] <= offsets.tokens,
            "{}: cu_seqlens[{}] is {}, but x has {} tokens. Pass offsets that lie within it.", op, i,
            offsets[i], offsets.tokens);
    longest = std::max(longest, offsets[i] - offsets[i - 1]);
  }
  require(
      offsets[offsets.sequences] == offsets.tokens,
      "{}: cu_seqlens ends at {}, but x has {} tokens. End it there: padding can be a sequence of its own.",
      op, offsets[offsets.sequences], offsets.tokens);
  require(longest <= offsets.most_length,
          "{}: max_seqlen is {}, but a sequence has {} tokens. Pass that or more.", op, offsets.most_length,
          longest);
  return longest;
}

void measure_sequences(Program& program, std::string_view op, const Tensor& offsets, int64_t tokens,
                       int64_t most_length, const Tensor& longest) {
  check_offsets(op, offsets);
  ensure(!program.target().cuda, "offsets are measured on the host");
  struct Params {
    Offsets offsets;
    int64_t* longest;
  };
  Arguments<Params> args;
  bind_offsets(args, args->offsets, offsets, tokens, most_length);
  args.bind(args->longest, longest);
  program.call(args,
               [op = std::string(op)](const Params& p) { *p.longest = longest_sequence(op, p.offsets); });
}

void poison_if_refused(Program& program, const Tensor& refused, const Tensor& result) {
  if (!refused || !result || !program.target().cuda) return;
  for (const Tensor& matrix : matrices_of(result))
    fill_if(program, refused, true, std::numeric_limits<float>::quiet_NaN(), matrix);
}

void zero_if_none(Program& program, const Tensor& count, const Tensor& result) {
  program.target().cuda ? fill_if(program, count, false, 0, result) : fill_zero(program, result);
}

}  // namespace ng::ops
