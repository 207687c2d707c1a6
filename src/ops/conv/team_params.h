// The layout of a team's shared memory, which the host must know too. team.cuh says what a team is.
#pragma once

#include "ops/conv/conv_params.h"

namespace ng {

// The bytes between each `width` rows of a panel, which put the runs of neighbouring threads in different
// banks.
NG_PORTABLE constexpr int64_t panel_skew(int64_t rows, int64_t row_bytes, int64_t width) {
  const int64_t across = rows / width;
  const int64_t step = width * row_bytes / 16 % 8;
  const int64_t odd = width == 8 ? 3 : step | 1;
  const int64_t wanted = 8 % across == 0 ? 8 / across : odd;
  return (wanted - step + 8) % 8 * 16;
}

// Whole vectors are copied to a stage while the panel is in use.
inline constexpr int kStagedWidth = 8;

// With the stage, which holds `times`.
NG_PORTABLE constexpr int64_t panel_bytes(int64_t rows, int64_t row_bytes, int64_t width, int64_t times) {
  return rows * row_bytes + (rows / width - 1) * panel_skew(rows, row_bytes, width) +
         (width == kStagedWidth ? 2 * rows * times : 0);
}

inline constexpr int kTeamTile = kConvTileBytes / 2;

// A strip of a tile and `halo` more samples, without and with the padding that tensor cores need.
NG_PORTABLE constexpr int64_t strip_bytes(int64_t halo) { return kConvTileBytes + 2 * halo; }
NG_PORTABLE constexpr int64_t padded_strip_bytes(int64_t halo) {
  return strip_bytes(halo) + strip_bytes(halo) / 128 * 16;
}

NG_PORTABLE constexpr int64_t long_conv_team_bytes(int64_t warps, int64_t width, int64_t taps,
                                                   bool backward) {
  return panel_bytes(warps, padded_strip_bytes(taps), width, kTeamTile + taps) +
         (backward ? panel_bytes(warps, padded_strip_bytes(0), width, kTeamTile) : 0) +
         warps * 2 * (taps + 16);
}

NG_PORTABLE constexpr int64_t b2b_team_bytes(int64_t warps, int64_t width, int64_t projection_taps,
                                             int64_t taps, bool backward) {
  const int64_t halo = round_up(projection_taps - 1, 8) + taps;
  const int64_t x =
      panel_bytes(3 * warps, strip_bytes(halo), width, halo + kTeamTile + (backward ? taps : 0));
  if (!backward) return x + panel_bytes(warps, padded_strip_bytes(taps), width, kTeamTile + taps);
  return x + panel_bytes(warps, strip_bytes(taps), width, kTeamTile + taps) +
         2 * warps * padded_strip_bytes(taps);
}

}  // namespace ng
