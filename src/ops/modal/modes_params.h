#pragma once

#include "ops/conv/conv_params.h"

namespace ng {

// Poles and residues are read as filters whose taps are the modes.
struct ModesRef {
  FilterRef log_poles;
  FilterRef residues;

  NG_PORTABLE int count() const { return static_cast<int>(log_poles.taps); }

  // Never so negative that a multiple of it is infinite. The pole is zero either way, even in FP64.
  template <class R>
  NG_PORTABLE R log_pole(int channel, int mode) const {
    constexpr R kLeast = -1000;
    const R value = log_poles.at<R>(channel, mode);
    return value < kLeast ? kLeast : value;
  }

  template <class R>
  NG_PORTABLE R residue(int channel, int mode) const {
    return residues.at<R>(channel, mode);
  }
};

struct ModePartialsRef {
  PartialsRef log_poles;
  PartialsRef residues;

  template <class R>
  NG_PORTABLE void put(int64_t part, int channel, int mode, R log_pole, R residue) const {
    log_poles.put(part, channel, mode, log_pole);
    residues.put(part, channel, mode, residue);
  }
};

}  // namespace ng
