// The filter and its gradients in FP64, a span at a time.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/dtype.h"
#include "ops/modal/implicit_filter_backends.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

using Span = std::array<double, kFilterSpan>;

struct Task {
  int64_t channel;
  int64_t begin;
  int count;
};

// Calls visit(i, pole^(begin + i)) for each sample of a task.
template <class Visit>
void for_each_power(const Task& task, double log_pole, Visit visit) {
  std::array<double, kFilterStep> within{1};
  const double pole = std::exp(log_pole);
  for (int i = 1; i < kFilterStep; ++i) within[i] = within[i - 1] * pole;
  for (int step = 0; step < task.count; step += kFilterStep) {
    const double at_step = std::exp(log_pole * static_cast<double>(task.begin + step));
    const int count = std::min(kFilterStep, task.count - step);
    for (int i = 0; i < count; ++i) visit(step + i, at_step * within[i]);
  }
}

NG_VECTORISED void add_mode(const Task& task, double log_pole, double residue, Span& h) {
  for_each_power(task, log_pole, [&](int i, double power) { h[i] += residue * power; });
}

template <class Visit>
void for_each_task(const ImplicitFilterParams& p, Visit visit) {
  dispatch_real(p.h.dtype, [&]<class T>(T) {
    cpu::parallel_rows(p.spans() * p.channels, kFilterSpan * p.modes.count, [&](int64_t first, int64_t end) {
      for (int64_t index = first; index < end; ++index) {
        const int64_t begin = index / p.channels * kFilterSpan;
        const Task task{index % p.channels, begin,
                        static_cast<int>(std::min<int64_t>(kFilterSpan, p.length - begin))};
        visit(index, task, static_cast<T*>(p.h.data) + task.channel * p.h.stride + begin);
      }
    });
  });
}

}  // namespace

void implicit_filter_cpu(const ImplicitFilterParams& p) {
  for_each_task(p, [&]<class T>(int64_t, const Task& task, T* h) {
    Span sums{};
    for (int64_t mode = 0; mode < p.modes.count; ++mode)
      add_mode(task, p.modes.log_pole<double>(task.channel, mode),
               p.modes.residue<double>(task.channel, mode), sums);
    for (int i = 0; i < task.count; ++i) h[i] = from_real<T>(static_cast<Real<T>>(sums[i]));
  });
}

void implicit_filter_backward_cpu(const ImplicitFilterParams& p) {
  for_each_task(p, [&]<class T>(int64_t index, const Task& task, const T* grad_h) {
    Span grad{};
    std::transform(grad_h, grad_h + task.count, grad.begin(), [](T value) { return to_real(value); });
    for (int64_t mode = 0; mode < p.modes.count; ++mode) {
      double sum = 0;
      double moment = 0;
      for_each_power(task, p.modes.log_pole<double>(task.channel, mode), [&](int i, double power) {
        sum += grad[i] * power;
        moment += grad[i] * power * static_cast<double>(task.begin + i);
      });
      const int64_t share = index * p.modes.count + mode;
      static_cast<Real<T>*>(p.residue_shares)[share] = static_cast<Real<T>>(sum);
      static_cast<Real<T>*>(p.log_pole_shares)[share] =
          static_cast<Real<T>>(p.modes.residue<double>(task.channel, mode) * moment);
    }
  });
}

}  // namespace ng::ops
