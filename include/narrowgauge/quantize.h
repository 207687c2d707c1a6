// Quantization to FP8 and FP4, on its own or fused into the op that computes the values.
//
//   code = cast(value * scale), to nearest even, saturating        value ~ code * scale_inv
//
// A tensor [..., K] counts as a matrix [M, K], where M is the product of the leading sizes. amax is the
// largest magnitude among the values that are not NaN.
//
// The block scalings give a scale to each run of a row, for the rowwise codes, and to each run of a column,
// for the columnwise ones. The last run may be short. For codes of a matrix [R, C]:
//
//   scaling          codes                      scale_inv
//   BLOCK            FP8 [R, C]                 float32 [R, ceil(C / 128)]
//   BLOCK, square    FP8 [R, C]                 float32 [ceil(R / 128), ceil(C / 128)]
//   MXFP8            FP8 [R, C]                 uint8 [R, ceil(C / 32)]; e means 2^(e - 127), and 255 NaN
//   NVFP4            uint8 [R, 8 ceil(C / 16)]  float8_e4m3fn [R, ceil(C / 16)]
//
// An NVFP4 byte holds two E2M1 codes, the first in its low half, and value ~ code * scale_inv * amax / 2688.
#ifndef NARROWGAUGE_QUANTIZE_H_
#define NARROWGAUGE_QUANTIZE_H_

#include "narrowgauge/core.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t ng_scaling;
enum {
  // No codes. The quantizer can still measure amax.
  NG_SCALING_NONE = 0,
  // The caller gives the scale, and ng_update_scales() renews it from earlier amaxes.
  NG_SCALING_DELAYED = 1,
  // scale = largest FP8 value / max(amax, amax_epsilon), at most FLT_MAX; 1 if the divisor is 0 or infinite.
  NG_SCALING_CURRENT = 2,
  // The same rule for each block of 128, with that block's amax. Scales stop at the largest input value.
  NG_SCALING_BLOCK = 3,
  // For each block of 32, scale_inv is the least power of two that is at least amax / largest FP8 value.
  NG_SCALING_MXFP8 = 4,
  // For each block of 16, scale_inv = E4M3(its amax / 6 * 2688 / the tensor's amax), or NaN if a value is.
  NG_SCALING_NVFP4 = 5
};

// How a tensor is quantized. The FP8 format is the dtype of the outputs.
typedef struct ng_quantizer {
  size_t struct_size;
  const DLTensor* scale;  // One float32, which is read. Delayed scaling needs it, and the others take none.
  // One float32, which only NVFP4 needs. Delayed scaling raises it to this tensor's amax, so it starts at 0;
  // the others overwrite it.
  const DLTensor* amax;
  ng_scaling scaling;
  int32_t power_of_two;  // Flag, for current and block scaling: round scales down to powers of two.
  double amax_epsilon;   // For current and block scaling.
  // Flag, for block scaling and NVFP4: blocks are 128x128 or 16x16, so both orientations have the same
  // values. NVFP4 repeats each scale for its 16 rows.
  int64_t square_blocks;
  // For NVFP4's columnwise codes, without square blocks. If set, each run of 16 values of a column is first
  // multiplied by an orthogonal matrix, diag(d) * H / 4, and rounded to bfloat16. H is Sylvester's Hadamard
  // matrix, and d = (+ + + - + - - - - - - + - + - -). That cancels in a product of two such operands. This
  // one float32 is overwritten with the results' amax, which stands in for `amax` with those codes.
  const DLTensor* hadamard_amax;
  // For NVFP4. If set, codes are rounded stochastically. It is int64 {seed, offset}, and is only read.
  const DLTensor* random_state;
} ng_quantizer;

// What becomes of the values that an op computes. Every tensor is optional, and one pass writes them all.
//
// Values are computed in FP32, and rounded to the op's dtype before they are measured and quantized, so
// fusion changes no bit. The exception is delayed scaling without `plain`, which casts straight from FP32.
typedef struct ng_output {
  size_t struct_size;
  const DLTensor* plain;          // The values, in the op's dtype and shape.
  const ng_quantizer* quantizer;  // Needed for codes and scales.
  const DLTensor* rowwise;        // Codes, FP8 in the op's shape: the operand of a GEMM that sums over K.
  const DLTensor* columnwise;     // Codes of [K, M], in the same format: for a GEMM that sums over M.
  const DLTensor* scale;          // One float32: the tensor's one scale.
  const DLTensor* scale_inv;      // One float32: its reciprocal. Current scaling needs this or `scale`.
  const DLTensor* column_sums;    // Wide [K]: the sums over M of the unrounded values, a bias gradient.
  // Flag: the codes are matrices whose rows are filled with zeros to a multiple of NG_FP8_PADDING bytes, and
  // blocks' scales are those of such rows. Tensor cores can then sum over any M or K.
  int64_t padded;
  const DLTensor* rowwise_scale_inv;  // The blocks' scales, which go with their codes.
  const DLTensor* columnwise_scale_inv;
} ng_output;

#define NG_FP8_PADDING 16

// The elements of x, which is wide [..., K].
ng_status ng_quantize(const DLTensor* x, const ng_output* y, ng_stream stream);

// A tensor with what it takes to read it.
typedef struct ng_operand {
  size_t struct_size;
  const DLTensor* data;
  const DLTensor* scale_inv;  // One float32 or the blocks' scales, if `data` is codes, and otherwise NULL.
  ng_scaling scaling;         // That of the codes. Zero also serves for one scale.
  int32_t square_blocks;      // Flag, as in the quantizer.
  int64_t power_of_two;       // Flag, as in the quantizer. With blocks, it opens faster ways to multiply.
  const DLTensor* amax;       // NVFP4's `amax` or `hadamard_amax`.
} ng_operand;

// The values of x, whose codes are those of [..., K]. y is wide [..., K]. A Hadamard transform is not undone.
ng_status ng_dequantize(const ng_operand* x, const DLTensor* y, ng_stream stream);

// The scales of x, whose codes are those of [R, C], in the order that Blackwell's tensor cores read them.
// ng_gemm() does this itself. `out` is contiguous uint8 [R', B], aligned to 4 bytes. R' is R rounded up to a
// multiple of 128, B is the blocks in a row rounded up to one of 4, and the padding is zero. The scale of row
// r and block b is byte
//
//   r / 128 * 128 * B + b / 4 * 512 + r % 32 * 16 + r % 128 / 32 * 4 + b % 4.
//
// Block scaling's scales must be powers of two. They become MXFP8's: four for each 128 elements of each row.
ng_status ng_swizzle_scales(const ng_operand* x, const DLTensor* out, ng_stream stream);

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
