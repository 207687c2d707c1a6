// An optimizer's step over lists of parameters.
//
// Algorithm: one thread first works out the step's coefficients, from numbers that may live on the device.
//   Then a block takes one chunk of one parameter (table.cuh), and issues all its loads before any
//   arithmetic. A warp chooses the scale of a narrow state from the values that it holds, so there is no
//   second pass.
// Traffic: the gradient is read, and the weight and each state are read and written, once. With a master, the
//   parameter is only written.
#include "ops/multi_tensor/table.cuh"
#include "ops/optimizer/optimizer_params.h"

namespace ng {

__global__ void begin_step(const __grid_constant__ BeginStepParams p) { work_out_coefficients(p); }

// Where a run's weights come from and go to: the parameter, a master, or the parameter and its remainder.
template <class Parameter, class Master>
struct WeightRun {
  ListedRun<Master> master;

  __device__ void read(const ListedArray* arrays, auto at) {
    master = at.template read<Master>(arrays[kMasters]);
  }
  __device__ Floats<kTableRun> values() const { return master.values(); }
  __device__ static void write(const ListedArray* arrays, auto at, const Floats<kTableRun>& w,
                               const StepCoefficients& c) {
    at.template write<Master>(arrays[kMasters], w, rounding_of(c, kMasters));
    at.template write<Parameter>(arrays[kParameters], w);
  }
};

template <class Parameter>
struct WeightRun<Parameter, none> {
  ListedRun<Parameter> parameter;

  __device__ void read(const ListedArray* arrays, auto at) {
    parameter = at.template read<Parameter>(arrays[kParameters]);
  }
  __device__ Floats<kTableRun> values() const { return unpack(parameter.packed); }
  __device__ static void write(const ListedArray* arrays, auto at, const Floats<kTableRun>& w,
                               const StepCoefficients&) {
    at.template write<Parameter>(arrays[kParameters], w);
  }
};

template <>
struct WeightRun<bf16, low_bits> {
  Packed<bf16, kTableRun> high;
  Packed<bf16, kTableRun> low;

  __device__ void read(const ListedArray* arrays, auto at) {
    high = at.template read<bf16>(arrays[kParameters]).packed;
    low = at.template read<bf16>(arrays[kMasters]).packed;
  }
  __device__ Floats<kTableRun> values() const {
    Floats<kTableRun> w;
#pragma unroll
    for (int i = 0; i < kTableRun; ++i) {
      w[i] = join_master(high.words[i / 2] >> 16 * (i % 2), low.words[i / 2] >> 16 * (i % 2) & 0xFFFFU);
    }
    return w;
  }
  __device__ static void write(const ListedArray* arrays, auto at, const Floats<kTableRun>& w,
                               const StepCoefficients&) {
    WeightRun run;
#pragma unroll
    for (int i = 0; i < kTableRun / 2; ++i) {
      const uint32_t even = split_master(w[2 * i]);
      const uint32_t odd = split_master(w[2 * i + 1]);
      run.high.words[i] = __byte_perm(even, odd, 0x7632);
      run.low.words[i] = __byte_perm(even, odd, 0x5410);
    }
    at.write_bits(arrays[kParameters], run.high);
    at.write_bits(arrays[kMasters], run.low);
  }
};

template <class Rule, class Gradient, class Parameter, class Master, class First, class Second>
__global__ void __launch_bounds__(kTableThreads) update_weights(const __grid_constant__ UpdateParams p) {
  using Weight = WeightRun<Parameter, Master>;
  StepCoefficients c = *p.coefficients;
  visit_chunk<kUpdateRuns, Gradient, Parameter, Master, First, Second>(
      p.table, [&](const ListedArray* arrays, auto at) {
        ListedRun<Gradient> gradients[kUpdateRuns];
        Weight weights[kUpdateRuns]{};
        ListedRun<First> firsts[kUpdateRuns];
        ListedRun<Second> seconds[kUpdateRuns];
#pragma unroll
        for (int r = 0; r < kUpdateRuns; ++r) {
          gradients[r] = at.run(r).template read<Gradient>(arrays[kGradients]);
          if constexpr (Rule::kReadsWeight) weights[r].read(arrays, at.run(r));
          firsts[r] = at.run(r).template read<First>(arrays[kFirstMoments]);
          seconds[r] = at.run(r).template read<Second>(arrays[kSecondMoments]);
        }
        if (c.skip) return;
        c.rate *= p.rate_factor;
#pragma unroll
        for (int r = 0; r < kUpdateRuns; ++r) {
          const Floats<kTableRun> g = unpack(gradients[r].packed);
          Floats<kTableRun> w = weights[r].values();
          Floats<kTableRun> first = firsts[r].values();
          Floats<kTableRun> second = seconds[r].values();
#pragma unroll
          for (int i = 0; i < kTableRun; ++i) w[i] = Rule::apply(c, g[i], w[i], first[i], second[i]);
          Weight::write(arrays, at.run(r), w, c);
          at.run(r).template write<First>(arrays[kFirstMoments], first, rounding_of(c, kFirstMoments));
          at.run(r).template write<Second>(arrays[kSecondMoments], second, rounding_of(c, kSecondMoments));
        }
      });
}

}  // namespace ng
