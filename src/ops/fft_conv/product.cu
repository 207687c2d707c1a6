// Products of windows, and the filter's gradient, in one kernel.
//
// Algorithm: a team of threads takes a filter and walks through its items, with one window in registers. It
//   transforms the filter once and keeps the spectrum, and it sums the gradient as a spectrum too, so an item
//   costs two transforms forward and three backward. All of them run through one copy of the code for each
//   direction, which keeps the loop in the instruction cache. Teams are persistent, and each window is
//   prefetched while the one before it is transformed.
// Traffic: each operand crosses memory once, but for the rows that chunks share.
// Limits: 2^7 to 2^14 points. The window, the filter's spectrum and the sum are in registers, and the
//   partner's spectrum is in shared memory. One that starts early waits only before it touches a remainder or
//   the filter's gradient.
#include "ops/fft_conv/comb.cuh"
#include "runtime/cuda/overlap.cuh"

namespace ng {

// Where each thread parks its own points of a spectrum.
template <class R, int kRadix, int kThreads>
class Stash {
  struct alignas(16) Pair {
    Complex<R> points[2];
  };

 public:
  static constexpr int kBytes = kThreads * kRadix * sizeof(Complex<R>);

  __device__ explicit Stash(char* shared) : pairs_(reinterpret_cast<Pair*>(shared) + threadIdx.x) {}

  __device__ void put(const Points<R, kRadix>& v) const {
#pragma unroll
    for (int i = 0; i < kRadix / 2; ++i) pairs_[i * kThreads] = {v[2 * i], v[2 * i + 1]};
  }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kRadix / 2; ++i) {
      const Pair pair = pairs_[i * kThreads];
      visit(2 * i, pair.points[0]);
      visit(2 * i + 1, pair.points[1]);
    }
  }

 private:
  Pair* pairs_;
};

// What a team has in its registers. A task goes from the filter, through the partner and the input of each
// item, to the gradient, and leaves out those that it lacks.
enum class Stage { kFilter, kPartner, kInput, kGradient };

// A team's way through one task, and the windows that it meets there. T, W and G are the types of the
// signals, the filter and its gradient. W is `none` if there is no output, and G if there is no gradient.
template <class T, class W, class G, class Transform, WindowForm kForm, Start kStart>
class Walk {
  using Registers = typename Transform::Registers;
  static constexpr Stage kItemStart = kPresent<G> ? Stage::kPartner : Stage::kInput;

 public:
  // `next_task` is the team's own, and may be past the last.
  __device__ Walk(const ProductParams& p, int items, int task, int next_task)
      : p_(p),
        items_(items),
        next_task_(next_task),
        filter_(p.splits.quotient(task)),
        split_(p.splits.remainder(task)),
        item_(split_),
        stage_(item_ >= items ? Stage::kGradient
               : kPresent<W>  ? Stage::kFilter
                              : kItemStart) {
    if (!kPresent<W> && stage_ != Stage::kGradient) window_ = p.signal_window<int>(signal(), filter_, item_);
  }

  __device__ Stage stage() const { return stage_; }

  // Loads this stage's window, moves on, and prefetches the next.
  __device__ void take(Registers& v) {
    if (!kPresent<W> || stage_ != Stage::kFilter) {
      signal_comb<T, kTeethRead>(signal(), window_).load(v);
    } else if constexpr (kPresent<W>) {
      filter_comb<W, kTeethRead>(p_.filter, filter_).load(v);
    }
    if (stage_ == Stage::kInput) {
      if constexpr (kJoined) prepare_to_join(v);
      item_ += p_.splits.value;
    }
    stage_ = stage_ == Stage::kPartner ? Stage::kInput : item_ < items_ ? kItemStart : Stage::kGradient;
    if (stage_ != Stage::kGradient) {
      window_ = p_.signal_window<int>(signal(), filter_, item_);
      if (p_.prefetch) signal_comb<T, kTeethRead>(signal(), window_).prefetch();
    } else if (p_.prefetch) {
      prefetch_after_items();
    }
  }

  // For the input that was taken last.
  __device__ void store_output(Registers& v) {
    const int item = item_ - p_.splits.value;
    if constexpr (kJoined) {
      if (!kLoadsRemainderEarly) remainder_comb(p_.output_remainder, item).load(remainder_);
      join(v);
    }
    if constexpr (kFolded) {
      wait_for_earlier_kernels<kStart>();
      signal_comb<R, kTeethWritten>(p_.output, p_.plain_window<int>(p_.output, filter_, item)).store(v);
    } else {
      signal_comb<T, kTeethWritten>(p_.output, p_.signal_window<int>(p_.output, filter_, item)).store(v);
    }
  }

  __device__ void store_gradient(Registers& v) {
    wait_for_earlier_kernels<kStart>();
    if (kJoined && split_ == 0) {
      remainder_comb(p_.gradient_remainder, 0).load(remainder_);
      join(v);
    }
    const auto gradient = filter_comb<G, kTeethWritten>(p_.grad_filter, filter_, split_);
    if (accumulates()) gradient.add_to(v);
    gradient.store(v);
  }

 private:
  using R = Real<T>;
  static constexpr bool kStrided = kForm == WindowForm::kStrided;
  static constexpr bool kFolded = kForm == WindowForm::kFolded;
  static constexpr bool kJoined = kForm == WindowForm::kJoined;
  static constexpr int kRadix = Transform::kRadix;
  static constexpr int kTeethWritten = kForm == WindowForm::kLowerHalf ? kRadix
                                       : kJoined                       ? kRadix + kRadix / 2
                                                                       : 2 * kRadix;
  static constexpr int kTeethRead = kFolded ? 3 * kRadix : kTeethWritten;
  // Where there are registers to hold it in during the transforms.
  static constexpr bool kLoadsRemainderEarly = !kPresent<G> && Transform::kTeam < 512;

  __device__ const WindowOperand& signal() const {
    return kPresent<G> && stage_ == Stage::kPartner ? p_.partner : p_.input;
  }
  __device__ bool correlates() const { return kPresent<G> || p_.correlate; }
  __device__ bool accumulates() const { return kSame<G, R> && !kFolded && p_.accumulate; }

  template <class V, int kTeeth, bool kContiguous = !kStrided>
  __device__ auto signal_comb(const WindowOperand& operand, const SignalWindow<int>& window) const {
    return Comb<V, kRadix, kTeeth, kStrided ? 0 : Transform::kTeam, kContiguous>(
        operand, window, static_cast<int>(threadIdx.x % Transform::kTeam), Transform::kTeamLog,
        kStrided ? p_.log_pitch : 0);
  }
  template <class V, int kTeeth>
  __device__ auto filter_comb(const WindowOperand& operand, int filter, int split = 0) const {
    return signal_comb<V, kTeeth, false>(operand, p_.plain_window<int>(operand, filter, split));
  }
  __device__ auto remainder_comb(const WindowOperand& operand, int item) const {
    return signal_comb<R, kRadix>(operand, p_.plain_window<int>(operand, filter_, item));
  }

  __device__ void prefetch_after_items() const {
    if constexpr (kPresent<G>) {
      if (kJoined && split_ == 0) remainder_comb(p_.gradient_remainder, 0).prefetch();
      if (accumulates()) filter_comb<G, kTeethWritten>(p_.grad_filter, filter_, split_).prefetch();
    }
    if constexpr (kPresent<W>) {
      if (next_task_ < p_.tasks())
        filter_comb<W, kTeethRead>(p_.filter, p_.splits.quotient(next_task_)).prefetch();
    }
  }

  __device__ void prepare_to_join(Registers& input) {
    if constexpr (kPresent<W>) {
      wait_for_earlier_kernels<kStart>();
      const auto comb = remainder_comb(p_.output_remainder, item_);
      kLoadsRemainderEarly ? comb.load(remainder_) : comb.prefetch();
    }
    if (!correlates()) return;
#pragma unroll
    for (int i = 0; i < kRadix; ++i) spread_gradient(input[i].re, input[i].im);
  }

  __device__ void join(Registers& v) const {
    if (correlates()) {
#pragma unroll
      for (int i = 0; i < kRadix; ++i) join_correlation(v[i].re, v[i].im, remainder_[i].re);
    } else {
#pragma unroll
      for (int i = 0; i < kRadix; ++i) join_convolution(v[i].re, v[i].im, remainder_[i].re);
    }
  }

  const ProductParams& p_;
  int items_;
  int next_task_;
  int filter_;
  int split_;
  int item_;
  Stage stage_;
  SignalWindow<int> window_{};
  Registers remainder_;
};

template <class T, class W, class G, int kLog, WindowForm kForm, bool kInParts, int kThreads, int kBlocks,
          Start kStart>
__global__ void __launch_bounds__(kThreads, kBlocks)
    multiply_windows(const __grid_constant__ ProductParams p) {
  using R = Real<T>;
  using Transform = Fft<R, kLog, fft_radix_log(kLog, sizeof(R)), kInParts>;
  using Registers = typename Transform::Registers;
  constexpr int kRadix = Transform::kRadix;
  constexpr int kTeams = kThreads / Transform::kTeam;
  constexpr bool kOutput = kPresent<W>;
  constexpr bool kGradient = kPresent<G>;
  static_assert(kTeams == 1 || Transform::kTeam <= 32, "a team that spans warps uses the block's barrier");

  extern __shared__ __align__(16) char shared[];
  const Stash<R, kRadix, kThreads> partner(shared);
  const Transform transform(shared + (kGradient ? partner.kBytes : 0));

  const int items = p.items();
  if (p.segments != nullptr) let_next_kernel_start();
  if (items == 0) return wait_for_earlier_kernels<kStart>();
  const int teams = gridDim.x * kTeams;
  const int team = blockIdx.x * kTeams + (kTeams > 1 ? threadIdx.x / Transform::kTeam : 0);
  for (int task = team; task < p.tasks(); task += teams) {
    Walk<T, W, G, Transform, kForm, kStart> walk(p, items, task, task + teams);
    Registers filter;
    Registers sum;
#pragma unroll
    for (int i = 0; i < kRadix; ++i) sum[i].re = sum[i].im = 0;
    while (kGradient || walk.stage() != Stage::kGradient) {
      const Stage stage = walk.stage();
      Registers v;
      if (kGradient && stage == Stage::kGradient) {
        v = sum;
        Transform::synchronise();
      } else {
        walk.take(v);
        transform.template forward<kForm == WindowForm::kLowerHalf>(v);
        if (kOutput && stage == Stage::kFilter) {
#pragma unroll
          for (int i = 0; i < kRadix; ++i) filter[i] = kGradient || p.correlate ? v[i].conjugate() : v[i];
          continue;
        }
        if constexpr (kGradient) {
          if (stage == Stage::kPartner) {
            partner.put(v);
            continue;
          }
          partner.for_each([&](int i, Complex<R> z) { sum[i] = sum[i].plus(v[i], z.conjugate()); });
        }
        if constexpr (kOutput) {
#pragma unroll
          for (int i = 0; i < kRadix; ++i) v[i] = v[i] * filter[i];
        } else {
          continue;
        }
      }

      transform.inverse(v);
      if constexpr (kGradient) {
        if (stage == Stage::kGradient) {
          walk.store_gradient(v);
          break;
        }
      }
      if constexpr (kOutput) walk.store_output(v);
    }
  }
  wait_for_earlier_kernels<kStart>();
}

}  // namespace ng
