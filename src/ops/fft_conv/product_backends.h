#pragma once

#include <functional>

#include "ops/fft_conv/product.h"

namespace ng::ops {

// The parameters of a product whose tasks are whole filters.
Arguments<ProductParams> product_arguments(const Product& product);

template <class Params>
void bind_operand(Arguments<Params>& args, WindowOperand& field, const Windowed& operand) {
  if (!operand) return;
  const Tensor& tensor = operand.tensor;
  field = {.filter_strides = {tensor.stride(0), tensor.stride(1)},
           .item_strides = {tensor.stride(2), tensor.stride(3)},
           .row_stride = tensor.stride(4),
           .col_stride = tensor.stride(5),
           .rows = tensor.size(4),
           .cols = tensor.size(5),
           .row_lead = operand.row_lead,
           .col_lead = operand.col_lead,
           .own_rows = operand.own_rows,
           .dtype = tensor.dtype};
  args.bind(field.data, tensor);
}

// Lets `run` plan the product with enough tasks for `workers`, and adds up the shares of a gradient that it
// splits.
void run_in_tasks(Program& program, const Product& product, int64_t workers,
                  const std::function<void(const Arguments<ProductParams>&)>& run);

void multiply_cpu(const ProductParams& p);

void multiply_in_kernel(Program& program, const Product& product);
void multiply_in_passes(Program& program, const Product& product);

}  // namespace ng::ops
