#include <algorithm>
#include <array>

#include "ops/quantize/quantize_params.h"
#include "ops/rope/rope_backends.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

using Row = std::array<float, kTileSize>;

// Rotates `count` channels of one head, which y holds on entry. They lie in one half, or are whole pairs.
NG_VECTORISED void rotate_channels(const RopeParams& p, int64_t row, HeadSource source, int first, int count,
                                   float* __restrict y) {
  const MatrixRef& table = p.angles[source.kind];
  const float* angles =
      static_cast<const float*>(table.data) + p.positions[static_cast<int>(row)] * table.stride;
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
  const bool is_padding = p.positions[static_cast<int>(run.row)] == kPaddingToken;
  for (int done = 0; done < run.count;) {
    const int col = static_cast<int>(run.col) + done;
    const HeadSource source = source_of(p, p.head_size.quotient(col));
    const int channel = p.head_size.remainder(col);
    const bool rotates = source.kind != 2 && channel < p.rotated && !is_padding;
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
