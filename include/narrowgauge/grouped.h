// Grouped tensors and their products, as the experts of a mixture need them. No call's launches depend on the
// number of groups.
//
// A grouped tensor is a matrix [M, K] whose rows divide into G consecutive groups, each of which is quantized
// as if it stood alone. The experts' weights are one too, with groups of equal size. With T =
// ng_group_tiles(), it differs from the tensors of quantize.h in this:
//
//   columnwise codes         those of [K, 128 T]. Each group starts at a multiple of 128, right after the one
//                            before, and zeros fill it to the next. Their blocks' scales are for that shape.
//   rowwise, square BLOCK    scale_inv is [T, ceil(K / 128)], with a row for each such 128
//   scale, scale_inv, amax   float32 [G], where there is one number for a tensor
//   column_sums              [G, K]
//
// What belongs to no group is undefined, and does not reach a product.
#ifndef NARROWGAUGE_GROUPED_H_
#define NARROWGAUGE_GROUPED_H_

#include "narrowgauge/quantize.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

// The groups' sizes, which may be zero. With neither kind of counts, they are equal.
typedef struct ng_groups {
  size_t struct_size;
  int64_t count;               // G.
  int64_t rows;                // M.
  const int64_t* host_counts;  // G numbers on the host, which must add up to M.
  // int32 or int64 [G], on the tensors' device. The CPU checks them as it does host_counts. A GPU takes a
  // negative count as 0 and cuts the groups off at M; rows that are left over belong to no group.
  const DLTensor* counts;
} ng_groups;

// T, the most runs of 128 rows that such groups can need. It does not depend on the counts' values.
ng_status ng_group_tiles(const ng_groups* groups, int64_t* tiles);

// A matrix or a vector for each group, all wide and of one shape and dtype. Set one of the two.
typedef struct ng_per_group {
  size_t struct_size;
  const DLTensor* stacked;       // [G, ...].
  const DLTensor* const* parts;  // G tensors, up to 1024.
} ng_per_group;

// Quantizes each group of x, which is wide [..., K] with M rows. The rows of y's columnwise codes must be
// contiguous, and aligned to 16 bytes.
ng_status ng_grouped_quantize(const DLTensor* x, const ng_groups* groups, const ng_output* y,
                              ng_stream stream);

// The same for the rows of matrices of one shape, as one matrix [M, K], such as the experts' weights.
// `groups` has no counts.
ng_status ng_grouped_quantize_matrices(const ng_per_group* x, const ng_groups* groups, const ng_output* y,
                                       ng_stream stream);

// One orientation of a grouped tensor. Wide values are never padded: rowwise they are [M, K], and columnwise
// [K, M], which is fastest as a transposed view.
typedef struct ng_grouped_operand {
  size_t struct_size;
  const ng_groups* groups;
  const ng_operand* values;
  const ng_per_group* matrices;  // For ng_grouped_gemm()'s b, in place of `values`. They are not transposed.
  int64_t columnwise;            // Flag.
} ng_grouped_operand;

typedef struct ng_grouped_gemm_options {
  size_t struct_size;
  // Optional, for ng_grouped_gemm(): [n] each, first rounded to the dtype of `out`.
  const ng_per_group* bias;
  int32_t accumulate;         // Flag, for ng_grouped_gemm_over_rows(): add to `out`. 16 bits may round twice.
  int32_t fast_accumulation;  // Flag, as for ng_gemm().
} ng_grouped_gemm_options;

// out[rows of g] = a[rows of g] * b_g^T + bias_g, summed in FP32 and rounded once. a is rowwise. b has groups
// of equal size: rowwise, for y = x w^T, or columnwise, for dx = dy w. They are both codes of one scaling, or
// both of one wide dtype. `out` is wide [..., n] with M rows, and those in no group become zero. `options` is
// optional.
ng_status ng_grouped_gemm(const ng_grouped_operand* a, const ng_grouped_operand* b,
                          const ng_grouped_gemm_options* options, const DLTensor* out, ng_stream stream);

// out_g = a_g * b_g^T, summed over the rows of g: dw = dy^T x. Both are columnwise, and have the same
// `groups`. An empty group's product is zero. A NULL among out's parts skips that group.
ng_status ng_grouped_gemm_over_rows(const ng_grouped_operand* a, const ng_grouped_operand* b,
                                    const ng_grouped_gemm_options* options, const ng_per_group* out,
                                    ng_stream stream);

// Copies each group of x, [..., K] of any dtype, to the same group of `out`, which pads or unpads them. A
// group that grows is filled up with zeros, and one that shrinks loses its last rows. Rows in no group are
// undefined.
ng_status ng_regroup(const DLTensor* x, const ng_groups* x_groups, const DLTensor* out,
                     const ng_groups* out_groups, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_GROUPED_H_
