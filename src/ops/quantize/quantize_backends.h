#pragma once

#include "ops/quantize/grouping_params.h"
#include "ops/quantize/quantize.h"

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
                     const WriterParts& parts, const Arguments<Grouping>& grouping);
void write_tiles_cuda(Program& program, const Producer& producer, const Arguments<WriterParams>& args,
                      const WriterParts& parts, const Arguments<Grouping>& grouping);

// Whether runs of eight elements, which for FP8 are half a vector, can be stored whole.
bool takes_runs(const Tensor& matrix);
// Room for each tile's share of the column sums, if they are wanted, and the step that adds those up.
Tensor column_partials(Program& program, const Producer& producer, const Outputs& outputs);
void finish_column_sums(Program& program, const Tensor& partials, const Outputs& outputs);

// All but the strides, which come from group_stride(). It is blank for a dense matrix.
Arguments<Grouping> grouping_of(const Producer& producer, const Outputs& outputs);
inline int64_t group_stride(const Tensor& numbers) { return numbers.rank() == 1 ? numbers.stride(0) : 0; }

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
                      const BlockParts& parts, const Arguments<Grouping>& grouping);
void write_blocks_cuda(Program& program, const Producer& producer, const Arguments<BlockParams>& args,
                       const BlockParts& parts, const Arguments<Grouping>& grouping);

// A tile for the CPU to write. A dense matrix is one group that starts at row 0.
struct HostTile {
  Group group;
  int64_t row;  // Within the group.
  int64_t col;
};
// Calls `write` for each tile, on several threads.
void for_each_tile(int64_t rows, int64_t cols, const GroupsRef& groups,
                   const std::function<void(const HostTile&)>& write);

// The largest of `amax` and the magnitudes of the values that are not NaN.
float largest_magnitude(const float* values, int64_t count, float amax);
// Raises *amax to `value`, from any thread.
void raise_amax(float* amax, float value);

}  // namespace ng::ops
