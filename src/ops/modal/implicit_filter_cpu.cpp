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
  int channel;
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
    const ConvExtent& extent = p.extent;
    cpu::parallel_rows(p.tasks(), int64_t{kFilterSpan} * p.modes.count(), [&](int64_t first, int64_t end) {
      for (int64_t index = first; index < end; ++index) {
        const int64_t begin = index % extent.spans.value * kFilterSpan;
        const Task task{static_cast<int>(index / extent.spans.value), begin,
                        static_cast<int>(std::min<int64_t>(kFilterSpan, extent.length - begin))};
        visit(task, static_cast<T*>(p.h.data) + task.channel * p.h.stride + begin);
      }
    });
  });
}

}  // namespace

void implicit_filter_cpu(const ImplicitFilterParams& p) {
  for_each_task(p, [&]<class T>(const Task& task, T* h) {
    Span sums{};
    for (int mode = 0; mode < p.modes.count(); ++mode)
      add_mode(task, p.modes.log_pole<Real<T>>(task.channel, mode),
               p.modes.residue<Real<T>>(task.channel, mode), sums);
    for (int i = 0; i < task.count; ++i) h[i] = from_real<T>(static_cast<Real<T>>(sums[i]));
  });
}

void implicit_filter_backward_cpu(const ImplicitFilterParams& p) {
  for_each_task(p, [&]<class T>(const Task& task, const T* grad_h) {
    Span grad{};
    std::transform(grad_h, grad_h + task.count, grad.begin(), [](T value) { return to_real(value); });
    for (int mode = 0; mode < p.modes.count(); ++mode) {
      double sum = 0;
      double moment = 0;
      for_each_power(task, p.modes.log_pole<Real<T>>(task.channel, mode), [&](int i, double power) {
        sum += grad[i] * power;
        moment += grad[i] * power * static_cast<double>(task.begin + i);
      });
      p.grad_modes.put(task.begin / kFilterSpan, task.channel, mode,
                       static_cast<Real<T>>(p.modes.residue<Real<T>>(task.channel, mode) * moment),
                       static_cast<Real<T>>(sum));
    }
  });
}

}  // namespace ng::ops
