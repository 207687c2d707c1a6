#pragma once

#include "ops/conv/conv_params.h"

namespace ng {

inline constexpr int kUpdateThreads = 128;

struct IndicesRef {
  const void* data;
  int64_t stride;
  bool is_int32;

  NG_PORTABLE int64_t operator[](int64_t i) const {
    return is_int32 ? static_cast<const int32_t*>(data)[i * stride]
                    : static_cast<const int64_t*>(data)[i * stride];
  }
};

struct UpdateParams {
  SignalRef x;
  SignalRef y;
  SignalRef state;
  FilterRef weight;
  FilterRef bias;
  IndicesRef positions;
  IndicesRef rows;
  int64_t batch;
  int64_t length;
  int64_t state_rows;
  int64_t slots;
  Divisor channels;
  Finish finish;
};

// One channel of one batch index, on either device. kTaps is the filter's width, or 0 to read it from p.
template <class T, int kTaps = 0>
NG_PORTABLE void update_channel(const UpdateParams& p, int64_t batch, int channel) {
  using R = Real<T>;
  const int64_t row = p.rows.data == nullptr ? batch : p.rows[batch];
  if (row < 0 || row >= p.state_rows) {
    const T filler = from_real<T>(row < 0 ? 0 : float_of(0x7FFFFFFFU));
    for (int64_t t = 0; t < p.length; ++t) *p.y.at<T>(batch, channel, t) = filler;
    return;
  }
  // The slot that time 0 would take. A state that shifts is a ring that stands at 0 until it is written.
  const bool is_ring = p.positions.data != nullptr && p.slots > 0;
  int64_t head = is_ring ? p.positions[batch] % p.slots : 0;
  head += head < 0 ? p.slots : 0;
  const auto sample = [&](int64_t t) {
    return t >= 0 ? p.x.at<T>(batch, channel, t)
                  : p.state.at<T>(row, channel, head + t + (head + t < 0 ? p.slots : 0));
  };

  const int64_t taps = kTaps > 0 ? kTaps : p.weight.taps;
  for (int64_t t = 0; t < p.length; ++t) {
    R sum = p.bias.at<R>(channel);
    for (int64_t j = 0; j < taps; ++j) sum += p.weight.at<R>(channel, j) * to_real(*sample(t - j));
    *p.y.at<T>(batch, channel, t) = from_real<T>(finished(p.finish, sum));
  }
  if (is_ring) {
    for (int64_t t = 0; t < p.length; ++t, head = head + 1 == p.slots ? 0 : head + 1) {
      *p.state.at<T>(row, channel, head) = *sample(t);
    }
  } else {
    for (int64_t slot = 0; slot < p.slots; ++slot) {
      *p.state.at<T>(row, channel, slot) = *sample(slot + p.length - p.slots);
    }
  }
}

}  // namespace ng
