#include <algorithm>

#include "ops/fft_conv/product_backends.h"

namespace ng::ops {
namespace {

constexpr int64_t kRegistersPerMultiprocessor = 65536;
constexpr int64_t kReservedSharedMemory = 1024;  // By the driver, for each block.
constexpr int kMostThreadsLog = 9;

// How a kernel shares out a multiprocessor.
struct Shape {
  int team;
  int threads;
  int64_t spectrum_bytes;  // Of the block's teams together.
  int64_t exchange_bytes;  // For one part of it.
  int stashes = 0;
  bool in_parts = false;
  int64_t blocks = 1;

  Shape(int log_size, DType dtype) {
    const auto real_bytes = static_cast<int>(size_of(accumulator_of(dtype)));
    const int radix = 1 << fft_radix_log(log_size, real_bytes);
    team = (1 << log_size) / radix;
    threads = std::max(team, 32);
    spectrum_bytes = int64_t{2} * threads * radix * real_bytes;
    exchange_bytes = int64_t{threads} * (radix + 1) * real_bytes;
  }

  int64_t shared_memory() const { return stashes * spectrum_bytes + exchange_bytes * (in_parts ? 1 : 2); }
};

Shape choose_shape(const Target& target, const Product& product) {
  Shape shape(product.windows.log_size, product.input.tensor.dtype);
  const int spectra = (product.output ? 1 : 0) + (product.grad_filter ? 1 : 0);
  const int registers = product.grad_filter ? 255 : 128;
  shape.stashes = spectra;
  shape.in_parts = !product.grad_filter;
  if (shape.shared_memory() > target.shared_memory) shape.in_parts = true;
  while (shape.shared_memory() > target.shared_memory) --shape.stashes;
  shape.blocks = std::clamp<int64_t>(
      kRegistersPerMultiprocessor / (int64_t{registers} * shape.threads), 1,
      (target.shared_memory + kReservedSharedMemory) / (shape.shared_memory() + kReservedSharedMemory));
  return shape;
}

const char* form_of(const Product& product) {
  const auto is_contiguous = [](const Windowed& signal) { return !signal || signal.tensor.stride(4) == 1; };
  if (product.windows.log_pitch > 0 || !is_contiguous(product.input) || !is_contiguous(product.output) ||
      !is_contiguous(product.partner)) {
    return "kStrided";
  }
  return product.windows.lower_half ? "kLowerHalf" : "kWhole";
}

}  // namespace

int most_kernel_log(const Target& target, DType dtype) {
  const int most = kMostThreadsLog + (dtype == DType::kFloat64 ? 4 : 5);
  const Shape shape(most, dtype);
  return shape.spectrum_bytes + shape.exchange_bytes <= target.shared_memory ? most : most - 1;
}

void multiply_in_kernel(Program& program, const Product& product) {
  const Shape shape = choose_shape(program.target(), product);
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
  run_in_tasks(program, product, resident * teams_per_block, [&](const Arguments<ProductParams>& args) {
    const std::string kernel = format(
        "ng::multiply_windows<{}, {}, {}, {}, ng::WindowForm::{}, {}, {}, {}, {}>",
        kernel_type(product.input.tensor), kernel_type(product.output ? product.filter.tensor : Tensor{}),
        product.grad_filter ? kernel_type(args->grad_filter.dtype) : kernel_type(Tensor{}), args->log_size,
        form_of(product), shape.stashes, shape.in_parts, shape.threads, shape.blocks);
    program.launch(
        {"ops/fft_conv/product.cu", kernel, std::min(resident, ceil_div(args->tasks(), teams_per_block)),
         shape.threads, shape.shared_memory()},
        {args});
  });
}

}  // namespace ng::ops
