#pragma once

#include "ops/conv/conv_params.h"
#include "ops/integers_params.h"

namespace ng {

inline constexpr int kUpdateThreads = 128;

struct IndicesRef {
  const void* data;
  int64_t stride;
  bool is_int32;

  NG_PORTABLE int64_t operator[](int64_t i) const { return integer_at(data, is_int32, i * stride); }
};

struct ConvUpdateParams {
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

// A channel's new samples, and before them those of its state.
template <class T>
struct Timeline {
  const ConvUpdateParams& p;
  T* x;
  T* state;
  int64_t head;  // The slot that time 0 would take. A state that shifts is a ring that stands at 0.

  NG_PORTABLE T operator[](int64_t t) const {
    if (t >= 0) return x[t * p.x.time_stride];
    return state[(head + t + (head + t < 0 ? p.slots : 0)) * p.state.time_stride];
  }

  NG_PORTABLE void write_ring() const {
    for (int64_t t = 0, slot = head; t < p.length; ++t, slot = slot + 1 == p.slots ? 0 : slot + 1) {
      state[slot * p.state.time_stride] = (*this)[t];
    }
  }

  NG_PORTABLE void shift() const {
    for (int64_t slot = 0; slot < p.slots; ++slot)
      state[slot * p.state.time_stride] = (*this)[slot + p.length - p.slots];
  }
};

// One channel of one batch index, on either device. kTaps is the filter's width, or 0 to read it from p.
template <class T, int kTaps = 0>
NG_PORTABLE void update_channel(const ConvUpdateParams& p, int64_t batch, int channel) {
  using R = Real<T>;
  const int64_t row = p.rows.data == nullptr ? batch : p.rows[batch];
  if (row < 0 || row >= p.state_rows) {
    const T filler = from_real<T>(row < 0 ? 0 : float_of(0x7FFFFFFFU));
    for (int64_t t = 0; t < p.length; ++t) *p.y.at<T>(batch, channel, t) = filler;
    return;
  }
  const bool is_ring = p.positions.data != nullptr && p.slots > 0;
  const int64_t head = is_ring ? p.positions[batch] % p.slots : 0;
  const Timeline<T> samples{p, p.x.at<T>(batch, channel), p.state.at<T>(row, channel),
                            head < 0 ? head + p.slots : head};
  const int64_t taps = kTaps > 0 ? kTaps : p.weight.taps;
  for (int64_t t = 0; t < p.length; ++t) {
    R sum = p.bias.at<R>(channel);
    for (int64_t j = 0; j < taps; ++j) sum += p.weight.at<R>(channel, j) * to_real(samples[t - j]);
    *p.y.at<T>(batch, channel, t) = from_real<T>(finished(p.finish, sum));
  }
  return is_ring ? samples.write_ring() : samples.shift();
}

}  // namespace ng
