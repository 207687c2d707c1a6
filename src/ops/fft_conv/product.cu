// Products of windows, and the filter's gradient, in one kernel.
//
// Algorithm: a team of threads takes a filter and walks through its items, with one window in registers. It
//   transforms the filter once and keeps the spectrum, and it sums the gradient as a spectrum too, so an item
//   costs two transforms forward and three backward. All of them run through one copy of the code for each
//   direction, which keeps the loop in the instruction cache. Teams are persistent, and each window is
//   prefetched while the one before it is transformed.
// Traffic: each operand crosses memory once, but for the rows that chunks share.
// Limits: 2^7 to 2^14 points. The window, the filter's spectrum and the sum are in registers, and the
//   partner's spectrum is in shared memory.
#include "ops/fft_conv/comb.cuh"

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
template <class T, class W, class G, class Transform, WindowForm kForm>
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
      load<T, !kStrided>(signal(), window_, v);
    } else if constexpr (kPresent<W>) {
      load<W, false>(p_.filter, p_.plain_window<int>(p_.filter, filter_), v);
    }
    if (stage_ == Stage::kInput) {
      if constexpr (kJoined) prepare_to_join(v);
      item_ += p_.splits.value;
    }
    stage_ = stage_ == Stage::kPartner ? Stage::kInput : item_ < items_ ? kItemStart : Stage::kGradient;
    if (stage_ != Stage::kGradient) {
      window_ = p_.signal_window<int>(signal(), filter_, item_);
      prefetch<T, !kStrided>(signal(), window_);
    } else if constexpr (kPresent<W>) {
      if (next_task_ < p_.tasks())
        prefetch<W, false>(p_.filter, p_.plain_window<int>(p_.filter, p_.splits.quotient(next_task_)));
    }
  }

  // For the input that was taken last.
  __device__ void store_output(Registers& v) const {
    const int item = item_ - p_.splits.value;
    if constexpr (kJoined) join(v, p_.output_remainder, item);
    if constexpr (kFolded) {
      comb<R, true>(p_.output, p_.plain_window<int>(p_.output, filter_, item)).store(v);
    } else {
      comb<T, !kStrided>(p_.output, p_.signal_window<int>(p_.output, filter_, item)).store(v);
    }
  }

  __device__ void store_gradient(Registers& v) const {
    if (kJoined && split_ == 0) join(v, p_.gradient_remainder, 0);
    const auto gradient =
        comb<G, false>(p_.grad_filter, p_.plain_window<int>(p_.grad_filter, filter_, split_));
    if (kSame<G, R> && !kFolded && p_.accumulate) gradient.add_to(v);
    gradient.store(v);
  }

 private:
  using R = Real<T>;
  static constexpr int kRadix = Transform::kRadix;
  static constexpr bool kStrided = kForm == WindowForm::kStrided;
  static constexpr bool kFolded = kForm == WindowForm::kFolded;
  static constexpr bool kJoined = kForm == WindowForm::kJoined;

  __device__ const WindowOperand& signal() const {
    return kPresent<G> && stage_ == Stage::kPartner ? p_.partner : p_.input;
  }
  __device__ bool correlates() const { return kPresent<G> || p_.correlate; }

  template <class V, bool kContiguous, bool kLowerHalf = kForm == WindowForm::kLowerHalf>
  __device__ auto comb(const WindowOperand& operand, const Window<int>& window) const {
    return Comb<V, kRadix, kLowerHalf, kStrided ? 0 : Transform::kTeam, kContiguous>(
        operand, window, static_cast<int>(threadIdx.x % Transform::kTeam), Transform::kTeamLog,
        kStrided ? p_.log_pitch : 0);
  }

  // What lies past a folded window.
  template <class V, bool kContiguous>
  __device__ auto overhang(const WindowOperand& operand, const Window<int>& window) const {
    constexpr int kRows = 2 * kRadix * Transform::kTeam;
    return comb<V, kContiguous, true>(operand,
                                      {window.offset + kRows * operand.row_stride, 0, window.end - kRows});
  }

  __device__ auto remainder(const WindowOperand& operand, int item) const {
    return comb<R, true, true>(operand, p_.plain_window<int>(operand, filter_, item));
  }

  template <class V, bool kContiguous>
  __device__ void load(const WindowOperand& operand, const Window<int>& window, Registers& v) const {
    comb<V, kContiguous>(operand, window).load(v);
    if constexpr (kFolded) {
      Registers beyond;
      overhang<V, kContiguous>(operand, window).load(beyond);
#pragma unroll
      for (int i = 0; i < kRadix; ++i) v[i].re -= beyond[i].re;
    }
  }

  template <class V, bool kContiguous>
  __device__ void prefetch(const WindowOperand& operand, const Window<int>& window) const {
    comb<V, kContiguous>(operand, window).prefetch();
    if constexpr (kFolded) overhang<V, kContiguous>(operand, window).prefetch();
  }

  __device__ void prepare_to_join(Registers& input) const {
    if constexpr (kPresent<W>) remainder(p_.output_remainder, item_).prefetch();
    if (!correlates()) return;
#pragma unroll
    for (int i = 0; i < kRadix; ++i) spread_gradient(input[i].re, input[i].im);
  }

  __device__ void join(Registers& v, const WindowOperand& operand, int item) const {
    Registers other;
    remainder(operand, item).load(other);
    if (correlates()) {
#pragma unroll
      for (int i = 0; i < kRadix; ++i) join_correlation(v[i].re, v[i].im, other[i].re);
    } else {
#pragma unroll
      for (int i = 0; i < kRadix; ++i) join_convolution(v[i].re, v[i].im, other[i].re);
    }
  }

  const ProductParams& p_;
  int items_;
  int next_task_;
  int filter_;
  int split_;
  int item_;
  Stage stage_;
  Window<int> window_{};
};

template <class T, class W, class G, int kLog, WindowForm kForm, bool kInParts, int kThreads, int kBlocks>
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
  if (items == 0) return;
  const int teams = gridDim.x * kTeams;
  const int team = blockIdx.x * kTeams + (kTeams > 1 ? threadIdx.x / Transform::kTeam : 0);
  for (int task = team; task < p.tasks(); task += teams) {
    Walk<T, W, G, Transform, kForm> walk(p, items, task, task + teams);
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
}

}  // namespace ng
