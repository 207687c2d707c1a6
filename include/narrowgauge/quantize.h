// FP8 quantization, on its own or fused into the op that computes the values.
//
//   code = cast(value * scale), to nearest even, saturating        value ~ code * scale_inv
//
// A tensor [..., K] counts as a matrix [M, K], where M is the product of the leading sizes. amax is the
// largest magnitude among the values that are not NaN.
#ifndef NARROWGAUGE_QUANTIZE_H_
#define NARROWGAUGE_QUANTIZE_H_

#include "narrowgauge/core.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t ng_scaling;
enum {
  // No FP8 output. The quantizer can still measure amax.
  NG_SCALING_NONE = 0,
  // The caller gives the scale, and ng_update_scales() renews it from earlier amaxes.
  NG_SCALING_DELAYED = 1,
  // scale = largest FP8 value / max(amax, amax_epsilon), at most FLT_MAX; 1 if the divisor is 0 or infinite.
  NG_SCALING_CURRENT = 2
};

// How a tensor is quantized. The FP8 format is the dtype of the outputs.
typedef struct ng_quantizer {
  size_t struct_size;
  const DLTensor* scale;  // One float32, which is read. Delayed scaling needs it, and the others take none.
  // Optional, one float32. Delayed scaling raises it to this tensor's amax, so it starts at 0; the others
  // overwrite it.
  const DLTensor* amax;
  ng_scaling scaling;
  int32_t power_of_two;  // Flag, for current scaling: round the scale down to a power of two.
  double amax_epsilon;   // For current scaling.
} ng_quantizer;

// What becomes of the values that an op computes. Every tensor is optional, and one pass writes them all.
//
// Values are computed in FP32, and rounded to the op's dtype before they are measured and quantized, so
// fusion changes no bit. The exception is delayed scaling without `plain`, which casts straight from FP32.
typedef struct ng_output {
  size_t struct_size;
  const DLTensor* plain;          // The values, in the op's dtype and shape.
  const ng_quantizer* quantizer;  // Needed for the next four.
  const DLTensor* rowwise;        // FP8, in the op's shape: the operand of a GEMM that sums over K.
  const DLTensor* columnwise;     // FP8 [K, M], in the same format: the operand of a GEMM that sums over M.
  const DLTensor* scale;          // One float32: the scale that was used.
  const DLTensor* scale_inv;      // One float32: its reciprocal. Current scaling needs this or `scale`.
  const DLTensor* column_sums;    // Wide [K]: the sums over M of the unrounded values, a bias gradient.
  // Flag: `rowwise` is [M, pad(K)] and `columnwise` is [K, pad(M)], where pad() rounds up to a multiple of
  // NG_FP8_PADDING, and the extra columns are set to zero. FP8 tensor cores can then sum over any M or K.
  int64_t padded;
} ng_output;

#define NG_FP8_PADDING 16

// The elements of x, which is wide [..., K].
ng_status ng_quantize(const DLTensor* x, const ng_output* y, ng_stream stream);

// A tensor with what it takes to read it.
typedef struct ng_operand {
  size_t struct_size;
  const DLTensor* data;
  const DLTensor* scale_inv;  // One float32 if `data` is FP8, and otherwise NULL.
} ng_operand;

// y = x.data * x.scale_inv, where x.data is FP8 [..., K] and y is wide, of the same shape.
ng_status ng_dequantize(const ng_operand* x, const DLTensor* y, ng_stream stream);

typedef int32_t ng_format;
enum {
  NG_FORMAT_E4M3 = 0,  // Its largest value is 448.
  NG_FORMAT_E5M2 = 1   // Its largest value is 57344.
};

typedef int32_t ng_amax_rule;
enum {
  NG_AMAX_MAX = 0,         // The largest in the history.
  NG_AMAX_MOST_RECENT = 1  // Row 0.
};

typedef struct ng_scale_update_options {
  size_t struct_size;
  ng_format format;
  ng_amax_rule amax_rule;
  double margin;
} ng_scale_update_options;

// Delayed scaling's step, for `count` states at once. State i is scales[i], contiguous float32 [slots], and
// amax_histories[i], contiguous float32 [length, slots]. A slot is one quantizer: its `scale` is the element
// of the first, and its `amax` the element in row 0 of the second. For each slot whose row 0 is not zero:
//
//   scale = (largest FP8 value * 2^-margin) / amax, at most FLT_MAX, and unchanged if amax is infinite;
//   history = [0, history[2], ..., history[length - 1], history[0]].
//
// `options` is optional.
ng_status ng_update_scales(size_t count, const DLTensor* const* scales, const DLTensor* const* amax_histories,
                           const ng_scale_update_options* options, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_QUANTIZE_H_
