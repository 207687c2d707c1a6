#include <algorithm>
#include <array>
#include <numbers>

#include "ops/quantize/quantize_params.h"
#include "ops/rope/rope_backends.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

using Row = std::array<float, kTileSize>;

// sin(angle + phase * pi), within 2e-7. The reduction is in FP64, since angles grow with the position.
float sine(float angle, double phase) {
  const double half_turns = angle * std::numbers::inv_pi + phase;
  const double shifted = half_turns + 0x1.8p52;
  const auto r = static_cast<float>((half_turns - (shifted - 0x1.8p52)) * std::numbers::pi);
  float series = -1.0F / 39916800.0F;
  for (const float term : {1.0F / 362880, -1.0F / 5040, 1.0F / 120, -1.0F / 6})
    series = series * r * r + term;
  const auto odd = static_cast<uint32_t>(std::bit_cast<uint64_t>(shifted)) << 31;
  return float_of(bits_of(r + series * r * r * r) ^ odd);
}

// Rotates `count` channels of one head, which y holds on entry. They lie in one half, or are whole pairs.
NG_VECTORISED void rotate_channels(const RopeParams& p, int64_t row, HeadSource source, int first, int count,
                                   float* __restrict y) {
  const MatrixRef& table = p.angles[source.kind];
  const float* angles = static_cast<const float*>(table.data) + position_of(p, row) * table.stride;
  const int64_t head_col = int64_t{source.head} * p.head_size.value;
  // The transpose of a rotation takes the sine, and the sign, of the partner.
  Row partners;
  Row sine_angles;
  if (p.interleaved) {
    Row window;  // A run may begin or end inside a pair.
    for (int done = 0; done < count;) {
      const int begin = (first + done) & ~1;
      const int end = std::min(begin + kTileSize, (first + count + 1) & ~1);
      cpu::load(p.x, row, head_col + begin, end - begin, window.data());
      for (; done < count && first + done < end; ++done) {
        const int partner = partner_of(p, first + done);
        partners[done] =
            (partner % 2 == 1) != p.backward ? -window[partner - begin] : window[partner - begin];
        sine_angles[done] = angles[p.backward ? partner : first + done];
      }
    }
  } else {
    const int partner = partner_of(p, first);
    const float sign = (first < partner) != p.backward ? -1.0F : 1.0F;
    cpu::load(p.x, row, head_col + partner, count, partners.data());
    for (int i = 0; i < count; ++i) partners[i] *= sign;
    std::copy_n(angles + (p.backward ? partner : first), count, sine_angles.data());
  }
  for (int i = 0; i < count; ++i)
    y[i] = y[i] * sine(angles[first + i], 0.5) + partners[i] * sine(sine_angles[i], 0);
}

}  // namespace

void rotate_cpu(const RopeParams& p, const Run& run) {
  for (int done = 0; done < run.count;) {
    const int col = static_cast<int>(run.col) + done;
    const HeadSource source = source_of(p, p.head_size.quotient(col));
    const int channel = p.head_size.remainder(col);
    const bool rotates = source.kind != 2 && channel < p.rotated;
    const int stretch = p.interleaved || channel >= p.rotated / 2 ? p.rotated : p.rotated / 2;
    const int count =
        std::min((rotates ? stretch : p.head_size.value) - channel, static_cast<int>(run.count) - done);
    float* y = run.values[0] + done;
    cpu::load(p.x, run.row, int64_t{source.head} * p.head_size.value + channel, count, y);
    if (rotates) rotate_channels(p, run.row, source, channel, count, y);
    done += count;
  }
}

}  // namespace ng::ops
