// The passes over the queries before and after sm90_backward.cu. A block takes a tile.
//
// Traffic: out and grad_out are read once. The FP32 sums are read once.
#include "core/math.h"
#include "ops/attention/sm90_backward_sums.cuh"
#include "ops/attention/sm90_tiles.cuh"

namespace ng::pipelined {

template <int kSize>
struct QueryTile {
  static constexpr int kQueries = kTileElements / kSize;

  int sequence;
  int head;
  int first_row;

  __device__ QueryTile(const AttentionParams& p, const BackwardParams& own, uint32_t index)
      : sequence(index / own.query_tiles / static_cast<uint32_t>(p.query_heads)),
        head(index / own.query_tiles % static_cast<uint32_t>(p.query_heads)),
        first_row(index % own.query_tiles * kQueries) {}
};

// Writes the statistics, and clears the sums that no block of keys will. It goes backwards, so that L2 still
// holds what is needed first.
template <class T, int kSize>
__global__ void __launch_bounds__(kAroundThreads)
    prepare_queries(const __grid_constant__ AttentionParams p, const __grid_constant__ BackwardParams own) {
  constexpr int kQueries = QueryTile<kSize>::kQueries;
  constexpr int kLanes = kSize / 8;  // To a row.
  constexpr int kRounds = kTileElements / 8 / kAroundThreads;
  wait_for_earlier_kernels();
  const int64_t index = gridDim.x - 1 - blockIdx.x;
  const QueryTile<kSize> tile(p, own, index);
  const auto row_of = [&](int round) {
    return static_cast<int>(round * kAroundThreads + threadIdx.x) / kLanes;
  };

  Packed<T, 8> out[kRounds];
  Packed<T, 8> grad_out[kRounds];
  float levels[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = min(tile.first_row + row_of(round), static_cast<int>(p.queries.rows) - 1);
    const auto run = [&](const HeadsRef& heads) {
      return load<T, 8>(heads.first.data,
                        heads.offset(tile.sequence, tile.head, row) + threadIdx.x % kLanes * 8);
    };
    out[round] = run(p.out);
    grad_out[round] = run(p.grad_out);
    levels[round] = p.log_sum_exp[p.row_of(tile.sequence, tile.head, row)] * kLog2E;
  }
  const int last_row = min(tile.first_row + kQueries, static_cast<int>(p.queries.rows)) - 1;
  const bool is_blind =
      Tiles::holding(tile.first_row + own.reach.least, last_row + own.reach.most, p.keys.rows, kKeys).end ==
      0;
  if (is_blind) clear_sums<kAroundThreads>(own, index);
  if (threadIdx.x == 0) own.states[index] = is_blind ? kCleared : kStale;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    float delta = 0.0F;
#pragma unroll
    for (int i = 0; i < 8; ++i) delta = fmaf(unpack(out[round])[i], unpack(grad_out[round])[i], delta);
    delta = warp_reduce<Sum, kLanes>(delta);
    if (threadIdx.x % kLanes != 0) continue;
    // The level of a query that sees no key can be anything, since the mask replaces all its weights.
    const bool real = tile.first_row + row_of(round) < p.queries.rows;
    float* own_place = own.statistics + index * 2 * kQueries + place_of_column(row_of(round));
    own_place[0] = real ? levels[round] : infinity();
    own_place[kQueries] = real ? delta : 0.0F;
  }
}

// Scales and rounds the sums, and writes them in rows.
template <class T, int kSize>
__global__ void __launch_bounds__(kAroundThreads)
    finish_queries(const __grid_constant__ AttentionParams p, const __grid_constant__ BackwardParams own) {
  __shared__ alignas(16) char panels[kAroundThreads / kWarpSize][kWarpRows * kWindowBytes];
  wait_for_earlier_kernels();
  const int64_t index = gridDim.x - 1 - blockIdx.x;
  const QueryTile<kSize> tile(p, own, index);
  const int warp = threadIdx.x / kWarpSize;
  Floats<4> sums[8];
#pragma unroll
  for (int j = 0; j < 8; ++j)
    sums[j] = unpack(load<float, 4>(own.query_sums,
                                    index * kTileElements + warp * kWarpSums + (j * kWarpSize + lane()) * 4));
  store_panel(panels[warp], [&](int j) { return round_sixteen<T>(sums + 2 * j, {p.scale, p.scale}); });
  __syncwarp();

  const int first_row = tile.first_row + warp * kWarpRows % QueryTile<kSize>::kQueries;
  const int col = warp * kWarpRows / QueryTile<kSize>::kQueries * 64 + lane() % 8 * 8;
#pragma unroll
  for (int row = lane() / 8; row < kWarpRows; row += kWarpSize / 8) {
    if (first_row + row >= p.queries.rows) break;
    store_global(p.grad_query.first.data,
                 p.grad_query.offset(tile.sequence, tile.head, first_row + row) + col,
                 load<T, 8>(chunk_at(panels[warp], row, lane() % 8), 0));
  }
}

}  // namespace ng::pipelined
