#include "c_api/multi_tensor.h"

using namespace ng;
using namespace ng::c_api;

namespace ng::c_api {
namespace {

Tensor declare(Call& call, const std::string& name, const DLTensor* tensor, ListUse use) {
  if (use == ListUse::kRead) return call.optional_input(name, tensor);
  if (use == ListUse::kWritten || tensor == nullptr) return call.optional_output(name, tensor);
  require(tensor->dtype.code == kDLInt && tensor->dtype.bits == 16,
          "{}: {} has DLPack type code {} and {} bits. Pass int16.", call.op(), name, int{tensor->dtype.code},
          int{tensor->dtype.bits});
  DLTensor bits = *tensor;
  bits.dtype.code = kDLBfloat;
  return call.output(name, &bits);
}

}  // namespace

std::vector<ops::Scaled> read_list(Call& call, std::string_view name, const ng_tensor_list* list,
                                   ListUse use) {
  const auto given = call.read(name, list);
  require(given.count >= 0, "{}: {}.count is {}. Pass 0 or more.", call.op(), name, given.count);
  if (given.count > 0)
    call.require_pointer(format("{}.tensors", name), static_cast<const void*>(given.tensors));
  std::vector<ops::Scaled> result(given.count);
  for (int64_t i = 0; i < given.count; ++i) {
    result[i].values = declare(call, format("{}.tensors[{}]", name, i), given.tensors[i], use);
    if (given.scales != nullptr)
      result[i].scales = declare(call, format("{}.scales[{}]", name, i), given.scales[i], use);
  }
  return result;
}

std::vector<Tensor> unscaled(const Call& call, std::string_view name, std::span<const ops::Scaled> list) {
  std::vector<Tensor> result;
  for (const auto& [values, scales] : list) {
    require(!scales, "{}: {} has scales, which it cannot take. Pass NULL for them.", call.op(), name);
    result.push_back(values);
  }
  return result;
}

}  // namespace ng::c_api

ng_status ng_scale_tensors(const ng_tensor_list* inputs, double factor, const DLTensor* factor_tensor,
                           const ng_tensor_list* outputs, const DLTensor* not_finite, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const auto from =
        read_list(call, "inputs", inputs, outputs == nullptr ? ListUse::kWritten : ListUse::kRead);
    const auto to = outputs == nullptr ? from : read_list(call, "outputs", outputs, ListUse::kWritten);
    const ops::ListScaling scaling{static_cast<float>(factor),
                                   call.optional_input("factor_tensor", factor_tensor),
                                   call.optional_output("not_finite", not_finite)};
    ops::scale_tensors(call.program(), call.op(), scaling, from, to);
  });
}

ng_status ng_norm_tensors(const ng_tensor_list* inputs, const DLTensor* factor_tensor, const DLTensor* total,
                          const DLTensor* each, const DLTensor* not_finite, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const auto tensors = unscaled(call, "inputs", read_list(call, "inputs", inputs, ListUse::kRead));
    const ops::ListScaling scaling{1, call.optional_input("factor_tensor", factor_tensor),
                                   call.optional_output("not_finite", not_finite)};
    const Tensor of_all = call.optional_output("total", total);
    const Tensor of_each = call.optional_output("each", each);
    ops::norm_tensors(call.program(), call.op(), scaling, tensors, of_all, of_each);
  });
}
