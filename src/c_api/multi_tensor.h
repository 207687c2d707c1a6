#pragma once

#include "c_api/call.h"
#include "ops/multi_tensor/multi_tensor.h"

namespace ng::c_api {

enum class ListUse : uint8_t { kRead, kWritten, kRemainders };

// NULL entries become absent tensors. Remainders, which are written, come back typed as BF16.
std::vector<ops::Scaled> read_list(Call& call, std::string_view name, const ng_tensor_list* list,
                                   ListUse use);
// For a list that may not have scales.
std::vector<Tensor> unscaled(const Call& call, std::string_view name, std::span<const ops::Scaled> list);

}  // namespace ng::c_api
