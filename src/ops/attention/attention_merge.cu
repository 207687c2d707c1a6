// Ends the queries whose keys attention() split among blocks.
//
// Algorithm: a warp takes 128 columns of a query. Its lanes read the totals of 32 parts at once, and it then
//   adds those parts' weighted sums in order.
// Traffic: each part's sums are read once, mostly from the L2 cache.
// Limits: queries that had one part are already written, and are left alone.
#include "ops/attention/attention_softmax.cuh"

namespace ng::tiled {

template <class T>
__global__ void __launch_bounds__(kMergeThreads)
    merge_parts(const __grid_constant__ AttentionParams p, const __grid_constant__ Schedule s) {
  constexpr int kRun = kMergedColumns / kWarpSize;
  constexpr int kBatch = 8;  // Parts whose loads are in flight together.
  const uint32_t slices = ceil_div(s.partial_width - kTotalsWidth, kMergedColumns);
  const uint32_t own = blockIdx.x * (kMergeThreads / kWarpSize) + warp();
  const uint32_t index = own / slices;  // As row_of() gives it.
  const auto rows = static_cast<uint32_t>(p.queries.rows);
  const auto heads = static_cast<uint32_t>(p.query_heads);
  const int row = index % rows;
  const int head = index / rows % heads;
  int sequence = index / rows / heads;
  if (sequence >= (p.queries.packed ? 1 : p.sequences)) return;
  if (p.queries.packed) sequence = last_sequence(p, [&](int n) { return p.queries.span(n).first <= row; });
  const Span span = p.queries.span(sequence);
  if (row < span.first || row >= span.first + span.length) return;
  const Parts parts = s.parts[index];
  if (parts.count == 1) return;

  const int col = own % slices * kMergedColumns + kRun * lane();
  const int64_t stride = int64_t{s.lanes} * s.partial_rows * s.partial_width;
  RowTotals totals = no_keys();
  Floats<kRun> sums{};
  for (int first = 0; first < parts.count; first += kWarpSize) {
    const float* partials = s.partials + parts.first + first * stride;
    const int count = min(parts.count - first, kWarpSize);
    const auto load_batch = [&](Packed<float, kRun>(&terms)[kBatch], int start) {
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const bool inside = start + n < count && kTotalsWidth + col < s.partial_width;
        terms[n] = inside ? load<float, kRun>(partials + (start + n) * stride, kTotalsWidth + col)
                          : Packed<float, kRun>{};
      }
    };
    const RowTotals part =
        lane() < count ? *reinterpret_cast<const RowTotals*>(partials + lane() * stride) : no_keys();
    Packed<float, kRun> terms[kBatch];
    load_batch(terms, 0);

    const float reference = fmaxf(totals.reference, warp_reduce<Max>(part.reference));
    const float weight = fast_exp(part.reference - finite_or_zero(reference));
    const float decay =
        merge(totals, {reference, warp_reduce<Sum>(part.sum * weight), warp_reduce<Max>(part.highest)})[0];
#pragma unroll
    for (int k = 0; k < kRun; ++k) sums[k] *= decay;
    for (int start = 0;; load_batch(terms, start)) {
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const float factor = __shfl_sync(kWholeWarp, weight, start + n);
#pragma unroll
        for (int k = 0; k < kRun; ++k) sums[k] = fmaf(unpack(terms[n])[k], factor, sums[k]);
      }
      if ((start += kBatch) >= count) break;
    }
  }

  const float factor =
      conclude(p, sequence, head, row, p.queries.is_hole(sequence, row) ? no_keys() : totals, col == 0);
  T* out = static_cast<T*>(p.out.first.data) + p.out.offset(sequence, head, row);
#pragma unroll
  for (int k = 0; k < kRun; ++k) {
    if (col + k < p.value_size) store_one<T>(out, col + k, factor == 0 ? 0 : sums[k] * factor);
  }
}

}  // namespace ng::tiled
