// The gradients of attention's queries, keys and values, on Hopper's FP8 tensor cores.
//
// Algorithm: weights are recomputed from the log-sum-exp. One kernel owns queries and streams keys. The other
//   owns keys and streams the queries of every head in the group. That takes seven products where atomic
//   sums would take five, but at this speed the L2 cache could not keep up with those. Weights are rounded to
//   E4M3, and the scores' gradients to E5M2, at a scale that comes from a bound and so needs no history.
// Traffic: nothing of the size of the scores leaves the registers.
// Limits: those of sm90_forward.cu; grad_out may be E5M2. Results repeat bit for bit.
#include "ops/fp8_attention/sm90_stream.cuh"

namespace ng::fp8 {

// Keeps long sums accurate, by moving them from the tensor cores' accumulators to FP32 now and then.
template <class C>
class Carrier {
  static constexpr int kPeriod = kCarriedColumns / C::kColumns;
  static constexpr int kThreads = C::kGroups * kGroupThreads;

 public:
  __device__ explicit Carrier(const Params& f) : f_(f) {}

  template <class... Sums>
  __device__ void before_tile(Sums&... sums) {
    if (steps_ > 0 && steps_ % kPeriod == 0) {
      visit([&](Floats<4>& block, float* carried) { move(block, carried, steps_ > kPeriod); }, sums...);
    }
    ++steps_;
  }

  template <class... Sums>
  __device__ void collect(Sums&... sums) {
    if (steps_ <= kPeriod) return;
    visit([](Floats<4>& block, float* carried) { block += unpack(load<float, 4>(carried, 0)); }, sums...);
  }

 private:
  // It does not wait for memory. Only this thread adds there, so the order is fixed.
  __device__ static void move(Floats<4>& block, float* carried, bool adds) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0;"
        "@p red.global.add.v4.f32 [%4], {%0, %1, %2, %3};"
        "@!p st.global.v4.f32 [%4], {%0, %1, %2, %3};"
        "mov.b32 %0, 0; mov.b32 %1, 0; mov.b32 %2, 0; mov.b32 %3, 0; }"
        : "+f"(block[0]), "+f"(block[1]), "+f"(block[2]), "+f"(block[3])
        : "l"(carried), "r"(uint32_t{adds})
        : "memory");
  }

  template <class Function, class... Sums>
  __device__ void visit(Function function, Sums&... sums) {
    float* carried = f_.carried + blockIdx.x * (C::kSums * C::kGroups * kOwnedRows) + 4 * threadIdx.x;
    const auto each = [&](auto& fragment) {
#pragma unroll
      for (int n = 0; n < fragment.kBlocks; ++n, carried += 4 * kThreads)
        function(fragment.blocks[0][n], carried);
    };
    (each(sums), ...);
  }

  const Params& f_;
  uint32_t steps_ = 0;
};

template <class C, int kWidth>
__device__ void write_gradient(const Worker<C>& worker, const HeadsRef& tensor, int64_t size,
                               Fragment<C, kWidth>& sums, float factor) {
#pragma unroll
  for (int i = 0; i < C::kOwnRows; ++i) {
    if (worker.is_real(i))
      write_row(tensor, worker.offset(tensor, i), size, sums, i, [&](float x) { return x * factor; });
  }
}

// What a code of a score's gradient adds to that of the dot product.
__device__ inline float gradient_unit(const AttentionParams& p, const Params& f, float gain) {
  return *f.grad_out_scale_inv * (exp2f(-kWeightBits) / gain) * *f.value_scale_inv * p.scale;
}

template <class C>
__device__ void differentiate_queries(const AttentionParams& p, const Params& f, Worker<C>& worker) {
  const float to_bits = score_factor(p, f);
  const Share& share = worker.share();
  const int64_t origin =
      share.head * f.padded_queries + padded_origin(p.queries, worker.job().sequence) + share.position;
  const Statistics& statistics = f.statistics[origin / 16 + warp() % 4];
  Floats<2> levels;
  Floats<2> deltas;
#pragma unroll
  for (int i = 0; i < C::kOwnRows; ++i) {
    levels[i] = statistics.levels[place_in_run(own_row(i))] -
                (static_cast<int>(bits_of(worker.job().gain) >> 23) - 127);
    deltas[i] = statistics.deltas[place_in_run(own_row(i))];
  }

  Fragment<C, C::kKeyWidth> sums{};
  Carrier<C> carrier(f);
  worker.stream([&](const Step& step) {
    carrier.before_tile(sums);
    Fragment<C, C::kColumns> weights;
    Fragment<C, C::kColumns> gradient;
    dots<e4m3, e4m3>(weights, worker.firsts(), {step.tile});
    dots<typename C::Grad, e4m3>(gradient, worker.seconds(), {step.tile + C::kSecond});
    finish<1>(weights);
    worker.mask(weights, step);
    weights.for_each([&](float& x, int i, int) { x = fast_exp2(fmaf(x, to_bits, -levels[i])); });
    finish(gradient);
    gradient.for_each([&](float& x, int i, int j) { x = weights(i, j) * (x - deltas[i]); });
    accumulate<e4m3>(sums, Weights<e5m2, C>().take(gradient), {step.tile + C::kFirstTranspose});
    finish(sums);
  });
  carrier.collect(sums);
  write_gradient(worker, p.grad_query, p.key_size, sums,
                 gradient_unit(p, f, worker.job().gain) * *f.key_scale_inv);
}

template <class C>
__device__ void differentiate_keys(const AttentionParams& p, const Params& f, Worker<C>& worker) {
  const float to_bits = score_factor(p, f);
  const float gain = worker.job().gain;
  Fragment<C, C::kKeyWidth> key_sums{};
  Fragment<C, C::kValueWidth> value_sums{};
  Carrier<C> carrier(f);
  Weights<e5m2, C> pending;
  const auto add_pending = [&](char* tile) {
    accumulate<e4m3>(key_sums, pending, {tile + C::kFirstTranspose});
  };
  const auto use = [&](const Step& step) {
    const auto own = [](const float* run, int j) {
      return unpack(load<float, 4>(run, 4 * quad_lane()))[j % 4];
    };
    carrier.before_tile(key_sums, value_sums);
    Fragment<C, C::kColumns> weights;
    Fragment<C, C::kColumns> gradient;
    dots<e4m3, e4m3>(weights, worker.firsts(), {step.tile});
    if constexpr (C::kLags) add_pending(step.previous);
    dots<e4m3, typename C::Grad>(gradient, worker.seconds(), {step.tile + C::kSecond});
    finish<C::kLags ? 2 : 1>(weights);
    worker.mask(weights, step);
    weights.for_each([&](float& x, int, int j) {
      x = fast_exp2(fmaf(x, to_bits, -own(step.statistics[j / 4].levels, j)));
    });
    accumulate<typename C::Grad>(value_sums, Weights<e4m3, C>().take(weights),
                                 {step.tile + C::kSecondTranspose});
    finish<1>(gradient, key_sums);
    gradient.for_each([&](float& x, int i, int j) {
      x = weights(i, j) * fmaf(x, gain, -gain * own(step.statistics[j / 4].deltas, j));
    });
    pending.take(gradient);
    if constexpr (!C::kLags) add_pending(step.tile);
    finish(key_sums, value_sums);
  };
  worker.stream(use, [&](char* tile) { add_pending(tile), finish(key_sums); });
  carrier.collect(key_sums, value_sums);
  write_gradient(worker, p.grad_key, p.key_size, key_sums, gradient_unit(p, f, gain) * *f.query_scale_inv);
  write_gradient(worker, p.grad_value, p.value_size, value_sums, *f.grad_out_scale_inv * exp2f(-kWeightBits));
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    backward(const __grid_constant__ AttentionParams p, const __grid_constant__ Params f) {
  run_block<C>(p, f, [&](Worker<C>& worker) {
    worker.for_jobs([&] {
      if constexpr (C::kTransposed) {
        differentiate_keys(p, f, worker);
      } else {
        differentiate_queries(p, f, worker);
      }
    });
  });
}

}  // namespace ng::fp8
