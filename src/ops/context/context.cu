// What context parallelism does between the calls of attention's kernels.
//
// Algorithm: a thread for each index of a job, a warp for each row that moves, and a thread for each run that
//   is added.
// Traffic: each tensor is read or written once, and a total both.
// Limits: rows are contiguous, and a multiple of N bytes or elements long, and aligned for as many.
#include "ops/context/context_params.h"
#include "runtime/cuda/vectors.cuh"

namespace ng {

template <class Job>
__global__ void __launch_bounds__(kContextThreads) run_context_job(const __grid_constant__ Job job) {
  const int64_t index = int64_t{blockIdx.x} * kContextThreads + threadIdx.x;
  if (index < job.count) job.run(index);
}

template <int N>
__global__ void __launch_bounds__(kContextThreads)
    move_shared_rows(const __grid_constant__ MoveRowsParams p) {
  using Bytes = Packed<uint8_t, N>;
  const int64_t row = int64_t{blockIdx.x} * (kContextThreads / kRowLanes) + threadIdx.x / kRowLanes;
  if (row >= p.all_rows()) return;
  const SharedRow shared = p.shared_row(row);
  if (shared.index < 0 && !p.joins) return;
  uint8_t* joined = p.joined + row * p.row_bytes;
  uint8_t* share = p.shares + shared.index * p.row_bytes;
  uint8_t* written = p.joins ? joined : share;
  const int lane = threadIdx.x % kRowLanes;
  if (!shared.is_sound) {
    for (int64_t byte = lane; byte < p.row_bytes; byte += kRowLanes) written[byte] = 0xFF;
    return;
  }
  const Bytes* __restrict__ from = reinterpret_cast<const Bytes*>(p.joins ? share : joined);
  Bytes* __restrict__ to = reinterpret_cast<Bytes*>(written);
#pragma unroll 4
  for (int64_t run = lane; run < p.row_bytes / N; run += kRowLanes) to[run] = from[run];
}

template <class T, int N>
__global__ void __launch_bounds__(kContextThreads)
    accumulate_part(const __grid_constant__ AccumulateParams p) {
  const int64_t element = (int64_t{blockIdx.x} * kContextThreads + threadIdx.x) * N;
  if (element >= p.rows * p.cols) return;
  const int64_t offset = p.offset_of(element / p.cols) + element % p.cols;
  Floats<N> total = unpack(load<float, N>(p.total, offset));
  total += unpack(load<T, N>(p.part, element));
  store(p.total, offset, pack<float>(total));
}

}  // namespace ng
