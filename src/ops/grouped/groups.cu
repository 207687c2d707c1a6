// Turns the groups' row counts into the table that GroupsRef reads, and adds up what their tiles have summed.
//
// Algorithm: one block sums rows and then tiles along the groups, and searches those for each tile's owner.
// Limits: any counts give groups that lie inside the matrix, and at most most_tiles tiles.
#include "ops/grouped/groups_params.h"
#include "ops/search_params.h"
#include "runtime/cuda/scan.cuh"

namespace ng {

template <class Count>
__global__ void __launch_bounds__(kGroupTableThreads)
    tabulate_groups(const __grid_constant__ GroupTableParams p) {
  const int64_t all_rows = p.rows;
  int64_t rows_before = 0;
  int64_t tiles_before = 0;
  for (int first = 0; first <= p.count; first += kGroupTableThreads) {
    const int index = first + threadIdx.x;
    // What is left over is a last group that asks for everything.
    const int64_t given = index < p.count ? static_cast<const Count*>(p.counts)[index * p.stride] : all_rows;
    const int64_t asked = min(max(given, int64_t{0}), all_rows);
    const int64_t first_row = min(block_sum_before(asked, rows_before), all_rows);
    Group group{index, static_cast<int>(first_row), static_cast<int>(min(asked, all_rows - first_row))};
    group.first_tile = static_cast<int>(block_sum_before(int64_t{group.tiles()}, tiles_before));
    if (index <= p.count) p.table[index] = group;
  }
  __syncthreads();
  for (int tile = threadIdx.x; tile < p.most_tiles; tile += kGroupTableThreads) {
    // The last that starts at or before the tile, which passes over empty ones.
    const int owner =
        partition_index(1, p.count + 1, [&](int i) { return p.table[i].first_tile <= tile; }) - 1;
    p.table[p.count + 1 + tile] = p.table[owner];
  }
}

__global__ void __launch_bounds__(kMostListed)
    upload_counts(const __grid_constant__ CountUploadParams p, const __grid_constant__ HostCounts counts) {
  if (threadIdx.x < p.count) p.counts[threadIdx.x] = counts.values[threadIdx.x];
}

// A thread takes one column of one group.
template <class T>
__global__ void __launch_bounds__(kGroupSumThreads) sum_tiles(const __grid_constant__ GroupSumParams p) {
  const auto blocks_per_group = static_cast<uint32_t>(ceil_div(p.cols, kGroupSumThreads));
  const int index = blockIdx.x / blocks_per_group;
  const int64_t col = int64_t{blockIdx.x % blocks_per_group} * kGroupSumThreads + threadIdx.x;
  if (col < p.cols) store_one<T>(p.sums.data, index * p.sums.stride + col, p.sum(index, col));
}

}  // namespace ng
