// A matrix that a framework keeps as codes and scales, from one pass to the next.
//
// Its codes are contiguous bytes without padding, so that a range of elements is a range of bytes, which
// ranks can gather. Its scales are whole allocations in the layout that GEMMs read.
#pragma once

#include "layers/pass.h"
#include "ops/quantize/operand.h"

namespace ng::layers {

class StoredMatrix {
 public:
  // One orientation, which is absent if `data` is.
  struct Lines {
    Tensor data;
    Tensor scale_inv;
    Tensor amax;  // NVFP4's.
  };

  // `scale` is per-tensor scaling's.
  StoredMatrix(std::string op, const ops::Quantizer& quantizer, int64_t rows, int64_t cols,
               const Lines& rowwise, const Lines& columnwise, const Tensor& scale);

  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  const ops::Quantizer& quantizer() const { return quantizer_; }
  const ops::Quantized& codes() const { return codes_; }
  // Whether these codes can stand for those that `other` would write.
  bool has_format_of(const ops::Quantizer& other) const;

  StoredMatrix transposed() const;
  // The values of the rowwise codes, or else of the columnwise ones.
  ops::Producer values(Program& program, DType dtype) const;
  // A quantizer that gives values() their codes again, in either orientation. Where a scale serves a square,
  // or the whole matrix, that loses nothing.
  ops::Quantizer repeating() const { return ops::repeating(quantizer_, codes_); }
  // An orientation that is not stored is made from the other.
  ops::Operand rowwise(Program& program) const { return transposed().columnwise(program); }
  ops::Operand columnwise(Program& program) const;
  void keep(Program& program) const;

 private:
  std::string op_;
  ops::Quantizer quantizer_;
  int64_t rows_;
  int64_t cols_;
  ops::Quantized codes_;
};

// Quantizes `values` for storing. The results are the Lines of each orientation that `usage` names, without
// those that the format lacks, and then per-tensor scaling's scale.
void plan_store(Pass& pass, const ops::Producer& values, const ops::Quantizer& quantizer,
                const ops::Usage& usage);

// The scales of `rows` lines of `cols` elements, as a view of the allocation that stores them.
Tensor stored_scales(std::string_view op, const Tensor& allocation, Blocks blocks, int64_t rows, int64_t cols,
                     bool columnwise = false);
// Stored bytes, as codes or scales of type `dtype`.
Tensor retyped(Tensor bytes, DType dtype);

}  // namespace ng::layers
