// The producer of RoPE or of its gradient, which also moves heads between the two orders of packed QKV.
//
// Algorithm: a thread loads its own channels and their partners, which a neighbour brings into L1 anyway.
// Sines
//   and cosines are computed from the angles, which stay in L2 and are half the bytes of a table of both.
// Limits: within 1e-6 of the exact sine for angles up to 2^24.
#include "ops/quantize/tile.cuh"
#include "ops/rope/rope_params.h"

namespace ng {

// The equivalent angle near [-pi, pi], where the special-function unit is accurate.
__device__ inline float reduce_angle(float angle) {
  const float turns = nearest_integer(angle * 0.159154943F);
  return fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, angle));
}

template <class T, bool kInterleaved, bool kBackward, int V>
struct Rope {
  using Params = RopeParams;
  static constexpr int kWidth = V;
  static constexpr int kHalves = 1;
  static constexpr bool kHoldsPairs = kInterleaved && V > 1;

  struct Loaded {
    Packed<T, V> runs[kHoldsPairs ? 1 : 2];
  };

  const Params& p;
  int source_col;
  int to_partner;  // Columns from the run to its partners; zero where nothing rotates.
  const float* angles;
  int64_t angle_stride;

  __device__ Rope(const Params& params, int64_t col) : p(params) {
    const HeadSource source = source_of(p, static_cast<int>(col) / p.head_size);
    const int channel = static_cast<int>(col) % p.head_size;
    source_col = source.head * p.head_size + channel;
    to_partner = source.kind != 2 && channel < p.rotated ? partner_of(p, channel) - channel : 0;
    angles = static_cast<const float*>(p.angles[source.kind % 2].data) + channel;
    angle_stride = p.angles[source.kind % 2].stride;
  }

  __device__ Loaded fetch(int64_t row) const {
    Loaded loaded{load<T, V>(p.x, row, source_col)};
    if constexpr (!kHoldsPairs) loaded.runs[1] = load<T, V>(p.x, row, source_col + to_partner);
    return loaded;
  }

  __device__ void produce(const Loaded& loaded, int64_t row, Floats<V>* y) const {
    const Floats<V> x = y[0] = unpack(loaded.runs[0]);
    if (to_partner == 0) return;
    const Floats<V> partners = unpack(loaded.runs[!kHoldsPairs]);
    const float* row_angles = angles + position_of(p, row) * angle_stride;
    const Floats<V> own = unpack(load_constant<float, V>(row_angles));
    // The transpose of a rotation takes the sine, and the sign, of the partner.
    const Floats<V> other =
        kBackward && !kHoldsPairs ? unpack(load_constant<float, V>(row_angles + to_partner)) : own;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const int partner = kHoldsPairs ? i ^ 1 : i;
      const bool lower = kHoldsPairs ? i % 2 == 0 : to_partner > 0;
      const float sine = __sinf(reduce_angle(other[kBackward ? partner : i]));
      y[0][i] = fmaf(partners[partner] * sine, lower != kBackward ? -1.0F : 1.0F,
                     x[i] * __cosf(reduce_angle(own[i])));
    }
  }
};

}  // namespace ng
