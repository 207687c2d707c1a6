// out = softmax(scores) * value, on Hopper's FP8 tensor cores.
//
// Algorithm: an online softmax (Dao, FlashAttention-2, 2023) over the tiles of sm90_stream.cuh. Weights are
//   rounded to E4M3 relative to the largest of their row so far, which is therefore exact. Each tile's
//   product starts from zero, in the registers that its scores have left. The FMA that rescales the running
//   sums also adds it in FP32, so the tensor cores' short sums cost no accuracy at any length.
// Traffic: nothing of the size of the scores leaves the registers.
// Limits: E4M3 heads of up to 128 elements in whole vectors. Results repeat bit for bit.
#include "ops/fp8_attention/sm90_stream.cuh"

namespace ng::fp8 {

// Reduces row `i` in two chains, so that a warp need not wait for each result in turn.
template <class Op, class C>
__device__ float reduce_row(Fragment<C, C::kColumns>& x, int i) {
  Floats<2> chains{x(i, 0), x(i, 1)};
#pragma unroll
  for (int j = 2; j < x.kOwnColumns; ++j) chains[j % 2] = Op{}(chains[j % 2], x(i, j));
  return Op{}(chains[0], chains[1]);
}

template <class C>
__device__ void attend(const AttentionParams& p, const Params& f, Worker<C>& worker) {
  const float to_bits = score_factor(p, f);
  Floats<2> levels{-infinity(), -infinity()};
  Floats<2> weight_sums{};  // Over the lane's own columns.
  Fragment<C, C::kValueWidth> sums{};
  worker.stream([&](const Step& step) {
    Fragment<C, C::kColumns> scores;
    dots<e4m3, e4m3>(scores, worker.firsts(), {step.tile});
    finish(scores);
    worker.mask(scores, step);
    Floats<2> decay;
#pragma unroll
    for (int i = 0; i < C::kOwnRows; ++i) {
      const float highest = warp_reduce<Max, kQuad>(reduce_row<Max>(scores, i));
      const float level = fmaxf(levels[i], fmaf(highest, to_bits, -kWeightBits));
      decay[i] = fast_exp2(levels[i] - tiled::finite_or_zero(level));
      levels[i] = level;
    }
    scores.for_each(
        [&](float& x, int i, int) { x = fast_exp2(fmaf(x, to_bits, -tiled::finite_or_zero(levels[i]))); });
#pragma unroll
    for (int i = 0; i < C::kOwnRows; ++i)
      pin(weight_sums[i] = fmaf(weight_sums[i], decay[i], reduce_row<Sum>(scores, i)));
    Fragment<C, C::kValueWidth> product;
    accumulate<e4m3, false>(product, Weights<e4m3, C>().take(scores), {step.tile + C::kSecondTranspose});
    finish(product);
    sums.for_each([&](float& x, int i, int j) { x = fmaf(x, decay[i], product(i, j)); });
  });

  constexpr bool kQuantizes = sizeof(typename C::Wide) == 1;
  const float out_scale = kQuantizes ? writer_scale(f.out_writer) : 1.0F;
  const int head = worker.share().head;
  float amax = 0;
#pragma unroll
  for (int i = 0; i < C::kOwnRows; ++i) {
    constexpr float kLn2 = 1 / kLog2E;
    tiled::RowTotals totals{levels[i] * kLn2, warp_reduce<Sum, kQuad>(weight_sums[i]),
                            (levels[i] + kWeightBits) * kLn2};
    if (!worker.is_real(i)) continue;
    float factor = *f.value_scale_inv;
    if (p.sinks != nullptr) factor *= tiled::merge(totals, {p.sinks[head], 1, -infinity()})[0];
    factor = totals.sum == 0 ? 0.0F : factor * fast_reciprocal(totals.sum);
    if (quad_lane() == 0) {
      const int64_t index = p.row_of(worker.job().sequence, head, worker.row(i));
      if (p.log_sum_exp != nullptr) p.log_sum_exp[index] = totals.reference + logf(totals.sum);
      if (p.row_max != nullptr) p.row_max[index] = totals.highest;
    }
    write_row(p.out, worker.offset(p.out, i), p.value_size, sums, i, [&](float x) {
      amax = fmaxf(amax, fabsf(x *= factor));
      return x * out_scale;
    });
  }
  if (kQuantizes && f.out_writer.amax != nullptr) {
    const uint32_t of_warp = __reduce_max_sync(kWholeWarp, bits_of(amax));
    if (lane() == 0) atomicMax(reinterpret_cast<uint32_t*>(f.out_writer.amax), of_warp);
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    forward(const __grid_constant__ AttentionParams p, const __grid_constant__ Params f) {
  if (sizeof(typename C::Wide) == 1 && blockIdx.x == 0 && threadIdx.x == 0) {
    record_scale(f.out_writer, writer_scale(f.out_writer));
  }
  run_block<C>(p, f, [&](Worker<C>& worker) { worker.for_jobs([&] { attend(p, f, worker); }); });
}

}  // namespace ng::fp8
