#include "ops/attention/attention.h"

#include <algorithm>
#include <cmath>

#include "c_api/call.h"

using namespace ng;
using namespace ng::c_api;

namespace {

ops::Attention read_attention(Call& call, const DLTensor* query, const DLTensor* key, const DLTensor* value,
                              const ng_attention_options* options) {
  const auto given = call.read_optional("options", options);
  call.choice("options.mask", given.mask, "NG_MASK_", NG_MASK_CAUSAL);
  ops::Attention attention{.query = call.input("query", query),
                           .key = call.input("key", key),
                           .value = call.input("value", value),
                           .mask = given.mask == NG_MASK_CAUSAL ? ops::Mask::kCausal : ops::Mask::kNone,
                           .dropout = static_cast<float>(given.dropout),
                           .random_state = call.optional_input("options.random_state", given.random_state),
                           .deterministic = call.flag("options.deterministic", given.deterministic)};
  Check(call.op(), "query", attention.query).rank(4);
  const int64_t head_size = std::max<int64_t>(attention.query.cols(), 1);
  attention.scale = static_cast<float>(given.scale == 0 ? 1 / std::sqrt(head_size) : given.scale);
  return attention;
}

}  // namespace

ng_status ng_attention(const DLTensor* query, const DLTensor* key, const DLTensor* value,
                       const ng_attention_options* options, const DLTensor* out, const DLTensor* log_sum_exp,
                       ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::Attention attention = read_attention(call, query, key, value, options);
    const Tensor result = call.output("out", out);
    ops::attention(call.program(), call.op(), attention, result,
                   call.optional_output("log_sum_exp", log_sum_exp));
  });
}

ng_status ng_attention_backward(const DLTensor* grad_out, const DLTensor* query, const DLTensor* key,
                                const DLTensor* value, const DLTensor* out, const DLTensor* log_sum_exp,
                                const ng_attention_options* options, const DLTensor* grad_query,
                                const DLTensor* grad_key, const DLTensor* grad_value, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::Attention attention = read_attention(call, query, key, value, options);
    const Tensor result = call.input("out", out);
    const Tensor statistics = call.input("log_sum_exp", log_sum_exp);
    const Tensor gradient = call.input("grad_out", grad_out);
    ops::attention_backward(call.program(), call.op(), attention, result, statistics, gradient,
                            {call.output("grad_query", grad_query), call.output("grad_key", grad_key),
                             call.output("grad_value", grad_value)});
  });
}
