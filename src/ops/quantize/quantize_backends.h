#pragma once

#include "ops/quantize/quantize.h"
#include "ops/quantize/quantize_params.h"

namespace ng::ops {

// Which parts of WriterParams a pass over the tiles uses.
struct WriterParts {
  bool plain = false;
  bool fp8 = false;  // Computes and records the scale.
  bool rowwise = false;
  bool columnwise = false;
  bool amax = false;
  bool column_sums = false;
  bool aligned = false;  // Runs of eight columns can be stored as vectors.
};

void write_tiles_cpu(Program& program, const Producer& producer, const Arguments<WriterParams>& args,
                     const WriterParts& parts);
void write_tiles_cuda(Program& program, const Producer& producer, const Arguments<WriterParams>& args,
                      const WriterParts& parts);

// Whether runs of eight elements, which for FP8 are half a vector, can be stored whole.
bool takes_runs(const Tensor& matrix);
// Room for each tile's share of `column_sums`, if they are wanted.
Tensor column_partials(Program& program, const Producer& producer, const Tensor& column_sums);

// Which parts of BlockParams a pass over the tiles uses.
struct BlockParts {
  Blocks blocks = Blocks::kNone;  // kNone measures NVFP4's two amaxes, and writes nothing.
  bool plain = false;
  bool rowwise = false;
  bool columnwise = false;
  bool column_sums = false;
  bool stochastic = false;
  bool aligned = false;  // Runs of eight plain values can be stored as vectors.
};

// write() for the block recipes, to matrices with contiguous rows.
void write_blocks(Program& program, const Producer& producer, const Quantizer& quantizer, Outputs outputs);
void write_blocks_cpu(Program& program, const Producer& producer, const Arguments<BlockParams>& args,
                      const BlockParts& parts);
void write_blocks_cuda(Program& program, const Producer& producer, const Arguments<BlockParams>& args,
                       const BlockParts& parts);

// The largest of `amax` and the magnitudes of the values that are not NaN.
float largest_magnitude(const float* values, int64_t count, float amax);
// Raises *amax to `value`, from any thread.
void raise_amax(float* amax, float value);

}  // namespace ng::ops
