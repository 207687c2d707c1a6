// The producer of RoPE or of its gradient, which also moves heads between the two orders of packed QKV.
//
// Algorithm: sines and cosines are computed from the angles, which stay in L2 and are half the bytes of a
//   table of both. A channel's partner is in the same run for interleaved pairs, and a shuffle away if heads
//   do not straddle tiles; otherwise it is loaded, and in backward its angle is too.
// Limits: within 1e-6 of the exact sine for angles up to 2^24.
#include "ops/quantize/tile.cuh"
#include "ops/rope/angles.cuh"

namespace ng {

template <class T, bool kInterleaved, bool kHeadsFitTiles, bool kBackward, bool kShifted, int V>
struct Rope {
  using Params = RopeParams;
  using Element = T;
  static constexpr int kWidth = V;
  static constexpr int kHalves = 1;
  static constexpr bool kShuffles = true;
  static constexpr int kLeastBlocks = sizeof(T) == 2 && kHeadsFitTiles ? 3 : 0;
  static constexpr bool kHoldsPartners = kInterleaved && V > 1;
  static constexpr bool kLoadsPartners = !kHoldsPartners && !(kHeadsFitTiles && V > 1);

  struct Loaded {
    Packed<T, V> runs[1 + kLoadsPartners];
    Packed<float, V> angles;
  };

  const Params& p;
  int source_col;
  int to_partner;  // Columns from the run to its partners; zero where nothing rotates.
  const float* angles;
  int64_t angle_stride;

  __device__ Rope(const Params& params, int64_t col) : p(params) {
    const HeadSource source = source_of(p, p.head_size.quotient(static_cast<int>(col)));
    const int channel = p.head_size.remainder(static_cast<int>(col));
    source_col = source.head * p.head_size.value + channel;
    to_partner = source.kind != 2 && channel < p.rotated ? partner_of(p, channel) - channel : 0;
    angles = static_cast<const float*>(p.angles[source.kind % 2].data) + channel;
    angle_stride = p.angles[source.kind % 2].stride;
  }

  __device__ Packed<float, V> angles_of(int64_t row, int offset) const {
    const TokenPositions& positions = p.positions;
    if constexpr (kShifted) {  // produce() is also called past the last row.
      const int position = positions.shifted(min(static_cast<uint32_t>(row), positions.grid.rows() - 1U));
      return load_angles<V>(angles + offset, angle_stride, to_partner == 0 ? kPaddingToken : position);
    }
    if (to_partner == 0) return {};
    return load<float, V>(angles, positions.grid.time(static_cast<int>(row)) * angle_stride + offset);
  }

  // For a `row` whose values are line `line` of x.
  __device__ Loaded fetch_from(const MatrixRef& x, int64_t line, int64_t row) const {
    Loaded loaded{{load<T, V>(x, line, source_col)}, angles_of(row, 0)};
    if constexpr (kLoadsPartners) loaded.runs[1] = load<T, V>(x, line, source_col + to_partner);
    return loaded;
  }
  __device__ Loaded fetch(int64_t row) const { return fetch_from(p.x, row, row); }

  // What the partner of element i has in `values`.
  __device__ float from_partner(const Floats<V>& values, int i) const {
    if constexpr (kHoldsPartners) return values[i ^ 1];
    return __shfl_sync(kWholeWarp, values[i], threadIdx.x + to_partner / V);
  }

  __device__ void produce(const Loaded& loaded, int64_t row, Floats<V>* y) const {
    const Floats<V> x = y[0] = unpack(loaded.runs[0]);
    if (!__any_sync(kWholeWarp, to_partner != 0)) return;
    Floats<V> own = unpack(loaded.angles);
    Floats<V> offered = x;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      own[i] = reduce_angle(own[i]);
      // The transpose of a rotation takes the sine, and the sign, of the partner.
      if constexpr (kBackward) offered[i] *= __sinf(own[i]);
    }
    Floats<V> taken = unpack(loaded.runs[kLoadsPartners]);
    const Floats<V> other = kLoadsPartners && kBackward ? unpack(angles_of(row, to_partner)) : own;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if constexpr (!kLoadsPartners) taken[i] = from_partner(offered, i);
      if constexpr (!kBackward) taken[i] = __fmul_rn(taken[i], __sinf(own[i]));
      if constexpr (kLoadsPartners && kBackward) taken[i] *= __sinf(reduce_angle(other[i]));
      const bool lower = kHoldsPartners ? i % 2 == 0 : to_partner > 0;
      if (to_partner != 0) y[0][i] = turned(x[i], __cosf(own[i]), taken[i], lower != kBackward);
    }
  }
};

}  // namespace ng
