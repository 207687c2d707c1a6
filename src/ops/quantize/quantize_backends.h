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

// The largest of `amax` and the magnitudes of the values that are not NaN.
float largest_magnitude(const float* values, int64_t count, float amax);
// Raises *amax to `value`, from any thread.
void raise_amax(float* amax, float value);

}  // namespace ng::ops
