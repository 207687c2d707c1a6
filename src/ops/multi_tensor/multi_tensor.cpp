#include "ops/multi_tensor/multi_tensor.h"

#include "core/checks.h"
#include "ops/multi_tensor/multi_tensor_backends.h"
#include "ops/multi_tensor/table.h"

namespace ng::ops {
namespace {

constexpr const char* kFile = "ops/multi_tensor/multi_tensor.cu";

template <class Params>
Arguments<Params> with_factor(std::string_view op, const ListScaling& scaling) {
  Check(op, "the scale", scaling.factor_tensor).scalar();
  Check(op, "the flag", scaling.not_finite).scalar(DType::kInt32);
  Arguments<Params> args;
  args->factor.constant = scaling.factor;
  args.bind(args->factor.tensor, scaling.factor_tensor);
  args.bind(args->factor.not_finite, scaling.not_finite);
  return args;
}

struct SumRange {
  int64_t begin = 0;
  int64_t end = 0;
  Tensor norm;
};

void finish_norms(Program& program, const Arguments<ListNormParams>& common,
                  std::span<const SumRange> ranges) {
  for (size_t first = 0; first < ranges.size(); first += kListNormRanges) {
    Arguments<ListNormParams> args = common;
    for (const auto& [begin, end, norm] :
         ranges.subspan(first, std::min<size_t>(kListNormRanges, ranges.size() - first))) {
      auto& range = args->ranges[args->count++];
      range = {static_cast<int>(begin), static_cast<int>(end), nullptr};
      args.bind(range.norm, norm);
    }
    if (program.target().cuda) {
      program.launch({kFile, "ng::finish_norms", args->count, kListNormThreads}, {args});
    } else {
      program.call(args, finish_norms_cpu);
    }
  }
}

}  // namespace

void scale_tensors(Program& program, std::string_view op, const ListScaling& scaling,
                   std::span<const Scaled> inputs, std::span<const Scaled> outputs) {
  require(inputs.size() == outputs.size(), "{}: there are {} inputs and {} outputs. Pass as many of each.",
          op, inputs.size(), outputs.size());
  const auto common = with_factor<ListScaleParams>(op, scaling);
  std::vector<ListRow> rows;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::string input = format("input {}", i);
    const std::string output = format("output {}", i);
    const Dims& shape = inputs[i].values.shape;
    Check(op, input, inputs[i].values).present();
    Check(op, output, outputs[i].values).present().writable();
    rows.push_back({{checked_scaled(op, input, inputs[i], shape)},
                    {checked_scaled(op, output, outputs[i], shape), true}});
  }
  TablePlanner(program, std::move(rows), kListScaleRuns)
      .plan(common, [&](const auto& args, const std::string& types, std::span<const size_t>) {
        if (!program.target().cuda) return program.call(args, scale_tensors_cpu);
        program.launch({kFile, format("ng::scale_tensors<{}>", types), args->table.chunks(), kTableThreads},
                       {args});
      });
}

void norm_tensors(Program& program, std::string_view op, const ListScaling& scaling,
                  std::span<const Tensor> inputs, const Tensor& total, const Tensor& each) {
  Check(op, "the norm", total).scalar();
  Check(op, "the tensors' norms", each).dtype(DType::kFloat32).shape({std::ssize(inputs)}).writable();
  auto finish = with_factor<ListNormParams>(op, scaling);
  std::vector<ListRow> rows;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Check(op, format("input {}", i), inputs[i]).present().wide();
    rows.push_back({{{inputs[i], {}}}});
  }
  TablePlanner planner(program, std::move(rows), kListNormRuns);
  int64_t chunks = 0;
  for (const Tensor& input : inputs) chunks += planner.chunks_of(input.numel());
  const Tensor sums = program.temporary(DType::kFloat32, {chunks});

  std::vector<SumRange> ranges(inputs.size());
  int64_t next = 0;
  planner.plan(with_factor<ListSquaresParams>(op, scaling), [&](auto& args, const std::string& types,
                                                                std::span<const size_t> numbers) {
    args.bind(args->sums, sums.slice(0, next, args->table.chunks()));
    for (const size_t number : numbers) {
      ranges[number].begin = next;
      ranges[number].end = next += planner.chunks_of(inputs[number].numel());
    }
    if (!program.target().cuda) return program.call(args, sum_squares_cpu);
    program.launch({kFile, format("ng::sum_squares<{}>", types), args->table.chunks(), kTableThreads},
                   {args});
  });
  if (!each) ranges.clear();
  for (int64_t i = 0; i < std::ssize(ranges); ++i) ranges[i].norm = each.slice(0, i, 1);
  if (total) ranges.push_back({0, chunks, total});
  finish.bind(finish->sums, sums);
  finish_norms(program, finish, ranges);
}

}  // namespace ng::ops
