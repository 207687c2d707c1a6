#include "c_api/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "ops/attention/merge.h"

using namespace ng;
using namespace ng::c_api;

namespace {

ops::Window read_window(const Call& call, const ng_attention_options& given) {
  const ng_mask mask = call.choice("options.mask", given.mask, "NG_MASK_", NG_MASK_WINDOW);
  const bool bottom_right = call.flag("options.bottom_right", given.bottom_right);
  if (mask == NG_MASK_WINDOW) return {given.window_left, given.window_right, bottom_right};
  require(
      given.window_left == 0 && given.window_right == 0,
      "{}: options.window_left and window_right are {} and {}, but options.mask is {}. Pass NG_MASK_WINDOW.",
      call.op(), given.window_left, given.window_right, mask);
  return {-1, mask == NG_MASK_CAUSAL ? 0 : -1, bottom_right};
}

ops::Extents read_extents(Call& call, const std::string& name, const ng_extents* extents) {
  const auto given = call.read_optional(name, extents);
  return {.lengths = call.optional_input(name + ".lengths", given.lengths),
          .cumulative = call.optional_input(name + ".cumulative", given.cumulative),
          .padding = call.optional_input(name + ".padding", given.padding),
          .starts = call.optional_input(name + ".starts", given.starts),
          .longest = given.longest};
}

ops::Attention read_attention(Call& call, const DLTensor* query, const DLTensor* key, const DLTensor* value,
                              const ng_attention_options* options) {
  const std::array heads{call.input("query", query), call.input("key", key), call.input("value", value)};
  Check(call.op(), "query", heads[0]).rank(4);
  ops::Attention attention = read_attention_options(call, options, heads[0].cols());
  std::tie(attention.query, attention.key, attention.value) = std::tuple_cat(heads);
  return attention;
}

}  // namespace

ops::Attention c_api::read_attention_options(Call& call, const ng_attention_options* options,
                                             int64_t head_size) {
  const auto given = call.read_optional("options", options);
  ops::Attention attention{
      .window = read_window(call, given),
      .query_extents = read_extents(call, "options.query_extents", given.query_extents),
      .key_extents = read_extents(call, "options.key_extents", given.key_extents),
      .page_table = call.optional_input("options.page_table", given.page_table),
      .hidden = call.optional_input("options.hidden", given.hidden),
      .bias = call.optional_input("options.bias", given.bias),
      .bias_before_scale = call.flag("options.bias_before_scale", given.bias_before_scale),
      .alibi = call.flag("options.alibi", given.alibi),
      .alibi_slopes = call.optional_input("options.alibi_slopes", given.alibi_slopes),
      .has_sink = call.flag("options.has_sink", given.has_sink),
      .sink_logits = call.optional_input("options.sink_logits", given.sink_logits),
      .dropout = static_cast<float>(given.dropout),
      .random_state = call.optional_input("options.random_state", given.random_state),
      .deterministic = call.flag("options.deterministic", given.deterministic),
      .wants_max_logit = call.flag("options.wants_max_logit", given.wants_max_logit),
      .splits = given.splits,
      .backend = static_cast<ops::AttentionBackend>(
          call.choice("options.backend", given.backend, "NG_BACKEND_", NG_BACKEND_TILED)),
      .diagonal_shifts = call.optional_input("options.diagonal_shifts", given.diagonal_shifts)};
  attention.scale =
      static_cast<float>(given.scale == 0 ? 1 / std::sqrt(std::max<int64_t>(head_size, 1)) : given.scale);
  return attention;
}

ng_status ng_attention(const DLTensor* query, const DLTensor* key, const DLTensor* value,
                       const ng_attention_options* options, const DLTensor* out, const DLTensor* log_sum_exp,
                       const DLTensor* max_logit, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::Attention attention = read_attention(call, query, key, value, options);
    const ops::AttentionResults results{call.output("out", out),
                                        call.optional_output("log_sum_exp", log_sum_exp),
                                        call.optional_output("max_logit", max_logit)};
    ops::attention(call.program(), call.op(), attention, results);
  });
}

ng_status ng_attention_backward(const DLTensor* grad_out, const DLTensor* query, const DLTensor* key,
                                const DLTensor* value, const DLTensor* out, const DLTensor* log_sum_exp,
                                const ng_attention_options* options, const DLTensor* grad_query,
                                const DLTensor* grad_key, const DLTensor* grad_value,
                                const DLTensor* grad_bias, const DLTensor* grad_sink_logits,
                                ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::Attention attention = read_attention(call, query, key, value, options);
    const ops::AttentionResults results{call.input("out", out), call.input("log_sum_exp", log_sum_exp)};
    const Tensor gradient = call.input("grad_out", grad_out);
    ops::attention_backward(
        call.program(), call.op(), attention, results, gradient,
        {call.output("grad_query", grad_query), call.output("grad_key", grad_key),
         call.output("grad_value", grad_value), call.optional_output("grad_bias", grad_bias),
         call.optional_output("grad_sink_logits", grad_sink_logits)});
  });
}

ng_status ng_merge_attention(const DLTensor* part_out, const DLTensor* part_log_sum_exp,
                             const DLTensor* skipped, const DLTensor* out, const DLTensor* log_sum_exp,
                             ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::AttentionResults part{call.input("part_out", part_out),
                                     call.input("part_log_sum_exp", part_log_sum_exp)};
    const Tensor rows = call.optional_input("skipped", skipped);
    const ops::AttentionResults total{call.output("out", out), call.output("log_sum_exp", log_sum_exp)};
    ops::merge_attention(call.program(), call.op(), part, rows, total);
  });
}

ng_status ng_attention_backend(const DLTensor* query, const DLTensor* key, const DLTensor* value,
                               const ng_attention_options* options, int32_t backward, const char** text) {
  return guarded(__func__, [&, op = __func__] {
    thread_local std::string backend;
    Call call(op);
    const ops::Attention attention = read_attention(call, query, key, value, options);
    call.require_pointer("text", static_cast<const void*>(text));
    backend = ops::attention_backend(call.program().target(), op, attention, call.flag("backward", backward));
    *text = backend.c_str();
  });
}
