// A product on Hopper whose kernel also applies RoPE, and sorts the heads of packed QKV.
//
// Algorithm: the grouped product's, with the ending of ending.cuh. A thread takes two runs of a row that hold
//   each other's partners, in all of the tile's heads, so those share their sines and cosines.
// Traffic: only the rotated heads are written. Angles come from L2, once for each tile.
// Limits: one group, 16-bit results, heads of size 64 or 128, and a sum of at least four stages. The bits are
//   those of the product followed by rope.cu.
#include "ops/fused_gemm/ending.cuh"
#include "ops/rope/rope.cu"

namespace ng::grouped {

template <class Producer, int kSize>
struct Rotating;

template <class T, bool kInterleaved, bool kShifted, int kSize>
struct Rotating<Rope<T, kInterleaved, true, false, kShifted, 8>, kSize> {
  const GroupedGemmParams& p;
  const RopeParams& rope;
  const WriterParams& writer;

  __device__ void begin() const {}
  __device__ void end() const {}

  __device__ void take(const Work& work, const Halves& halves) const {
    Heads heads{};
    uint32_t kinds[3] = {};
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const HeadSource sorted = sorted_place(rope, work.col / kSize + h);
      heads.cols[h] = sorted.head * kSize;
#pragma unroll
      for (int kind = 0; kind < 3; ++kind)
        kinds[kind] |= (sorted.kind == kind && work.col + h * kSize < p.n) << h;
    }
    // Keys wait for a second round only if they have angles of their own.
    const MatrixRef(&tables)[2] = rope.angles;
    const bool same = tables[0].data == tables[1].data && tables[0].stride == tables[1].stride;
    const int rounds = same || kinds[1] == 0 ? 1 : 2;
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      const uint32_t with_angles = (round == 0 ? kinds[0] : 0) | (round == rounds - 1 ? kinds[1] : 0);
      heads.written = with_angles | (round == 0 ? kinds[2] : 0);
      heads.turning = rope.rotated > 0 ? with_angles : 0;
      write(work, halves, heads, tables[round]);
    }
  }

 private:
  static constexpr int kHeads = kTileCols / kSize;
  static constexpr int kRowThreads = kSize / 16;
  static constexpr int kRowsApart = kCrewThreads / kRowThreads;
  static constexpr int kRows = kTileRows / kRowsApart;  // A thread's.

  struct Heads {
    int cols[kHeads];  // In the result.
    uint32_t written;  // These have a bit for each.
    uint32_t turning;
  };

  __device__ void write(const Work& work, const Halves& halves, const Heads& heads,
                        const MatrixRef& table) const {
    uint32_t thread = threadIdx.x;
    pin(thread);  // Otherwise all addresses are kept from round to round, and spill.
    const int own = thread % kRowThreads * 8;
    const bool apart = !kInterleaved && 2 * own < rope.rotated;
    const int channels[2] = {apart ? own : 2 * own, apart ? own + rope.rotated / 2 : 2 * own + 8};
    // Rows that are read together lie four apart, and so in different banks.
    const int index = thread / kRowThreads;
    const int first_row = index / 8 * 8 + index % 2 * 4 + index % 8 / 2;

    Packed<float, 8> angles[kRows][2];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int token = work.row + min(first_row + i * kRowsApart, work.rows - 1);
      const int position = kShifted ? rope.positions.shifted(token) : rope.positions.grid.time(token);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const bool rotates = heads.turning != 0 && channels[r] < rope.rotated;
        angles[i][r] = load_angles<8>(static_cast<const float*>(table.data) + channels[r], table.stride,
                                      rotates ? position : kPaddingToken);
      }
    }
    sync_crew();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = first_row + i * kRowsApart;
      if (row < work.rows) write_row(halves, heads, row, work.row + row, channels, angles[i]);
    }
  }

  __device__ void write_row(const Halves& halves, const Heads& heads, int row, int token,
                            const int (&channels)[2], const Packed<float, 8> (&angles)[2]) const {
    Packed<T, 8> runs[kHeads][2];
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
        runs[h][r] = halves.run<T>(h * kSize / kHalf, row, h * kSize % kHalf + channels[r]);
    }
    if (heads.turning != 0) {
      Floats<8> cosines[2];
      Floats<8> sines[2];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float angle = reduce_angle(unpack(angles[i / 8])[i % 8]);
        cosines[i / 8][i % 8] = __cosf(angle);
        sines[i / 8][i % 8] = __sinf(angle);
      }
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        if ((heads.turning >> h & 1) == 0) continue;
        const Floats<8> x[2] = {unpack(runs[h][0]), unpack(runs[h][1])};
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          Floats<8> y;
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const float other = __fmul_rn(kInterleaved ? x[r][i ^ 1] : x[1 - r][i], sines[r][i]);
            y[i] = turned(x[r][i], cosines[r][i], other, (kInterleaved ? i % 2 : r) == 0);
          }
          if (channels[r] < rope.rotated) runs[h][r] = pack<T>(y);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kHeads; ++i) {
      if ((heads.written >> i / 2 & 1) != 0)
        store(writer.plain, token, heads.cols[i / 2] + channels[i % 2], runs[i / 2][i % 2]);
    }
  }
};

template <class C, class Producer, int kSize>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    multiply_and_rotate(const __grid_constant__ HopperParams hopper,
                        const __grid_constant__ GroupedGemmParams p, const __grid_constant__ RopeParams rope,
                        const __grid_constant__ WriterParams writer) {
  multiply_for<C, false>(Rotating<Producer, kSize>{p, rope, writer}, hopper, p);
}

}  // namespace ng::grouped
