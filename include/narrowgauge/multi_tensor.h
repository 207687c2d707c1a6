// Scaling and norms over lists of tensors, in one launch for every 256 that agree in dtype.
#ifndef NARROWGAUGE_MULTI_TENSOR_H_
#define NARROWGAUGE_MULTI_TENSOR_H_

#include "narrowgauge/core.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

// Wide tensors of any shapes.
typedef struct ng_tensor_list {
  size_t struct_size;
  int64_t count;
  const DLTensor* const* tensors;
  // Optional, as is each entry: contiguous float32 with a number for every 128 elements of its tensor, which
  // is then float16 or float8_e4m3fn. An element stands for itself times its block's scale. An entry that
  // writes the tensor also writes the scales, which are powers of two.
  const DLTensor* const* scales;
} ng_tensor_list;

// outputs[i] = inputs[i] * factor * factor_tensor. With `outputs` NULL, the inputs are changed in place.
// `factor_tensor` is one float32. `not_finite` is one int32, and is set to 1 if a product is not finite. Both
// are optional.
ng_status ng_scale_tensors(const ng_tensor_list* inputs, double factor, const DLTensor* factor_tensor,
                           const ng_tensor_list* outputs, const DLTensor* not_finite, ng_stream stream);

// The L2 norm of all inputs times `factor_tensor` goes to `total`, one float32, and that of each to `each`,
// float32 [count]. `not_finite` is set to 1 if one of those is not finite. All but `inputs` are optional, and
// those have no scales.
ng_status ng_norm_tensors(const ng_tensor_list* inputs, const DLTensor* factor_tensor, const DLTensor* total,
                          const DLTensor* each, const DLTensor* not_finite, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_MULTI_TENSOR_H_
