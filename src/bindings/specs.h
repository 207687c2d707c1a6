// Reads the descriptions of passes that python/narrowgauge/_specs.py defines, and hands them to the layers.
#pragma once

#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <span>

#include "layers/pass.h"

namespace ng::bindings {

using Fields = tvm::ffi::Map<tvm::ffi::String, tvm::ffi::Any>;

// A description names a tensor by its position in `arguments`.
void plan_forward(layers::Pass& pass, const Fields& fields, std::span<const Tensor> arguments);
layers::BackwardArguments read_backward(const Fields& fields, std::span<const Tensor> arguments);

}  // namespace ng::bindings
