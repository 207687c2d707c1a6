// The spans of both sides' sequences, and zeros for the rows outside them.
//
// Algorithm: a block finds the ends of one padding mask, or takes a sequence for each thread. Packed
//   sequences start at the running maximum of their starts, which a block reduces anew for those before its
//   own. To clear, lanes look up 32 rows at once, and warps share out the rows that need it.
// Traffic: the extents, and the rows that are cleared.
// Limits: contiguous extents, and heads of 16-bit elements or wider.
#include "ops/attention/spans_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

inline constexpr int kSpanWarps = kSpanThreads / kWarpSize;

// The largest `value` of the threads up to this one. Every thread must call, with storage of this call's own.
__device__ inline int32_t running_max(int32_t value, int32_t (&of_warps)[kSpanWarps]) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = max(value, __shfl_up_sync(kWholeWarp, value, distance));  // The first lanes get their own.
  }
  const int warp = threadIdx.x / kWarpSize;
  if (threadIdx.x % kWarpSize == kWarpSize - 1) of_warps[warp] = value;
  __syncthreads();
  for (int i = 0; i < warp; ++i) value = max(value, of_warps[i]);
  return value;
}

__global__ void __launch_bounds__(kSpanThreads) find_spans(const __grid_constant__ FindSpansParams p) {
  __shared__ int32_t of_warps[2][kSpanWarps];
  const bool is_key = blockIdx.x >= p.queries.blocks;
  const SpanSource& source = is_key ? p.keys : p.queries;
  const int64_t block = blockIdx.x - (is_key ? p.queries.blocks : 0);

  if (source.lengths == nullptr && source.cumulative == nullptr) {
    const auto rows = static_cast<int32_t>(source.rows);
    int32_t from_end = 0;  // Of the first real row.
    int32_t end = 0;
    for (int32_t row = threadIdx.x; row < rows; row += kSpanThreads) {
      if (source.padding[block * rows + row] != 0) continue;
      from_end = max(from_end, rows - row);
      end = row + 1;
    }
    from_end = running_max(from_end, of_warps[0]);
    end = running_max(end, of_warps[1]);
    if (threadIdx.x == kSpanThreads - 1) source.spans[block] = span_between(rows - from_end, end);
    return;
  }

  const int64_t sequence = block * kSpanThreads + threadIdx.x;
  int32_t reach = 0;
  if (source.starts != nullptr) {
    for (int64_t i = threadIdx.x; i < block * kSpanThreads; i += kSpanThreads)
      reach = max(reach, source.starts[i]);
    running_max(reach, of_warps[0]);
    for (const int32_t of_warp : of_warps[0]) reach = max(reach, of_warp);
    reach = running_max(sequence < p.sequences ? max(reach, source.starts[sequence]) : reach, of_warps[1]);
  }
  if (sequence < p.sequences) source.spans[sequence] = source.from_lengths(sequence, reach);
}

// A store writes kWidth 16-bit words.
template <int kWidth>
__global__ void __launch_bounds__(kSpanThreads) clear_padding(const __grid_constant__ ClearParams p) {
  static_assert(kClearedRowsPerBlock == kWarpSize);
  using Run = Packed<bf16, kWidth>;
  int64_t first = int64_t{blockIdx.x} * kClearedRowsPerBlock;
  int index = 0;
  for (; first >= p.tensors[index].rows; ++index)
    first -= round_up(p.tensors[index].rows, kClearedRowsPerBlock);
  const Cleared& tensor = p.tensors[index];

  const int lane = threadIdx.x % kWarpSize;
  const uint32_t outside =
      __ballot_sync(kWholeWarp, first + lane < tensor.rows && tensor.is_outside(p.sequences, first + lane));
  // The warp splits into teams that take a head each, and are just wide enough for it.
  const int64_t runs = tensor.head_bytes / sizeof(Run);
  int team_bits = 0;
  while (1 << team_bits < min(runs, int64_t{kWarpSize})) ++team_bits;
  for (int i = threadIdx.x / kWarpSize; i < kClearedRowsPerBlock; i += kSpanWarps) {
    if ((outside >> i & 1) == 0) continue;
    uint8_t* row = tensor.address(first + i);
    for (int64_t head = lane >> team_bits; head < tensor.heads; head += kWarpSize >> team_bits) {
      for (int64_t run = lane & ((1 << team_bits) - 1); run < runs; run += kWarpSize) {
        reinterpret_cast<Run*>(row + head * tensor.head_stride)[run] = Run{};
      }
    }
  }
}

}  // namespace ng
