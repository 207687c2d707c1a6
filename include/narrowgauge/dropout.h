// Bias, dropout, drop path and residual in one pass.
//
// The mask is never stored. It follows from the random state {seed, offset} and the element's index, and is
// the same on every device: element (i, j) of [M, K] takes the 16-bit number j % 8, counting from the low
// bits of word 0, of Philox4x32-10 with key `seed` and counter offset * 2^64 + i * ceil(K / 8) + j / 8. It is
// dropped if that number is below probability * 2^16, rounded to the nearest integer. Drop path treats
// sample b likewise, by number 0 of the counter offset * 2^64 + 2^63 + b.
#ifndef NARROWGAUGE_DROPOUT_H_
#define NARROWGAUGE_DROPOUT_H_

#include "narrowgauge/quantize.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

typedef struct ng_dropout_options {
  size_t struct_size;
  double probability;  // Of dropping an element. The others are divided by 1 - probability.
  // Contiguous int64 {seed, offset} on the device of x, needed unless both probabilities are zero. It is only
  // read: change it for each new mask.
  const DLTensor* random_state;
  // Drop path: the probability of dropping a whole sample. The others are divided by 1 minus it. x is then
  // [batch, length, ..., K], or [length, batch, ..., K] if the flag `sequence_first` is set.
  double path_probability;
  int64_t sequence_first;
  // Optional int32 [sequences + 1], for drop path on packed sequences, [tokens, K]: 0, and then where each
  // ends. Each sequence is then a sample.
  const DLTensor* cu_seqlens;
} ng_dropout_options;

// y = residual + drop_path(dropout(x + bias)). x is wide [..., K], and y has its shape and dtype. bias is [K]
// and residual has the shape of x; each is of any wide dtype. They and `options` are optional.
ng_status ng_bias_dropout_add(const DLTensor* x, const DLTensor* bias, const DLTensor* residual,
                              const ng_dropout_options* options, const ng_output* y, ng_stream stream);

// grad_x = drop_path(dropout(grad_y)), given the options of forward. The column sums of grad_x are the
// gradient of the bias, and grad_y is that of the residual.
ng_status ng_bias_dropout_add_backward(const DLTensor* grad_y, const ng_dropout_options* options,
                                       const ng_output* grad_x, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_DROPOUT_H_
