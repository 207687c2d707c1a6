// GEMM operands: a producer's values in the form that a quantizer gives them.
#pragma once

#include "ops/quantize/quantize.h"

namespace ng::ops {

// A matrix whose columns are the axis that a GEMM sums over.
struct Operand {
  Tensor data;       // High precision with any strides, or FP8 with contiguous rows.
  Tensor scale_inv;  // FP8: the value is data * scale_inv.
  bool padded =
      false;  // FP8: memory extends to multiples of kFp8Padding both ways, with zeros after each row.

  explicit operator bool() const { return static_cast<bool>(data); }
  // The rows from `begin` on. Their padding is whatever follows them, so they can only be a GEMM's first
  // operand.
  Operand rows(int64_t begin, int64_t count) const {
    return {data.slice(0, begin, count), scale_inv, padded};
  }
  void keep(Program& program) const;
};

// A matrix for the products that sum over its columns (rowwise) and over its rows (columnwise, transposed).
struct Quantized {
  Operand rowwise;
  Operand columnwise;
  Tensor scale;
};

struct Usage {
  bool rowwise = false;
  bool columnwise = false;
  Tensor plain;        // As in Outputs.
  Tensor column_sums;  // As in Outputs.
  // Bytes, of storage_bytes(), to hold both orientations and the scales in place of temporaries.
  Tensor storage;
};

// Without quantization, both orientations are views of one matrix, which is the producer's source if
// possible.
Quantized quantize(Program& program, const Producer& producer, const Quantizer& quantizer,
                   const Usage& usage);

int64_t storage_bytes(int64_t rows, int64_t cols);
// What quantize() left in `storage`.
Quantized stored(const Tensor& storage, DType format, int64_t rows, int64_t cols);

// A quantizer that gives the codes of `earlier` again, and records nothing.
Quantizer repeating(const Quantizer& quantizer, const Quantized& earlier);

}  // namespace ng::ops
