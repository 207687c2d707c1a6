// The producer of RoPE's gradient, with the queries' part taken from the sums of sm90_backward.cu.
//
// Algorithm: the block first scales and rounds its tile's queries into shared memory. A warp's reads are side
//   by side as the sums lie. RoPE then reads the queries there, and keys and values in global memory.
// Traffic: each pass of the writer reads the sums once, and their rounded values never reach memory.
// Limits: heads of size 64 or 128, and no groups of rows. The bits are those of finish_queries() followed by
//   rope.cu.
#include "ops/attention/query_sums_params.h"
#include "ops/attention/sm90_backward_params.h"
#include "ops/rope/rope.cu"

namespace ng::pipelined {

template <class Gradient, int kSize, int V>
struct SummedRope : Gradient {
  using Params = SummedRopeParams;
  using T = Gradient::Element;
  static constexpr int kStride = kTileSize + 8;  // Eight rows' words then fill the banks.

  MatrixRef x;
  int64_t row_mask = -1;

  __device__ static T* rounded() {
    __shared__ alignas(16) T values[kTileSize * kStride];
    return values;
  }

  __device__ static void gather(const Params& p, const TilePlace& place) {
    constexpr int kQueries = kTileElements / kSize;
    const int first_row = threadIdx.x / kWarpSize * kWarpRows + lane() / 4;
#pragma unroll
    for (int col = 0; col < kTileSize; col += 64) {
      const int whole_col = static_cast<int>(place.first_col) + col;
      const HeadSource source = source_of(p.rope, whole_col / kSize);
      if (col >= place.cols || source.kind != 0) continue;
      Packed<float, 2> pairs[2][8];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int token = static_cast<int>(place.first_row) + min(first_row + 8 * i, place.rows - 1);
        const uint32_t time = p.tokens.time(token);
        const int64_t tile =
            (p.tokens.sequence(token) * p.rope.query_heads + source.head) * p.query_tiles + time / kQueries;
        const uint32_t warp = (col % kSize / 64 * kQueries + time % kQueries) / kWarpRows;
        const float* own = p.sums + tile * kTileElements + warp * kWarpSums +
                           (time % 8 * 4 + lane() % 4) * 4 + time % kWarpRows / 8 * 2;
#pragma unroll
        for (int j = 0; j < 8; ++j) pairs[i][j] = load<float, 2>(own, j * kWarpSize * 4);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          store(rounded(), (first_row + 8 * i) * kStride + col + 8 * j + lane() % 4 * 2,
                pack<T>(unpack(pairs[i][j]) * p.scale));
        }
      }
    }
    __syncthreads();
  }

  __device__ SummedRope(const Params& p, int64_t col) : Gradient(p.rope, col), x(p.rope.x) {
    if (source_of(p.rope, static_cast<int>(col) / kSize).kind != 0) return;
    x = {rounded(), kStride};
    row_mask = kTileSize - 1;
    this->source_col = col % kTileSize;
  }

  __device__ Gradient::Loaded fetch(int64_t row) const { return this->fetch_from(x, row & row_mask, row); }
};

}  // namespace ng::pipelined
