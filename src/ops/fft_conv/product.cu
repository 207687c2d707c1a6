// Products of windows, and the filter's gradient, in one kernel.
//
// Algorithm: a team of threads takes a filter and walks through its items, with one window in registers. It
//   transforms the filter once and keeps the spectrum, and it sums the gradient as a spectrum too, so an item
//   costs two transforms forward and three backward. All of them run through one copy of the code for each
//   direction, which keeps the loop in the instruction cache. Teams are persistent, and each window is
//   prefetched while the one before it is transformed.
// Traffic: each operand crosses memory once, but for the rows that chunks share.
// Limits: 2^7 to 2^14 points. The spectra that shared memory has no room for stay in registers, or spill.
#include "ops/fft_conv/comb.cuh"

namespace ng {

// A thread's own points of a spectrum that it needs again.
template <class R, int kRadix, int kThreads, bool kShared>
class Stash {
  struct alignas(16) Pair {
    Complex<R> points[2];
  };

 public:
  static constexpr int kBytes = kShared ? kThreads * kRadix * sizeof(Complex<R>) : 0;

  __device__ explicit Stash(char* shared) : shared_(reinterpret_cast<Pair*>(shared) + threadIdx.x) {}

  __device__ void put(const Points<R, kRadix>& v) {
#pragma unroll
    for (int i = 0; i < kRadix / 2; ++i) pair(i) = {v[2 * i], v[2 * i + 1]};
  }

  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kRadix / 2; ++i) {
      const Pair held = pair(i);
      visit(2 * i, held.points[0]);
      visit(2 * i + 1, held.points[1]);
    }
  }

 private:
  __device__ Pair& pair(int i) {
    if constexpr (kShared) {
      return shared_[i * kThreads];
    } else {
      return own_[i];
    }
  }

  Pair* shared_;
  Pair own_[kRadix / 2];
};

// T, W and G are the types of the signals, the filter and its gradient. W is `none` if there is no output,
// and G if there is no gradient. kStashes spectra go to shared memory, and kBlocks blocks share a
// multiprocessor.
template <class T, class W, class G, int kLog, WindowForm kForm, int kStashes, bool kInParts, int kThreads,
          int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks)
    multiply_windows(const __grid_constant__ ProductParams p) {
  using R = Real<T>;
  constexpr int kRadixLog = fft_radix_log(kLog, sizeof(R));
  using Transform = Fft<R, kLog, kRadixLog, kInParts>;
  constexpr int kRadix = Transform::kRadix;
  constexpr int kTeam = Transform::kTeam;
  constexpr int kTeams = kThreads / kTeam;
  constexpr bool kOutput = kPresent<W>;
  constexpr bool kGradient = kPresent<G>;
  constexpr bool kLowerHalf = kForm == WindowForm::kLowerHalf;
  constexpr bool kStrided = kForm == WindowForm::kStrided;
  constexpr int kUsualStep = kStrided ? 0 : kTeam;
  static_assert(kTeams == 1 || kTeam <= 32, "a team that spans warps uses the block's barrier");

  extern __shared__ __align__(16) char shared[];
  using PartnerStash = Stash<R, kRadix, kThreads, kGradient && (kStashes > 0)>;
  using FilterStash = Stash<R, kRadix, kThreads, kOutput && (kStashes > (kGradient ? 1 : 0))>;
  PartnerStash partner(shared);
  FilterStash filter(shared + PartnerStash::kBytes);
  const Transform transform(shared + PartnerStash::kBytes + FilterStash::kBytes);

  const int member = threadIdx.x % kTeam;
  const int log_pitch = kStrided ? p.log_pitch : 0;
  const auto signal_comb = [&](const WindowOperand& operand, const Window<int>& window) {
    return Comb<T, kRadix, kLowerHalf, kUsualStep, !kStrided>(operand, window, member, kLog - kRadixLog,
                                                              log_pitch);
  };
  const auto filter_comb = [&]<class V>(V, const WindowOperand& operand, int index, int split) {
    return Comb<V, kRadix, kLowerHalf, kUsualStep>(operand, p.filter_window<int>(operand, index, split),
                                                   member, kLog - kRadixLog, log_pitch);
  };

  const int items = p.items();
  if (items == 0) return;
  const int teams = gridDim.x * kTeams;
  for (int task = blockIdx.x * kTeams + (kTeams > 1 ? threadIdx.x / kTeam : 0); task < p.tasks();
       task += teams) {
    const int index = p.splits.quotient(task);
    const int split = p.splits.remainder(task);

    // The stages go filter, then partner and input for each item, then gradient.
    enum Stage { kOfFilter, kOfPartner, kOfInput, kOfGradient };
    constexpr Stage kOfItem = kGradient ? kOfPartner : kOfInput;
    const auto operand_of = [&](Stage stage) -> const WindowOperand& {
      return kGradient && stage == kOfPartner ? p.partner : p.input;
    };
    int item = split;
    Stage stage = kOutput ? kOfFilter : kOfItem;
    Window<int> window{};
    if (item >= items) {
      stage = kOfGradient;
    } else if (!kOutput) {
      window = p.signal_window<int>(p.partner, index, item);
    }
    typename Transform::Registers sum{};

    while (kGradient || stage != kOfGradient) {
      const Stage current = stage;
      const int current_item = item;
      typename Transform::Registers v;
      if (kGradient && current == kOfGradient) {
        v = sum;
        Transform::synchronise();
      } else {
        if (!kOutput || current != kOfFilter) {
          signal_comb(operand_of(current), window).load(v);
        } else if constexpr (kOutput) {
          filter_comb(W{}, p.filter, index, 0).load(v);
        }

        if (current == kOfInput) item += p.splits.value;
        stage = current == kOfPartner ? kOfInput : item < items ? kOfItem : kOfGradient;
        if (stage != kOfGradient) {
          window = p.signal_window<int>(operand_of(stage), index, item);
          signal_comb(operand_of(stage), window).prefetch();
        } else if constexpr (kOutput) {
          if (task + teams < p.tasks())
            filter_comb(W{}, p.filter, p.splits.quotient(task + teams), 0).prefetch();
        }

        transform.template forward<kLowerHalf>(v);
        if (kOutput && current == kOfFilter) {
          if (kGradient || p.correlate) {
#pragma unroll
            for (int i = 0; i < kRadix; ++i) v[i] = v[i].conjugate();
          }
          filter.put(v);
          continue;
        }
        if constexpr (kGradient) {
          if (current == kOfPartner) {
            partner.put(v);
            continue;
          }
          partner.for_each([&](int i, Complex<R> z) { sum[i] = sum[i].plus(v[i], z.conjugate()); });
        }
        if (!kOutput) continue;
        filter.for_each([&](int i, Complex<R> z) { v[i] = v[i] * z; });
      }

      transform.inverse(v);
      if constexpr (kGradient) {
        if (current == kOfGradient) {
          const auto comb = filter_comb(G{}, p.grad_filter, index, split);
          if (kSame<G, R> && p.accumulate) comb.add_to(v);
          comb.store(v);
          break;
        }
      }
      if constexpr (kOutput)
        signal_comb(p.output, p.signal_window<int>(p.output, index, current_item)).store(v);
    }
  }
}

}  // namespace ng
