// GEMM operands: a producer's values in the form that a quantizer gives them.
#pragma once

#include <string_view>

#include "ops/quantize/quantize.h"

namespace ng::ops {

// A matrix whose columns are the axis that a GEMM sums over.
struct Operand {
  Tensor data;       // High precision, or codes: FP8, or NVFP4's bytes.
  Tensor scale_inv;  // A value is its code times this: one number, or one for each block.
  // Codes: memory extends to multiples of kFp8Padding both ways, with zeros after each row.
  bool padded = false;
  Blocks blocks = Blocks::kNone;
  bool power_of_two = false;  // Every one of the blocks' FP32 scales is.
  Tensor amax;                // NVFP4: values are also multiplied by amax / kNvfp4Range.

  explicit operator bool() const { return static_cast<bool>(data); }
  bool is_quantized() const { return blocks != Blocks::kNone || is_fp8(data.dtype); }
  bool has_fp32_blocks() const { return blocks == Blocks::kFp8Runs || blocks == Blocks::kFp8Squares; }
  // The elements in a row. NVFP4's are whole blocks.
  int64_t length() const { return data.cols() * codes_per_byte(blocks); }
  // Checks its tensors against each other. `op` and `name` are for messages.
  void check(std::string_view op, std::string_view name) const;
  // The same values, with a scale for each row of a square block.
  Operand in_runs(Program& program) const;
  // The rows from `begin` on. Their padding is whatever follows them, so they can only be a GEMM's first
  // operand.
  Operand rows(Program& program, int64_t begin, int64_t count) const;
  void keep(Program& program) const;
};

// A matrix for the products that sum over its columns (rowwise) and over its rows (columnwise, transposed).
struct Quantized {
  Operand rowwise;
  Operand columnwise;
  Tensor scale;  // Per-tensor scaling's.
  Tensor amax;   // NVFP4's, before any transform.

  // Keeps what repeating() reads.
  void keep_scale(Program& program) const;
};

struct Usage {
  bool rowwise = false;
  bool columnwise = false;
  Tensor plain;        // As in Outputs.
  Tensor column_sums;  // As in Outputs.
  // Bytes, of storage_bytes(), to hold both orientations and the scales in place of temporaries.
  Tensor storage;
  const Groups* groups = nullptr;  // As in Outputs, for grouped_quantize() to set.
};

// Without quantization, both orientations are views of one matrix, which is the producer's source if
// possible.
Quantized quantize(Program& program, const Producer& producer, const Quantizer& quantizer,
                   const Usage& usage);

// Returns a contiguous tensor.
using Allocator = std::function<Tensor(DType, const Dims&)>;
// Room for the orientations that `usage` names, padded and laid out as GEMMs read them.
Quantized lay_out(const Allocator& allocate, const Quantizer& quantizer, int64_t rows, int64_t cols,
                  const Usage& usage);
// The same for the scales of one orientation alone, which has `rows` and `cols`.
Tensor lay_out_scales(const Allocator& allocate, Blocks blocks, int64_t rows, int64_t cols,
                      bool columnwise = false);
// Fills in `result`, and the plain values and column sums of `usage`. Both orientations are padded, or
// neither.
void quantize_into(Program& program, const Producer& producer, const Quantizer& quantizer,
                   const Quantized& result, const Usage& usage = {});

// The bytes of storage that hold all that `place` allocates, and a call of it that allocates from such
// storage.
int64_t bytes_taken_by(const std::function<void(const Allocator&)>& place);
void carve(const Tensor& storage, const std::function<void(const Allocator&)>& place);

int64_t storage_bytes(const Quantizer& quantizer, int64_t rows, int64_t cols);
// What quantize() left in `storage`.
Quantized stored(const Tensor& storage, const Quantizer& quantizer, int64_t rows, int64_t cols);

// A quantizer that gives the codes that `earlier` has or would have had, and records nothing.
Quantizer repeating(const Quantizer& quantizer, const Quantized& earlier);

// Hopper's block-scaled product wants both operands' rows to be a multiple of this.
inline constexpr int64_t kBlockRowPadding = 8;

}  // namespace ng::ops
