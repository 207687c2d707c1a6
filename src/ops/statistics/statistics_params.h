// The statistics of a tile, which the CPU and the GPU gather with the same code.
#pragma once

#include "core/any_element.h"
#include "ops/statistics/strips_params.h"

// NOLINTBEGIN(*-c-arrays): NVRTC has no std::array.
namespace ng {

// include/narrowgauge/statistics.h says what each is. They are sums, then minima, then maxima.
enum Statistic : uint8_t {
  kStatTensors,
  kStatElements,
  kStatZeros,
  kStatNonfinite,
  kStatSum,
  kStatSumMagnitudes,
  kStatSumSquares,
  kStatUnderflows,
  kStatSaturations,
  kStatSquaredError,
  kStatMin,
  kStatLeastMagnitude,
  kStatMinScale,
  kStatMax,
  kStatMaxScale,
  kStatBlockRatio,
  kStatistics
};

inline constexpr int kStatisticsThreads = 256;

NG_PORTABLE double no_statistic(int which) {
  if (which < kStatMin) return 0.0;
  return which < kStatMax ? float_of(kInfinityBits) : -float_of(kInfinityBits);
}

NG_PORTABLE double joined(int which, double a, double b) {
  if (which < kStatMin) return a + b;
  const bool is_beyond = which < kStatMax ? b < a : b > a;
  return is_beyond ? b : a;
}

struct StatisticsParams {
  GroupedMatrix x;
  StripCodes codes;
  float largest_code;  // Infinite for wide values, which have neither a range nor scales.
  int64_t block_rows;  // Zero if no blocks are measured.
  int64_t block_cols;
  double* partials;  // [x.tiles(), kStatistics]
  double* records;   // [groups, kStatistics]

  // Joins `value`, which is that of all of a group's tiles, to its record. That is empty if `is_new`.
  NG_PORTABLE void record(int64_t group, int which, bool is_new, double value) const {
    double& entry = records[group * kStatistics + which];
    entry = joined(which, is_new ? no_statistic(which) : entry, which == kStatTensors ? 1.0 : value);
  }
};

// The largest magnitude of a run of values, and the least that is not zero.
struct Magnitudes {
  float least = float_of(kInfinityBits);
  float largest = 0.0F;

  NG_PORTABLE void add(float value) {
    largest = fmaxf(largest, fabsf(value));
    if (value != 0.0F) least = fminf(least, fabsf(value));
  }
  NG_PORTABLE double ratio() const { return least > kFloatMax ? 1.0 : double{largest} / least; }
};

// The blocks whose first element is in a tile.
class TileBlocks {
 public:
  NG_PORTABLE TileBlocks(const StatisticsParams& p, const StripTile& tile)
      : p_(p),
        group_(tile.group),
        first_down_(ceil_div(tile.row, p.block_rows)),
        first_across_(ceil_div(tile.col, p.block_cols)),
        down_(static_cast<int>(ceil_div(tile.row + tile.rows, p.block_rows) - first_down_)),
        across_(static_cast<int>(ceil_div(tile.col + tile.cols, p.block_cols) - first_across_)) {}

  NG_PORTABLE int count() const { return down_ * across_; }

  // Those of every `step`-th element of a block, from the `first` on.
  NG_PORTABLE Magnitudes magnitudes(int block, int first, int step) const {
    const int64_t row = (first_down_ + block / across_) * p_.block_rows;
    const int64_t col = (first_across_ + block % across_) * p_.block_cols;
    const auto rows =
        static_cast<uint32_t>(group_.rows - row < p_.block_rows ? group_.rows - row : p_.block_rows);
    const auto cols =
        static_cast<uint32_t>(p_.x.cols - col < p_.block_cols ? p_.x.cols - col : p_.block_cols);
    Magnitudes result;
    for (uint32_t i = first; i < rows * cols; i += step) {
      result.add(
          load_any<float>({p_.x.data, 0, p_.x.dtype}, 0, p_.x.index(group_, row + i / cols, col + i % cols)));
    }
    return result;
  }

 private:
  const StatisticsParams& p_;
  Group group_;
  int64_t first_down_;
  int64_t first_across_;
  int down_;
  int across_;
};

// Part of one tile. Sums are FP64, since the squares of FP32 numbers need its range.
class ValueTally {
 public:
  template <bool kCoded>
  NG_PORTABLE void add_strip(const StatisticsParams& p, const StripTile& tile, int index) {
    const bool columnwise = kCoded && p.codes.columnwise;
    const StripPlace place = tile.strip(index, columnwise);
    if (place.count <= 0) return;
    float x[kStrip];
    read_strip(p.x.data, p.x.dtype, p.x.index(tile.group, place.row, place.col),
               columnwise ? p.x.row_stride : p.x.col_stride, place.count, x);
    const int count = kCoded ? p.codes.count(place) : place.count;
    count_ += count;
    if constexpr (kCoded) {
      if (p.codes.hadamard) random_hadamard(x);
      float coded[kStrip];
      const float scale = p.codes.read(tile.group, place, coded);
      if (p.largest_code <= kFloatMax) {
        min_scale_ = fminf(min_scale_, scale);
        max_scale_ = fmaxf(max_scale_, scale);
      }
      // The value that a scale was made from may pass the limit by the rounding of that scale.
      const float limit = p.largest_code * scale * (1.0F + 0x1p-20F);
      for (int i = 0; i < kStrip; ++i) {
        if (i < count) add_code(x[i], coded[i], limit);
      }
    }
    for (int i = 0; i < kStrip; ++i) {
      if (i < count) add_value(x[i]);
    }
  }

  NG_PORTABLE void add_block(const Magnitudes& block) {
    block_ratio_ = joined(kStatBlockRatio, block_ratio_, block.ratio());
  }

  NG_PORTABLE void write(double* statistics) const {
    statistics[kStatTensors] = 0.0;
    statistics[kStatElements] = count_;
    statistics[kStatZeros] = zeros_;
    statistics[kStatNonfinite] = nonfinite_;
    statistics[kStatSum] = sum_;
    statistics[kStatSumMagnitudes] = sum_magnitudes_;
    statistics[kStatSumSquares] = sum_squares_;
    statistics[kStatUnderflows] = underflows_;
    statistics[kStatSaturations] = saturations_;
    statistics[kStatSquaredError] = squared_error_;
    statistics[kStatMin] = min_;
    statistics[kStatLeastMagnitude] = magnitudes_.least;
    statistics[kStatMinScale] = min_scale_;
    statistics[kStatMax] = max_;
    statistics[kStatMaxScale] = max_scale_;
    statistics[kStatBlockRatio] = block_ratio_;
  }

 private:
  NG_PORTABLE void add_value(float x) {
    zeros_ += x == 0.0F ? 1 : 0;
    nonfinite_ += fabsf(x) <= kFloatMax ? 0 : 1;
    const double wide = x;
    sum_ += wide;
    sum_magnitudes_ += fabs(wide);
    sum_squares_ += wide * wide;
    min_ = fminf(min_, x);
    max_ = fmaxf(max_, x);
    magnitudes_.add(x);
  }

  NG_PORTABLE void add_code(float x, float coded, float limit) {
    underflows_ += coded == 0.0F && fabsf(x) > 0.0F ? 1 : 0;
    saturations_ += coded != 0.0F && fabsf(x) > limit ? 1 : 0;
    const double error = double{coded} - x;
    squared_error_ += error * error;
  }

  int count_ = 0;
  int zeros_ = 0;
  int nonfinite_ = 0;
  int underflows_ = 0;
  int saturations_ = 0;
  double sum_ = 0.0;
  double sum_magnitudes_ = 0.0;
  double sum_squares_ = 0.0;
  double squared_error_ = 0.0;
  double block_ratio_ = no_statistic(kStatBlockRatio);
  float min_ = float_of(kInfinityBits);
  float max_ = -float_of(kInfinityBits);
  float min_scale_ = float_of(kInfinityBits);
  float max_scale_ = -float_of(kInfinityBits);
  Magnitudes magnitudes_;
};

}  // namespace ng
// NOLINTEND(*-c-arrays)
