#pragma once

#include "core/any_element.h"
#include "ops/statistics/strips_params.h"

// NOLINTBEGIN(*-c-arrays): NVRTC has no std::array.
namespace ng {

// The transform is orthogonal, so this multiplies by its transpose. The compiler works out the matrix.
NG_PORTABLE void undo_random_hadamard(float* x) {
  float original[kStrip];
  for (int i = 0; i < kStrip; ++i) {
    float row[kStrip];
    for (int j = 0; j < kStrip; ++j) row[j] = i == j ? 1.0F : 0.0F;
    random_hadamard(row);
    original[i] = 0.0F;
    for (int j = 0; j < kStrip; ++j) original[i] += row[j] * x[j];
  }
  for (int i = 0; i < kStrip; ++i) x[i] = original[i];
}

struct RestoreParams {
  StripCodes codes;
  GroupedMatrix out;

  NG_PORTABLE void restore_strip(const StripTile& tile, int index) const {
    const StripPlace place = tile.strip(index, codes.columnwise);
    if (place.count <= 0) return;
    float values[kStrip];
    codes.read(tile.group, place, values);
    if (codes.hadamard) undo_random_hadamard(values);
    const MatrixRef line{out.data, codes.columnwise ? out.row_stride : out.col_stride, out.dtype};
    const int64_t first = out.index(tile.group, place.row, place.col);
    for (int i = 0; i < kStrip; ++i) {
      if (i < place.count) store_any(line, i, first, values[i]);
    }
  }
};

}  // namespace ng
// NOLINTEND(*-c-arrays)
