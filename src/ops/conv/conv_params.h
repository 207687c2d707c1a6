#pragma once

#ifdef __CUDACC_RTC__
#include "runtime/cuda/vectors.cuh"
#else
#include <cmath>
#endif

#include "core/divisor.h"
#include "core/math.h"

namespace ng {

// The most taps that a lane holds in registers: those of a whole filter, and of a mixer's projection.
inline constexpr int kMostShortTaps = 12;
inline constexpr int kMostProjectionTaps = 32;
// A longer filter is applied this many taps at a time.
inline constexpr int kMostTapsAtOnce = 256;
// A warp takes this much of a row at a time.
inline constexpr int kConvTileBytes = 2048;
// Channel-last kernels load this many time steps at once.
inline constexpr int kColumnGroup = 8;
inline constexpr int kColumnThreads = 128;

// The largest power of two in FP16.
inline constexpr float kFloat16Room = 0x1p15F;

// [batch, channels, length]. A null `data` means that it is absent, here and below.
struct SignalRef {
  void* data;
  int64_t batch_stride;
  int64_t channel_stride;
  int64_t time_stride;

  template <class T>
  NG_PORTABLE T* at(int64_t batch, int64_t channel, int64_t time = 0) const {
    return static_cast<T*>(data) + batch * batch_stride + channel * channel_stride + time * time_stride;
  }
};

// A signal and its state, which holds the times from -history to -1.
struct StatefulRef {
  SignalRef now;
  SignalRef before;
};

// A filter in FIR order, or a vector as a filter of one tap. Kernels are not specialised on its type.
struct FilterRef {
  const void* data;
  int64_t row_stride;
  int64_t tap_stride;
  int64_t taps;
  Divisor group;  // Channels to a row.
  DType dtype;

  // Zero if the filter has no such tap.
  template <class R>
  NG_PORTABLE R at(int channel, int64_t tap = 0) const {
    const int64_t index = group.quotient(channel) * row_stride + tap * tap_stride;
    if constexpr (kSame<R, double>) {
      return tap < taps ? static_cast<const double*>(data)[index] : 0;
    } else {
      // No branch, so that a kernel's loads of taps overlap.
      const bool whole = dtype == DType::kFloat32;
      const float value = tap < taps && whole ? static_cast<const float*>(data)[index] : 0;
      const uint16_t bits = tap < taps && !whole ? static_cast<const uint16_t*>(data)[index] : 0;
#ifdef __CUDACC_RTC__
      const float half =
          dtype == DType::kBFloat16 ? unpack_element<bf16>(bits, 0) : unpack_element<f16>(bits, 0);
#else
      const float half = dtype == DType::kBFloat16 ? bf16{{bits}}.decode() : f16{{bits}}.decode();
#endif
      return whole ? value : half;
    }
  }
};

// Each channel's share of a filter's gradient, from each part of the batch and length. As a matrix it has a
// column for each element of the filter.
struct PartialsRef {
  void* data;
  int64_t stride;  // Of that matrix.
  int64_t tap_stride;
  int64_t taps;
  Divisor group;

  template <class R>
  NG_PORTABLE void put(int64_t part, int channel, int64_t tap, R value) const {
    if (tap >= taps) return;
    const int64_t row = part * group.value + group.remainder(channel);
    static_cast<R*>(data)[row * stride + group.quotient(channel) * taps + tap * tap_stride] = value;
  }
};

// Each row's times from `begin` to `length` are cut into spans, which are the units of parallel work.
struct ConvExtent {
  int64_t batch;
  int64_t length;
  int64_t history;
  int64_t begin;  // Negative where a gradient reaches into the state.
  int64_t span;
  Divisor spans;
  Divisor channels;
};

// What is made of a convolution's sums, once the bias is added.
enum class Finish : uint8_t { kNone, kSilu, kSiluSlope };

struct ConvParams {
  ConvExtent extent;
  StatefulRef x;
  StatefulRef y;  // The result, or in a backward pass its gradient.
  FilterRef weight;
  FilterRef bias;
  // Packed input: each token's sequence, counted from 1. Padding has 0. Rows are aligned.
  const uint32_t* sequences;
  int64_t sequences_stride;
  Finish finish;  // Read by the CPU back end.
  DType dtype;

  // If present, y is what scaled_product() made of the result's gradient and SiLU's slopes.
  const float* peaks;
  StatefulRef grad_x;
  PartialsRef grad_weight;
  PartialsRef grad_bias;
};

struct B2bParams {
  ConvExtent extent;  // Of y.
  StatefulRef x;
  StatefulRef y;  // The result, or in a backward pass its gradient.
  FilterRef projection;
  FilterRef mixer;
  FilterRef skip;
  DType dtype;

  StatefulRef grad_x;
  PartialsRef grad_projection;
  PartialsRef grad_mixer;
  PartialsRef grad_skip;
};

// A token's sequence, as it is compared with its neighbours': padding matches nothing.
NG_PORTABLE uint32_t sought(uint32_t sequence) { return sequence == 0 ? ~0U : sequence; }

template <class R>
NG_PORTABLE R finished(Finish finish, R x) {
  if (finish == Finish::kNone) return x;
  R gate;
  if constexpr (kSame<R, double>) {
    gate = 1 / (1 + exp(-x));
  } else {
    gate = sigmoid(x);
  }
  return finish == Finish::kSilu ? x * gate : gate + gate * x * (1 - gate);
}

}  // namespace ng
