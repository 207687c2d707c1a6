// Route maps, by stable counting sorts.
//
// Algorithm: tiles count their routes by expert, scan_tiles sums down the tiles, and each route's row is then
//   its expert's first row, plus the routes in earlier tiles, plus those before it in its own. Ids are sorted
//   ten bits at a time, and the second round ends at once unless the first saw an id of 1,024 or more, so the
//   host need not know how many experts there are.
// Traffic: a mask is read once, and kept as bits. The map is written once.
// Limits: under 2^31 entries. No result depends on the order of blocks.
#include "ops/permute/route_map_params.h"
#include "ops/search_params.h"
#include "runtime/cuda/scan.cuh"

namespace ng {

__device__ int warp_index() { return blockIdx.x * (kMapThreads / kWarpSize) + threadIdx.x / kWarpSize; }
__device__ int count_below(uint32_t bits, int bit) { return __popc(bits & ((1U << bit) - 1)); }

// Each thread takes one bin in one segment of the tiles.
__global__ void __launch_bounds__(kScanThreads) scan_tiles(const __grid_constant__ Tally p) {
  constexpr int kSegments = kScanThreads / kScanBins;
  __shared__ int of_warps[kScanThreads / kWarpSize][kScanBins];
  if (p.is_skipped()) return;
  const int column = threadIdx.x % kScanBins;
  const int segment = threadIdx.x / kScanBins;
  const int warp = threadIdx.x / kWarpSize;
  const int bin = blockIdx.x * kScanBins + column;
  const int length = ceil_div(p.tiles, kSegments);
  const int begin = segment * length;
  const int end = bin < p.bins ? min(begin + length, p.tiles) : 0;

  int sum = 0;
  for (int tile = begin; tile < end; ++tile) sum += p.at(tile, bin);
  const int in_warp = warp_prefix_sum<kScanBins>(sum);
  if (lane() >= kWarpSize - kScanBins) of_warps[warp][column] = in_warp;
  __syncthreads();
  int before = in_warp - sum;
  for (int earlier = 0; earlier < warp; ++earlier) before += of_warps[earlier][column];
  for (int tile = begin; tile < end; ++tile) {
    const int count = p.at(tile, bin);
    p.at(tile, bin) = before;
    before += count;
  }
  if (segment == kSegments - 1 && bin < p.bins) p.totals[bin] = before;
}

// A thread to an expert in a tile.
template <class Flag>
__global__ void __launch_bounds__(kMapThreads) count_mask(const __grid_constant__ MaskMapParams p) {
  const int index = blockIdx.x * kMapThreads + threadIdx.x;
  const int tile = index / p.experts;
  if (tile >= p.tally.tiles) return;
  const int first = tile * kMaskTile;
  const Flag* flags =
      static_cast<const Flag*>(p.mask) + first * p.token_stride + index % p.experts * p.expert_stride;
  Flag held[kMaskTile];
#pragma unroll
  for (int i = 0; i < kMaskTile; ++i) held[i] = first + i < p.tokens ? flags[i * p.token_stride] : 0;
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kMaskTile; ++i) bits |= uint32_t{held[i] != 0} << i;
  p.bits[index] = bits;
  p.tally.counts[index] = __popc(bits);
}

// A warp to a token.
__global__ void __launch_bounds__(kMapThreads) list_routes(const __grid_constant__ MaskMapParams p) {
  const int token = warp_index();
  if (token >= p.tokens) return;
  const int lane = ng::lane();
  const int64_t tile_start = int64_t{token / kMaskTile} * p.experts;
  int* list = p.map + token * (2 * int64_t{p.experts} + 1);
  int count = 0;
  int first_row = 0;
#pragma unroll 4
  for (int first = 0; first < p.experts; first += kWarpSize) {
    const int expert = first + lane;
    const bool exists = expert < p.experts;
    const int total = exists ? __ldg(p.tally.totals + expert) : 0;
    const uint32_t bits = exists ? __ldg(p.bits + tile_start + expert) : 0;
    const int in_earlier_tiles = exists ? __ldg(p.tally.counts + tile_start + expert) : 0;
    const int end_row = first_row + warp_prefix_sum(total);
    const int row = end_row - total + in_earlier_tiles + count_below(bits, token % kMaskTile);
    const bool is_kept = (bits >> token % kMaskTile & 1) != 0 && row < p.capacity;
    const uint32_t kept = __ballot_sync(kWholeWarp, is_kept);
    if (is_kept) {
      const int slot = count + count_below(kept, lane);
      list[slot] = row;
      list[p.experts + slot] = expert;
    }
    count += __popc(kept);
    first_row = __shfl_sync(kWholeWarp, end_row, kWarpSize - 1);
  }
  for (int slot = count + lane; slot < p.experts; slot += kWarpSize) list[slot] = list[p.experts + slot] = -1;
  if (lane == 0) list[2 * p.experts] = count;
  if (lane == 0 && token == 0) *p.routes = first_row;
}

// What a round of the sort finds at `index`. Each member is -1 if there is none, or no valid one.
struct SortItem {
  int place = -1;
  int id = -1;

  SortItem() = default;
  __device__ SortItem(const IdMapParams& p, int index) {
    if (index >= (p.shift == 0 ? p.tokens * p.slots : *p.routes)) return;
    place = p.shift == 0 ? index : p.order[index];
    const int64_t value = p.ids.dtype == DType::kInt32 ? load<int, 1>(p.ids, place, 0).element
                                                       : load<int64_t, 1>(p.ids, place, 0).element;
    id = value >= 0 && value < p.experts ? static_cast<int>(value) : -1;
  }
  __device__ int digit(const IdMapParams& p) const { return id >> p.shift & (kDigits - 1); }
};

// A warp to a tile.
__global__ void __launch_bounds__(kMapThreads) rank_ids(const __grid_constant__ IdMapParams p) {
  constexpr int kSteps = kIdTile / kWarpSize;
  __shared__ int4 histograms[kMapThreads / kWarpSize][kIdBins / 4];
  const int tile = warp_index();
  if (tile >= p.tally.tiles || p.tally.is_skipped()) return;
  const int lane = ng::lane();
  const int first = tile * kIdTile + lane;
  SortItem items[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) items[step] = {p, first + step * kWarpSize};
  int4* vectors = histograms[threadIdx.x / kWarpSize];
  int* histogram = reinterpret_cast<int*>(vectors);
  for (int i = lane; i < kIdBins / 4; i += kWarpSize) vectors[i] = {};
  __syncwarp();

#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const bool is_valid = items[step].id >= 0;
    const int digit = items[step].digit(p);
    uint32_t peers = __ballot_sync(kWholeWarp, is_valid);
#pragma unroll
    for (int bit = 1; bit < kDigits; bit *= 2) {
      const uint32_t set = __ballot_sync(kWholeWarp, (digit & bit) != 0);
      peers &= (digit & bit) != 0 ? set : ~set;
    }
    const int rank = histogram[digit] + count_below(peers, lane);
    __syncwarp();
    if (is_valid) p.ranks[first + step * kWarpSize] = rank;
    if (is_valid && peers >> lane == 1) histogram[digit] = rank + 1;
    if (__any_sync(kWholeWarp, items[step].id >> p.shift >= kDigits) && lane == 0) histogram[kDigits] = 1;
    __syncwarp();
  }
  int4* counts = reinterpret_cast<int4*>(&p.tally.at(tile, 0));
  for (int i = lane; i < kIdBins / 4; i += kWarpSize) counts[i] = vectors[i];
}

// A thread to an id.
__global__ void __launch_bounds__(kScanThreads) place_ids(const __grid_constant__ IdMapParams p) {
  static_assert(kScanThreads == kDigits);
  __shared__ int first_rows[kDigits];
  if (p.tally.is_skipped()) return;
  const int index = blockIdx.x * kScanThreads + threadIdx.x;
  const int total = p.tally.totals[threadIdx.x];
  const SortItem item(p, index);
  const bool is_last_round = p.tally.totals[kDigits] == 0;
  int row = item.id < 0 ? 0 : p.tally.at(index / kIdTile, item.digit(p)) + p.ranks[index];
  int valid = 0;
  first_rows[threadIdx.x] = block_sum_before(total, valid);
  __syncthreads();
  row += first_rows[item.digit(p)];
  if (index == 0 && p.shift == 0) *p.routes = valid;
  if (item.place < 0) return;
  if (item.id < 0) {
    p.record(item.place, -1);
  } else if (is_last_round) {
    p.record(item.place, row);
  } else {
    p.order[row] = item.place;
  }
}

// One block. Negative sizes count as zero, chunks are cut off at the last row, and one that the order names
// twice takes its first place.
__global__ void __launch_bounds__(kScanThreads) place_chunks(const __grid_constant__ ChunkMapParams p) {
  const auto clamped = [&](int64_t rows) { return max(min(rows, int64_t{p.rows}), int64_t{0}); };
  const auto size_of = [&](int64_t chunk) {
    return chunk >= 0 && chunk < p.chunks ? clamped(load_any<int64_t>(p.sizes, chunk)) : 0;
  };
  int64_t total = 0;
  for (int first = 0; first <= p.chunks; first += kScanThreads) {
    const int chunk = first + threadIdx.x;
    const int64_t start = block_sum_before(size_of(chunk), total);
    if (chunk <= p.chunks) p.sources[chunk] = clamped(start);
    if (chunk < p.chunks) p.destinations[chunk] = p.rows;
  }
  total = 0;
  for (int first = 0; first < p.chunks; first += kScanThreads) {
    const int place = first + threadIdx.x;
    const int64_t chunk = place < p.chunks ? load_any<int64_t>(p.order, place) : -1;
    const int64_t size = size_of(chunk);
    const int64_t start = block_sum_before(size, total);
    if (size > 0) atomicMin(p.destinations + chunk, static_cast<int>(clamped(start)));
  }
}

// A thread to a row.
__global__ void __launch_bounds__(kMapThreads) map_chunk_rows(const __grid_constant__ ChunkMapParams p) {
  const int row = blockIdx.x * kMapThreads + threadIdx.x;
  if (row >= p.rows) return;
  // The last that starts at or before the row.
  const int chunk = partition_index<int>(1, p.chunks + 1, [&](int i) { return p.sources[i] <= row; }) - 1;
  const int64_t destination =
      chunk < p.chunks ? int64_t{p.destinations[chunk]} + row - p.sources[chunk] : p.rows;
  p.map[row] = destination < p.rows ? static_cast<int>(destination) : -1;
}

}  // namespace ng
