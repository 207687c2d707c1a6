#include <algorithm>
#include <array>

#include "ops/fft_conv/product_backends.h"

namespace ng::ops {
namespace {

constexpr int kMostThreadsLog = 9;
// On a multiprocessor. More would not have the registers to keep their spectra in.
constexpr int kResidentThreads = 256;

// How a kernel shares out a multiprocessor.
struct Shape {
  int team;
  int threads;
  bool in_parts;
  int64_t shared_memory;
  int64_t blocks;
};

Shape shape_of(const Target& target, int log_size, DType dtype, bool has_gradient) {
  const auto real_bytes = static_cast<int>(size_of(accumulator_of(dtype)));
  const int radix = 1 << fft_radix_log(log_size, real_bytes);
  const int team = (1 << log_size) / radix;
  const int threads = std::max(team, 32);
  const int64_t stash = has_gradient ? int64_t{2} * threads * radix * real_bytes : 0;
  const int64_t one_part = int64_t{threads} * (radix + 1) * real_bytes;
  const bool in_parts = stash + 2 * one_part > target.shared_memory;
  const int64_t shared_memory = stash + one_part * (in_parts ? 1 : 2);
  const int64_t by_memory = target.blocks_that_fit(shared_memory);
  const int64_t by_registers = kResidentThreads / threads;
  return {team, threads, in_parts, shared_memory, std::max<int64_t>(std::min(by_memory, by_registers), 1)};
}

const char* name_of(WindowForm form) {
  constexpr std::array kNames{"kLowerHalf", "kWhole", "kStrided", "kFolded", "kJoined"};
  return kNames.at(static_cast<size_t>(form));
}

}  // namespace

int most_kernel_log(const Target& target, DType dtype) {
  const int most = kMostThreadsLog + (dtype == DType::kFloat64 ? 4 : 5);
  return !target.cuda || shape_of(target, most, dtype, true).shared_memory <= target.shared_memory ? most
                                                                                                   : most - 1;
}

void multiply_in_kernel(Program& program, const Product& product) {
  const Shape shape = shape_of(program.target(), product.windows.log_size, product.input.tensor.dtype,
                               static_cast<bool>(product.grad_filter));
  if (product.output && product.grad_filter && shape.threads == 1 << kMostThreadsLog) {
    // Four spectra of this size do not fit the chip, so each result gets a kernel. The output comes second,
    // since it may overwrite the input.
    Product part = product;
    part.output = {};
    multiply_in_kernel(program, part);
    part = product;
    part.grad_filter = {};
    return multiply_in_kernel(program, part);
  }
  const int64_t teams_per_block = shape.threads / shape.team;
  const int64_t resident = program.target().multiprocessors * shape.blocks;
  const bool early = product.windows.overlaps && program.target().capability >= 90;
  run_in_tasks(program, product, resident * teams_per_block, [&](const Arguments<ProductParams>& args) {
    const std::string kernel = format(
        "ng::multiply_windows<{}, {}, {}, {}, ng::WindowForm::{}, {}, {}, {}, ng::Start::{}>",
        kernel_type(product.input.tensor), kernel_type(product.output ? product.filter.tensor : Tensor{}),
        product.grad_filter ? kernel_type(args->grad_filter.dtype) : kernel_type(Tensor{}), args->log_size,
        name_of(args->form), shape.in_parts, shape.threads, shape.blocks, early ? "kEarly" : "kInTurn");
    program.launch(
        {"ops/fft_conv/product.cu", kernel, std::min(resident, ceil_div(args->tasks(), teams_per_block)),
         shape.threads, shape.shared_memory, early},
        {args});
  });
}

}  // namespace ng::ops
