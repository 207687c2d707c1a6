#include "ops/conv/sequences.h"

#include <string>

#include "core/checks.h"
#include "ops/conv/offsets.h"
#include "ops/conv/sequences_params.h"

namespace ng::ops {

void check_packing(std::string_view op, const Tensor& x, const Tensor& seq_idx, const Tensor& cu_seqlens) {
  require(!seq_idx || !cu_seqlens, "{}: seq_idx and cu_seqlens are both given. Pass one of them.", op);
  Check(op, "seq_idx", seq_idx).integer().shape({x.size(0), x.size(2)});
  if (!cu_seqlens) return;
  check_offsets(op, cu_seqlens);
  require(x.size(0) == 1,
          "{}: cu_seqlens is given, but x has shape {}. Put all the tokens in a batch of 1, or pass seq_idx.",
          op, x.shape);
}

Sequences number_sequences(Program& program, std::string_view op, const Tensor& x, const Tensor& seq_idx,
                           const Tensor& cu_seqlens) {
  if (!seq_idx && !cu_seqlens) return {};
  Arguments<SequenceParams> args;
  args->batch = x.size(0);
  args->length = x.size(2);
  args->numbers_stride = round_up(args->length, kVectorBytes / 4);
  Tensor refused;
  if (cu_seqlens) {
    refused = program.temporary(DType::kInt32, {1});
  } else if (seq_idx.dtype == DType::kInt64) {
    refused = program.zeros(DType::kInt32, {1});
  }
  args.bind(args->refused, refused);
  const Tensor numbers = program.temporary(DType::kInt32, {args->batch, args->numbers_stride});
  args.bind(args->numbers, numbers);
  if (seq_idx) {
    args.bind(args->ids, seq_idx);
    args->ids_are_int32 = seq_idx.dtype == DType::kInt32;
    args->ids_batch_stride = seq_idx.stride(0);
    args->ids_time_stride = seq_idx.stride(1);
  } else {
    bind_offsets(args, args->offsets, cu_seqlens, args->length, args->length);
  }
  if (program.target().cuda) {
    program.launch({"ops/conv/sequences.cu", "ng::number_sequences",
                    ceil_div(args->batch * args->length, kSequenceThreads), kSequenceThreads},
                   {args});
    return {numbers, refused};
  }
  program.call(args, [op = std::string(op)](const SequenceParams& p) {
    if (p.ids == nullptr) longest_sequence(op, p.offsets);
    for (int64_t batch = 0; batch < p.batch; ++batch) {
      for (int64_t time = 0; time < p.length; ++time) {
        const int64_t id = p.ids == nullptr ? 0 : sequence_id(p, batch, time);
        require(id <= kLargestSequenceId, "{}: seq_idx[{}, {}] is {}. Number the sequences below 2^31.", op,
                batch, time, id);
        p.numbers[batch * p.numbers_stride + time] = sequence_number(p, batch, time);
      }
    }
  });
  return {numbers, refused};
}

}  // namespace ng::ops
