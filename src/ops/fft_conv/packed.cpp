#include "ops/fft_conv/packed.h"

#include <algorithm>
#include <ranges>
#include <string>
#include <vector>

#include "core/checks.h"
#include "ops/conv/filter.h"
#include "ops/conv/offsets.h"
#include "ops/copy/copy.h"
#include "ops/fft_conv/packed_params.h"
#include "ops/fft_conv/windows.h"

namespace ng::ops {
namespace {

constexpr const char* kFile = "ops/fft_conv/packed.cu";
constexpr int64_t kSegmentWords = sizeof(Segment) / sizeof(int64_t);

void check(std::string_view op, const PackedFftConv& problem) {
  const Tensor& x = problem.x;
  Check(op, "x", x).present().real();
  require(
      x.rank() == 2 || (x.rank() == 3 && x.size(0) == 1),
      "{}: x has shape {}. Pass [channels, tokens] or [1, channels, tokens], with the sequences end to end.",
      op, x.shape);
  check_filter(op, "weight", problem.weight, x, x.size(-2));
  check_offsets(op, problem.offsets);
  require(problem.most_length.value_or(0) >= 0,
          "{}: max_seqlen is {}. Pass the length of the longest sequence, or more.", op,
          problem.most_length.value_or(0));
}

// One for each bucket, from the shortest sequences on. Buckets end at powers of two, and half way between
// them where windows can be joined. Once chunks are cheaper, the last takes all the rest.
std::vector<Tiling> choose_tilings(const Target& target, const PackedFftConv& problem) {
  const int64_t tokens = std::max<int64_t>(problem.x.cols(), 1);
  const int64_t longest = std::clamp<int64_t>(problem.most_length.value_or(tokens), 1, tokens);
  const auto tiling_for = [&](int64_t length) {
    return choose_tiling({length, std::min(length, problem.weight.cols())}, {}, tokens / length,
                         most_kernel_log(target, problem.x.dtype));
  };
  std::vector<Tiling> tilings;
  for (int64_t length = int64_t{1} << kLeastFftLog; length < longest; length *= 2) {
    const Tiling tiling = tiling_for(length);
    if (tiling.chunked) break;
    tilings.push_back(tiling);
    if (const int64_t half_way = length + length / 2; half_way < longest) {
      if (const Tiling joined = tiling_for(half_way); joined.windows.form == WindowForm::kJoined)
        tilings.push_back(joined);
    }
  }
  tilings.push_back(tiling_for(longest));
  tilings.back().windows.chunks = 1;  // Each is a segment.
  return tilings;
}

void fill_buckets_cpu(std::string_view op, const BucketParams& p) {
  longest_sequence(op, p.offsets);
  for (int index = 0; index < p.bucket_count; ++index) {
    const Bucket& bucket = p.buckets[index];
    int listed = 0;
    for (int64_t i = 0; i < p.offsets.sequences; ++i) {
      const int64_t length = p.offsets[i + 1] - p.offsets[i];
      const int count = bucket.segments_in(length);
      bucket.list(listed, count, p.offsets[i], length);
      listed += count;
    }
    p.counts[index] = listed;
  }
}

// Gives each tiling a list of segments, with room for the most that it can have. Returns the flag that says
// whether the offsets were refused.
Tensor fill_buckets(Program& program, std::string_view op, const PackedFftConv& problem,
                    std::vector<Tiling>& tilings) {
  const int64_t tokens = problem.x.cols();
  const Tensor counts = program.temporary(DType::kInt32, {std::ssize(tilings)});
  Tensor refused = program.temporary(DType::kInt32, {1});
  Arguments<BucketParams> args;
  bind_offsets(args, args->offsets, problem.offsets, tokens, problem.most_length.value_or(tokens));
  args.bind(args->counts, counts);
  args.bind(args->refused, refused);
  ensure(tilings.size() <= kMostBuckets, "there is a bucket for each size of window");
  int64_t shortest = 1;
  for (Tiling& tiling : tilings) {
    Windows& windows = tiling.windows;
    const int64_t sequences = std::min(args->offsets.sequences, tokens / shortest);
    const int64_t room = sequences + (tiling.chunked ? tokens / windows.hop : 0);
    windows.segments = program.temporary(DType::kInt64, {room, kSegmentWords});
    windows.segment_count = counts.select(0, args->bucket_count);
    Bucket& bucket = args->buckets[args->bucket_count++];
    bucket = {shortest, tiling.rows.length, windows.hop};
    args.bind(bucket.segments, windows.segments);
    shortest = tiling.rows.length + 1;
  }
  if (program.target().cuda) {
    program.launch({kFile, format("ng::fill_buckets<{}>", kBucketThreads), 1, kBucketThreads}, {args});
  } else {
    program.call(args, [op = std::string(op)](const BucketParams& p) { fill_buckets_cpu(op, p); });
  }
  return refused;
}

// Gives the operands their six axes. Every segment is an outer item, and finds its own place along the rows.
ConvOperands arranged(const ConvOperands& operands, const Tiling& tiling) {
  const int64_t groups = operands.weight.size(0);
  const auto signal = [&](Tensor tensor) {
    if (!tensor) return tensor;
    tensor = tensor.view({1, groups, 1, tensor.size(-2) / groups, tensor.cols(), 1});
    tensor.shape[2] = tiling.windows.segments.size(0);
    tensor.strides[2] = 0;
    return tensor;
  };
  const auto filter = [&](const Tensor& tensor) {
    return tensor ? tensor.slice(1, 0, tiling.rows.taps).view({1, groups, 1, 1, tiling.rows.taps, 1})
                  : tensor;
  };
  return {signal(operands.x),      filter(operands.weight), signal(operands.y),
          signal(operands.grad_y), signal(operands.grad_x), filter(operands.grad_weight)};
}

void plan(Program& program, std::string_view op, const PackedFftConv& problem, const ConvOperands& given) {
  std::vector<Tiling> tilings = choose_tilings(program.target(), problem);
  const Tensor refused = fill_buckets(program, op, problem, tilings);

  with_contiguous_signals(program, op, given, [&](ConvOperands operands) {
    // The buckets add to the filter's gradient in turn, which must not round in between.
    const DType real = accumulator_of(problem.x.dtype);
    if (given.grad_weight && given.grad_weight.dtype != real)
      operands.grad_weight = program.temporary(real, given.grad_weight.shape);
    // The longest go first, so that most of that gradient is written once and not read.
    bool first = true;
    for (Tiling& tiling : tilings | std::views::reverse) {
      if (tiling.windows.segments.numel() == 0) continue;
      if (const Tensor& sum = operands.grad_weight; sum && first) {
        const int64_t taps = tiling.rows.taps;
        zero_if_none(program, tiling.windows.segment_count, sum.slice(1, 0, taps));
        fill_zero(program, sum.slice(1, taps, sum.cols() - taps));
      }
      // Each bucket fills the multiprocessors that the last wave of the one before leaves idle.
      tiling.windows.overlaps =
          !first && tiling.windows.log_size <= most_kernel_log(program.target(), problem.x.dtype);
      convolve(program, op, tiling, arranged(operands, tiling), !first);
      first = false;
    }
    if (operands.grad_weight && first) fill_zero(program, operands.grad_weight);
    if (operands.grad_weight.buffer != given.grad_weight.buffer)
      copy(program, operands.grad_weight, given.grad_weight);
  });
  for (const Tensor& result : {given.y, given.grad_x, given.grad_weight})
    poison_if_refused(program, refused, result);
}

}  // namespace

void packed_fft_conv(Program& program, std::string_view op, const PackedFftConv& problem, const Tensor& y) {
  check(op, problem);
  Check(op, "y", y).present();
  plan(program, op, problem, {.x = problem.x, .weight = problem.weight, .y = y});
}

void packed_fft_conv_backward(Program& program, std::string_view op, const PackedFftConv& problem,
                              const Tensor& grad_y, const Tensor& grad_x, const Tensor& grad_weight) {
  check(op, problem);
  Check(op, "grad_y", grad_y).present();
  plan(program, op, problem,
       {.x = problem.x,
        .weight = problem.weight,
        .grad_y = grad_y,
        .grad_x = grad_x,
        .grad_weight = grad_weight});
}

}  // namespace ng::ops
