// Attention on FP8 operands, with every option of attention.h.
//
// Query, key, value and grad_out each have one scale. The result is attention of the values that their codes
// stand for. Hopper's FP8 tensor cores also round the weights to E4M3 and the scores' gradients to E5M2, at
// scales that need no state. Wherever they do not serve, the codes are widened and take attention.h's back
// ends, as they do if options.backend names one.
//
// An input that these entries quantize gets its quantizer's scale rounded down to a power of two, so that
// widening is exact. Under any other scale, it rounds once: to the dtype of out.values, or else to bfloat16.
#ifndef NARROWGAUGE_FP8_ATTENTION_H_
#define NARROWGAUGE_FP8_ATTENTION_H_

#include "narrowgauge/attention.h"
#include "narrowgauge/quantize.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

// A tensor [batch, length, heads, head size], as values, as codes or as both.
//
// An input always has codes. With values and a quantizer, the call first writes the codes and scale_inv from
// those; padding then becomes zeros, and has no part in amax. Without them it reads the codes.
typedef struct ng_fp8_heads {
  size_t struct_size;
  const DLTensor* values;         // Wide.
  const ng_quantizer* quantizer;  // Delayed or current scaling. Only for codes that the call writes.
  const DLTensor* codes;          // FP8, in either format.
  const DLTensor* scale_inv;      // One float32, which goes with the codes.
} ng_fp8_heads;

// As ng_attention(). It writes each form that `out` has.
ng_status ng_fp8_attention(const ng_fp8_heads* query, const ng_fp8_heads* key, const ng_fp8_heads* value,
                           const ng_attention_options* options, const ng_fp8_heads* out,
                           const DLTensor* log_sum_exp, const DLTensor* max_logit, ng_stream stream);

// As ng_attention_backward(). Pass the codes that forward had, and the forms of `out` that it wrote, of which
// this reads the values or else the codes. The gradients of query, key and value share any wide dtype.
ng_status ng_fp8_attention_backward(const ng_fp8_heads* grad_out, const ng_fp8_heads* query,
                                    const ng_fp8_heads* key, const ng_fp8_heads* value,
                                    const ng_fp8_heads* out, const DLTensor* log_sum_exp,
                                    const ng_attention_options* options, const DLTensor* grad_query,
                                    const DLTensor* grad_key, const DLTensor* grad_value,
                                    const DLTensor* grad_bias, const DLTensor* grad_sink_logits,
                                    ng_stream stream);

// As ng_attention_backend(): "FP8 tensor cores", or "cuDNN on widened codes: there is dropout". It takes
// `out` to be of the dtype of query.values, or else bfloat16.
ng_status ng_fp8_attention_backend(const ng_fp8_heads* query, const ng_fp8_heads* key,
                                   const ng_fp8_heads* value, const ng_attention_options* options,
                                   int32_t backward, const char** text);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_FP8_ATTENTION_H_
