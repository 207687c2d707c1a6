#include "ops/fp8_attention/fp8_attention.h"

#include "c_api/attention.h"
#include "c_api/output.h"

using namespace ng;
using namespace ng::c_api;

namespace {

enum class Use : uint8_t { kInput, kResult, kEarlierResult };

ops::Fp8Heads read_heads(Call& call, const std::string& name, const ng_fp8_heads* heads,
                         Use use = Use::kInput) {
  const auto given = call.read(name, heads);
  const auto declare = [&](const char* member, const DLTensor* tensor, bool written) {
    return written ? call.optional_output(name + member, tensor) : call.optional_input(name + member, tensor);
  };
  const bool writes_codes = use == Use::kResult || (use == Use::kInput && given.values != nullptr);
  return {.values = declare(".values", given.values, use == Use::kResult),
          .quantizer = given.quantizer != nullptr ? read_quantizer(call, name + ".quantizer", given.quantizer)
                                                  : ops::Quantizer{},
          .codes = declare(".codes", given.codes, writes_codes),
          .scale_inv = declare(".scale_inv", given.scale_inv, writes_codes)};
}

ops::Fp8Attention read_attention(Call& call, const ng_fp8_heads* query, const ng_fp8_heads* key,
                                 const ng_fp8_heads* value, const ng_attention_options* options) {
  ops::Fp8Attention attention{.query = read_heads(call, "query", query),
                              .key = read_heads(call, "key", key),
                              .value = read_heads(call, "value", value)};
  Check(call.op(), "query.codes", attention.query.codes).present().rank(4);
  attention.options = read_attention_options(call, options, attention.query.codes.cols());
  return attention;
}

// Returns `heads`, whose values decide the dtype if it has any.
ops::Fp8Heads setting_dtype(const Call& call, ops::Fp8Attention& attention, const char* name,
                            ops::Fp8Heads heads) {
  Check(call.op(), name, heads.values).wide();
  if (heads.values) attention.dtype = heads.values.dtype;
  return heads;
}

}  // namespace

ng_status ng_fp8_attention(const ng_fp8_heads* query, const ng_fp8_heads* key, const ng_fp8_heads* value,
                           const ng_attention_options* options, const ng_fp8_heads* out,
                           const DLTensor* log_sum_exp, const DLTensor* max_logit, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    ops::Fp8Attention attention = read_attention(call, query, key, value, options);
    const ops::Fp8AttentionResults results{
        setting_dtype(call, attention, "out.values", read_heads(call, "out", out, Use::kResult)),
        call.optional_output("log_sum_exp", log_sum_exp), call.optional_output("max_logit", max_logit)};
    ops::fp8_attention(call.program(), call.op(), attention, results);
  });
}

ng_status ng_fp8_attention_backward(const ng_fp8_heads* grad_out, const ng_fp8_heads* query,
                                    const ng_fp8_heads* key, const ng_fp8_heads* value,
                                    const ng_fp8_heads* out, const DLTensor* log_sum_exp,
                                    const ng_attention_options* options, const DLTensor* grad_query,
                                    const DLTensor* grad_key, const DLTensor* grad_value,
                                    const DLTensor* grad_bias, const DLTensor* grad_sink_logits,
                                    ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    ops::Fp8Attention attention = read_attention(call, query, key, value, options);
    const ops::Fp8AttentionResults results{
        setting_dtype(call, attention, "out.values", read_heads(call, "out", out, Use::kEarlierResult)),
        call.input("log_sum_exp", log_sum_exp)};
    const ops::Fp8Heads gradient = read_heads(call, "grad_out", grad_out);
    ops::fp8_attention_backward(
        call.program(), call.op(), attention, results, gradient,
        {call.output("grad_query", grad_query), call.output("grad_key", grad_key),
         call.output("grad_value", grad_value), call.optional_output("grad_bias", grad_bias),
         call.optional_output("grad_sink_logits", grad_sink_logits)});
  });
}

ng_status ng_fp8_attention_backend(const ng_fp8_heads* query, const ng_fp8_heads* key,
                                   const ng_fp8_heads* value, const ng_attention_options* options,
                                   int32_t backward, const char** text) {
  return guarded(__func__, [&, op = __func__] {
    thread_local std::string backend;
    Call call(op);
    ops::Fp8Attention attention = read_attention(call, query, key, value, options);
    setting_dtype(call, attention, "query.values", attention.query);
    call.require_pointer("text", static_cast<const void*>(text));
    backend = ops::fp8_attention_backend(call.program().target(), op, attention,
                                         call.flag("backward", backward), true, true);
    *text = backend.c_str();
  });
}
