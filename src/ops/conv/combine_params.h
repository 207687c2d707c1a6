#pragma once

#include "ops/conv/conv_params.h"

namespace ng {

inline constexpr int kCombineThreads = 256;
inline constexpr int kCombinePiece = 512;  // The samples that a warp takes.

struct CombineParams {
  SignalRef a;
  SignalRef b;
  SignalRef c;
  SignalRef result;
  int64_t channels;
  int64_t length;
  int64_t rows;
};

// Computes the elements from `first` to `end`, `step` apart, of one row.
template <class T>
NG_PORTABLE void combine_row(const CombineParams& p, int64_t row, int64_t first, int64_t end, int step) {
  const int64_t batch = row / p.channels;
  const int64_t channel = row - batch * p.channels;
  for (int64_t time = first; time < end; time += step) {
    Real<T> value = to_real(*p.a.at<T>(batch, channel, time));
    if (p.b.data != nullptr) value *= to_real(*p.b.at<T>(batch, channel, time));
    if (p.c.data != nullptr) value += to_real(*p.c.at<T>(batch, channel, time));
    *p.result.at<T>(batch, channel, time) = from_real<T>(value);
  }
}

}  // namespace ng
