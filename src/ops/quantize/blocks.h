// What planning needs to know of the block formats.
#pragma once

#include "ops/quantize/block_params.h"
#include "runtime/arguments.h"

namespace ng::ops {

// The shapes that hold a matrix of `rows` and `cols`, in blocks along its rows. NVFP4's codes are whole
// blocks.
inline Dims codes_shape(Blocks blocks, int64_t rows, int64_t cols) {
  return {rows, blocks == Blocks::kNvfp4 ? round_up(cols, kStrip) / 2 : cols};
}
inline Dims scales_shape(Blocks blocks, int64_t rows, int64_t cols) {
  return {ceil_div(rows, block_height(blocks)), ceil_div(cols, block_length(blocks))};
}

// Its name in kernel source.
inline std::string kernel_name(Blocks blocks) { return format("ng::Blocks({})", static_cast<int>(blocks)); }

template <class Params>
void bind_scales(Arguments<Params>& args, ScalesRef& field, const Tensor& scales) {
  field = {nullptr, scales.stride(0), scales.stride(1)};
  args.bind(field.data, scales);
}

// Calls a lambda that has `blocks` as its template argument.
template <class Function>
void dispatch(Blocks blocks, Function function) {
  switch (blocks) {
    case Blocks::kNone:
      return function.template operator()<Blocks::kNone>();
    case Blocks::kFp8Runs:
      return function.template operator()<Blocks::kFp8Runs>();
    case Blocks::kFp8Squares:
      return function.template operator()<Blocks::kFp8Squares>();
    case Blocks::kMx:
      return function.template operator()<Blocks::kMx>();
    case Blocks::kNvfp4:
      return function.template operator()<Blocks::kNvfp4>();
  }
}

}  // namespace ng::ops
