#pragma once

#include "ops/modal/modes_params.h"

namespace ng {

inline constexpr int kCarryThreads = 128;

struct CarryParams {
  ModesRef modes;  // Only the poles are read.
  SignalRef before;
  SignalRef added;  // That of the first stretch.
  int64_t stretch_stride;
  int64_t stretches;
  int64_t length;
  int64_t last_length;
  SignalRef after;
  int64_t channels;
  int64_t count;  // The elements of `after`.
};

// Horner's rule, in FP64, so that the number of stretches costs no accuracy.
template <class R>
NG_PORTABLE void carry_mode(const CarryParams& p, int64_t index) {
  const int mode = static_cast<int>(index % p.modes.count());
  const int64_t row = index / p.modes.count();
  const int channel = static_cast<int>(row % p.channels);
  const int64_t batch = row / p.channels;
  const auto log_pole = static_cast<double>(p.modes.log_pole<R>(channel, mode));
  const double decay = exp(log_pole * static_cast<double>(p.length));
  const double last_decay = exp(log_pole * static_cast<double>(p.last_length));
  double state = p.before.data == nullptr ? 0 : *p.before.at<R>(batch, channel, mode);
  for (int64_t i = 0; i < p.stretches; ++i) {
    const R added = p.added.at<R>(batch, channel, mode)[i * p.stretch_stride];
    state = (i + 1 < p.stretches ? decay : last_decay) * state + added;
  }
  *p.after.at<R>(batch, channel, mode) = static_cast<R>(state);
}

}  // namespace ng
