#include "ops/fft_conv/product.h"

#include <algorithm>

#include "ops/fft_conv/product_backends.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

// Fixed, so that a CPU's results do not depend on its threads.
constexpr int64_t kCpuWorkers = 32;

// Into how many tasks to cut each filter's items. Every task transforms the filter again, which costs about
// half an item, and the last wave of tasks may leave workers idle.
int64_t choose_splits(const Product& product, int64_t workers) {
  constexpr int64_t kMostWaves = 8;
  const auto time = [&](int64_t splits) {
    return ceil_div(product.filters() * splits, workers) * (2 * ceil_div(product.items(), splits) + 1);
  };
  int64_t best = 1;
  for (int64_t waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t splits = std::clamp<int64_t>(waves * workers / product.filters(), 1, product.items());
    if (time(splits) * 10 < time(best) * 9) best = splits;
  }
  return best;
}

void sum_splits(Program& program, const Product& product, const Tensor& shares) {
  Arguments<ProductParams> args = product_arguments(product);
  args->splits = Divisor::of(shares.size(0));
  Arguments<ScratchParams> scratch;
  scratch.bind(scratch->data, shares);
  const int64_t elements = product.grad_filter.tensor.numel();
  if (program.target().cuda) {
    return program.launch(
        {"ops/fft_conv/split_sum.cu", format("ng::sum_splits<{}>", kernel_type(product.grad_filter.tensor)),
         ceil_div(elements, kSplitSumThreads), kSplitSumThreads},
        {args, scratch});
  }
  program.add({args, scratch}, [elements](void** arguments, Stream) {
    const auto& p = *static_cast<const ProductParams*>(arguments[0]);
    const void* data = static_cast<const ScratchParams*>(arguments[1])->data;
    if (p.items() == 0) return;
    dispatch_real(p.grad_filter.dtype, [&]<class T>(T) {
      cpu::parallel_rows(elements, p.splits.value, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) sum_splits_at<T>(p, static_cast<const Real<T>*>(data), i);
      });
    });
  });
}

}  // namespace

Arguments<ProductParams> product_arguments(const Product& product) {
  const Windows& windows = product.windows;
  const Tensor& input = product.input.tensor;
  Arguments<ProductParams> args;
  args->form = windows.form;
  args->log_size = windows.log_size;
  args->log_pitch = windows.log_pitch;
  args->filters = static_cast<int>(product.filters());
  args->outer_items = static_cast<int>(input.size(2));
  args->inner_filters = Divisor::of(input.size(1));
  args->inner_items = Divisor::of(input.size(3));
  args->chunks = Divisor::of(windows.chunks);
  args->splits = Divisor::of(1);
  args->hop = windows.hop;
  args.bind(args->segments, windows.segments);
  args.bind(args->segment_count, windows.segment_count);
  args->correlate = product.correlate;
  args->accumulate = product.accumulate;
  args->prefetch = product.prefetch;
  bind_operand(args, args->filter, product.filter);
  bind_operand(args, args->input, product.input);
  bind_operand(args, args->output, product.output);
  bind_operand(args, args->partner, product.partner);
  bind_operand(args, args->grad_filter, product.grad_filter);
  bind_operand(args, args->output_remainder, product.output_remainder);
  bind_operand(args, args->gradient_remainder, product.gradient_remainder);
  return args;
}

void run_in_tasks(Program& program, const Product& product, int64_t workers,
                  const std::function<void(const Arguments<ProductParams>&)>& run) {
  const int64_t splits = choose_splits(product, workers);
  Product split = product;
  Tensor shares;
  if (splits > 1 && product.grad_filter) {
    const Tensor& sum = product.grad_filter.tensor;
    shares = program.temporary(accumulator_of(sum.dtype),
                               {splits, sum.size(0), sum.size(1), 1, sum.size(4), sum.size(5)});
    split.grad_filter.tensor = shares.transposed(0, 1).transposed(1, 2);
    split.accumulate = false;
  }
  Arguments<ProductParams> args = product_arguments(split);
  args->splits = Divisor::of(splits);
  run(args);
  if (shares) sum_splits(program, product, shares);
}

void multiply(Program& program, const Product& product) {
  if (!product.output && !product.grad_filter) return;
  if (!program.target().cuda) {
    return run_in_tasks(program, product, kCpuWorkers,
                        [&](const auto& args) { program.call(args, multiply_cpu); });
  }
  if (product.windows.log_size <= most_kernel_log(program.target(), product.input.tensor.dtype)) {
    multiply_in_kernel(program, product);
  } else {
    multiply_in_passes(program, product);
  }
}

}  // namespace ng::ops
