// Plans a product whose windows are too long for one block: see columns.cu.
#include <algorithm>

#include "ops/fft_conv/product_backends.h"

namespace ng::ops {
namespace {

constexpr int kBestRowLog = 9;
// Filters are taken in batches whose rows hold about this many points, which bounds the workspace.
constexpr int64_t kBatchPoints = int64_t{1} << 26;

class Passes {
 public:
  Passes(Program& program, const Product& product)
      : program_(program), product_(product), real_(accumulator_of(product.input.tensor.dtype)) {
    const auto real_bytes = static_cast<int>(size_of(real_));
    // A warp's lanes are 32 columns.
    const int most = kColumnThreadsLog - 5 + column_radix_log(kBestRowLog, real_bytes);
    log_height_ = std::clamp(product.windows.log_size - kBestRowLog, 4, most);
    log_width_ = product.windows.log_size - log_height_;
    log_block_points_ = kColumnThreadsLog + column_radix_log(log_height_, real_bytes);
  }

  void plan() const {
    Product rows{.windows = {.log_size = log_width_,
                             .hop = int64_t{2} << log_width_,
                             .segment_count = product_.windows.segment_count},
                 .correlate = product_.correlate};
    rows.input = to_rows(product_.input, false);
    if (product_.output) {
      rows.filter = to_rows(product_.filter, true);
      rows.output = rows.input;
    }
    if (product_.grad_filter) {
      rows.partner = to_rows(product_.partner, false);
      // In one kernel, a filter's gradient is written after its last use.
      const bool in_place = rows.filter && log_width_ < most_kernel_log(program_.target(), real_);
      rows.grad_filter = in_place ? rows.filter : allocate(true);
      rows.prefetch = false;  // Memory is the limit here, and prefetching slows it.
    }
    multiply(program_, rows);
    if (rows.output) launch("rows_to_columns", product_.output, false, rows.output);
    if (rows.grad_filter) launch("rows_to_columns", product_.grad_filter, true, rows.grad_filter);
  }

 private:
  // Each row of a filter's matrix is a filter of the inner product.
  Windowed allocate(bool is_filter) const {
    const Tensor& input = product_.input.tensor;
    const Tensor rows = program_.temporary(real_, {product_.filters(), is_filter ? 1 : input.size(2),
                                                   is_filter ? 1 : input.size(3) * product_.windows.chunks,
                                                   int64_t{1} << log_height_, int64_t{2} << log_width_, 1});
    return {rows.transposed(2, 3).transposed(1, 2)};
  }

  Windowed to_rows(const Windowed& operand, bool is_filter) const {
    Windowed rows = allocate(is_filter);
    launch("columns_to_rows", operand, is_filter, rows);
    return rows;
  }

  void launch(const char* kernel, const Windowed& operand, bool is_filter, const Windowed& rows) const {
    Arguments<ColumnParams> pass;
    bind_operand(pass, pass->operand, operand);
    pass->is_filter = is_filter;
    pass->items = Divisor::of(is_filter ? 1 : product_.items());
    pass.bind(pass->rows, rows.tensor);
    program_.launch({"ops/fft_conv/columns.cu",
                     format("ng::{}<{}, {}, {}>", kernel, kernel_type(operand.tensor), log_height_,
                            product_.windows.form == WindowForm::kLowerHalf),
                     rows.tensor.numel() / 2 >> log_block_points_, 1 << kColumnThreadsLog},
                    {product_arguments(product_), pass});
  }

  Program& program_;
  const Product& product_;
  DType real_;
  int log_height_;
  int log_width_;
  int log_block_points_;
};

Product slice_filters(Product product, int axis, int64_t begin, int64_t count) {
  for (Windowed* operand :
       {&product.filter, &product.input, &product.output, &product.partner, &product.grad_filter}) {
    if (*operand) operand->tensor = operand->tensor.slice(axis, begin, count);
  }
  return product;
}

}  // namespace

void multiply_in_passes(Program& program, const Product& product) {
  const int64_t most_filters =
      std::max<int64_t>((kBatchPoints >> product.windows.log_size) / product.items(), 1);
  if (product.filters() <= most_filters) return Passes(program, product).plan();
  const Tensor& input = product.input.tensor;
  const int axis = input.size(0) > 1 ? 0 : 1;
  const int64_t step = axis == 0 ? std::max<int64_t>(most_filters / input.size(1), 1) : most_filters;
  for (int64_t begin = 0; begin < input.size(axis); begin += step) {
    multiply_in_passes(program,
                       slice_filters(product, axis, begin, std::min(step, input.size(axis) - begin)));
  }
}

}  // namespace ng::ops
