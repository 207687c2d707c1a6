// The direct convolutions on the CPU. A task takes whole rows, each widened together with its state.
#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <vector>

#include "core/dtype.h"
#include "ops/conv/conv_backends.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

// Results are computed this many at a time, which keeps them in L1 from one tap to the next.
constexpr int64_t kBlock = 1024;

template <class R>
using Samples = std::vector<R>;

// A batch index and a channel. Its samples begin with `history` from the state, or with zeros in their place.
template <class R>
struct Row {
  const ConvExtent& extent;
  DType dtype;
  int64_t history;
  int64_t batch;
  int channel;

  Row member(int i) const { return {extent, dtype, history, batch, 3 * channel + i}; }

  Samples<R> read(const StatefulRef& signal) const {
    Samples<R> samples(history + extent.length);
    for (int64_t t = 0; signal.before.data != nullptr && t < history; ++t)
      load(signal.before, t, 1, &samples[t]);
    load(signal.now, 0, extent.length, &samples[history]);
    return samples;
  }

  void write(const StatefulRef& signal, const Samples<R>& samples) const {
    for (int64_t t = 0; signal.before.data != nullptr && t < history; ++t)
      store(signal.before, t, 1, &samples[t]);
    if (signal.now.data != nullptr) store(signal.now, 0, extent.length, &samples[history]);
  }

  Samples<R> taps(const FilterRef& filter) const {
    Samples<R> values(filter.taps);
    for (int64_t j = 0; j < filter.taps; ++j) values[j] = filter.at<R>(channel, j);
    return values;
  }

  void put(const PartialsRef& partials, const Samples<R>& gradient) const {
    for (int64_t j = 0; j < std::ssize(gradient); ++j) partials.put(batch, channel, j, gradient[j]);
  }

 private:
  int64_t index(const SignalRef& signal, int64_t time) const {
    return batch * signal.batch_stride + channel * signal.channel_stride + time * signal.time_stride;
  }

  void load(const SignalRef& signal, int64_t time, int64_t count, R* values) const {
    if constexpr (kSame<R, double>) {
      std::copy_n(signal.at<R>(batch, channel, time), count, values);
    } else {
      cpu::load(signal.data, dtype, index(signal, time), count, values);
    }
  }

  void store(const SignalRef& signal, int64_t time, int64_t count, const R* values) const {
    if constexpr (kSame<R, double>) {
      std::copy_n(values, count, signal.at<R>(batch, channel, time));
    } else {
      cpu::store(signal.data, dtype, index(signal, time), count, values);
    }
  }
};

// Calls task(row) for every row, with rows of the type that the arithmetic is done in.
template <class Params, class Task>
void for_each_row(const Params& p, int64_t taps, Task task) {
  const ConvExtent& extent = p.extent;
  const int64_t history = p.x.before.data == nullptr ? 0 : extent.history;
  const int channels = extent.channels.value;
  cpu::parallel_rows(extent.batch * channels, extent.length * ceil_div(taps, 8),
                     [&](int64_t begin, int64_t end) {
                       for (int64_t row = begin; row < end; ++row) {
                         const int channel = static_cast<int>(row % channels);
                         if (p.dtype == DType::kFloat64) {
                           task(Row<double>{extent, p.dtype, history, row / channels, channel});
                         } else {
                           task(Row<float>{extent, p.dtype, history, row / channels, channel});
                         }
                       }
                     });
}

// Calls visit(tap, begin, end, joined) to cover each time t >= tap, where joined(t) says whether that tap
// counts.
template <class Visit>
void for_each_tap(int64_t taps, int64_t length, const uint32_t* sequences, Visit visit) {
  for (int64_t first = 0; first < length; first += kBlock) {
    const int64_t end = std::min(first + kBlock, length);
    for (int64_t j = 0; j < std::min(taps, end); ++j) {
      if (sequences == nullptr) {
        visit(j, std::max(first, j), end, [](int64_t) { return true; });
      } else {
        visit(j, std::max(first, j), end,
              [=](int64_t t) { return sought(sequences[t]) == sequences[t - j]; });
      }
    }
  }
}

// y[t] = bias + the sum over j of taps[j] * x[t - j].
template <class R>
NG_VECTORISED Samples<R> convolve(const Samples<R>& taps, const Samples<R>& x, R bias = 0,
                                  const uint32_t* sequences = nullptr) {
  Samples<R> y(x.size(), bias);
  for_each_tap(std::ssize(taps), std::ssize(x), sequences,
               [&](int64_t j, int64_t begin, int64_t end, auto joined) {
                 const R tap = taps[j];
#pragma omp simd
                 for (int64_t t = begin; t < end; ++t) {
                   const R product = tap * x[t - j];
                   y[t] += joined(t) ? product : 0;
                 }
               });
  return y;
}

template <class R>
struct Gradients {
  Samples<R> x;
  Samples<R> taps;
};

template <class R>
NG_VECTORISED Gradients<R> convolve_backward(const Samples<R>& taps, const Samples<R>& x,
                                             const Samples<R>& grad_y, const uint32_t* sequences = nullptr) {
  Samples<R> grad_x(x.size());
  Samples<double> grad_taps(taps.size());
  for_each_tap(std::ssize(taps), std::ssize(x), sequences,
               [&](int64_t j, int64_t begin, int64_t end, auto joined) {
                 const R tap = taps[j];
                 R sum = 0;
#pragma omp simd reduction(+ : sum)
                 for (int64_t t = begin; t < end; ++t) {
                   const R through_tap = tap * grad_y[t];
                   const R through_x = x[t - j] * grad_y[t];
                   grad_x[t - j] += joined(t) ? through_tap : 0;
                   sum += joined(t) ? through_x : 0;
                 }
                 grad_taps[j] += sum;
               });
  return {std::move(grad_x), {grad_taps.begin(), grad_taps.end()}};
}

template <class R>
Samples<R> operator*(Samples<R> a, const Samples<R>& b) {
  std::ranges::transform(a, b, a.begin(), std::multiplies());
  return a;
}

template <class R>
NG_VECTORISED Samples<R> finish(Finish how, Samples<R> sums) {
  for (R& sum : sums) sum = finished(how, sum);
  return sums;
}

template <class R>
void clear_padding(const uint32_t* sequences, Samples<R>& samples) {
  for (size_t t = 0; sequences != nullptr && t < samples.size(); ++t)
    samples[t] = sequences[t] == 0 ? 0 : samples[t];
}

const uint32_t* sequences_of(const ConvParams& p, int64_t batch) {
  return p.sequences == nullptr ? nullptr : p.sequences + batch * p.sequences_stride;
}

// A mixer's signals before its last gate.
template <class R>
struct Mixed {
  std::array<Samples<R>, 3> x;
  std::array<Samples<R>, 3> projected;
  Samples<R> taps;  // The mixer's, with the skip.
  Samples<R> u;
  Samples<R> mixed;

  Mixed(const B2bParams& p, const Row<R>& row) : taps(row.taps(p.mixer)) {
    for (int i = 0; i < 3; ++i) {
      x[i] = row.member(i).read(p.x);
      projected[i] = convolve(row.member(i).taps(p.projection), x[i]);
    }
    taps[0] += p.skip.at<R>(row.channel);
    u = projected[1] * projected[2];
    mixed = convolve(taps, u);
  }
};

}  // namespace

void conv_cpu(const ConvParams& p) {
  for_each_row(p, p.weight.taps, [&]<class R>(const Row<R>& row) {
    const uint32_t* sequences = sequences_of(p, row.batch);
    Samples<R> y =
        finish(p.finish, convolve(row.taps(p.weight), row.read(p.x), p.bias.at<R>(row.channel), sequences));
    clear_padding(sequences, y);
    row.write(p.y, y);
  });
}

void conv_backward_cpu(const ConvParams& p) {
  for_each_row(p, p.weight.taps, [&]<class R>(const Row<R>& row) {
    const uint32_t* sequences = sequences_of(p, row.batch);
    const Samples<R> taps = row.taps(p.weight);
    const Samples<R> x = row.read(p.x);
    Samples<R> grad_sums = row.read(p.y);
    if (p.finish == Finish::kSilu) {
      grad_sums =
          finish(Finish::kSiluSlope, convolve(taps, x, p.bias.at<R>(row.channel), sequences)) * grad_sums;
    }
    clear_padding(sequences, grad_sums);
    const Gradients<R> gradients = convolve_backward(taps, x, grad_sums, sequences);
    row.write(p.grad_x, gradients.x);
    row.put(p.grad_weight, gradients.taps);
    if (p.grad_bias.data != nullptr)
      row.put(p.grad_bias, {static_cast<R>(std::reduce(grad_sums.begin(), grad_sums.end(), 0.0))});
  });
}

void b2b_cpu(const B2bParams& p) {
  for_each_row(p, p.mixer.taps, [&]<class R>(const Row<R>& row) {
    const Mixed<R> signals(p, row);
    row.write(p.y, signals.projected[0] * signals.mixed);
  });
}

void b2b_backward_cpu(const B2bParams& p) {
  for_each_row(p, p.mixer.taps, [&]<class R>(const Row<R>& row) {
    const Mixed<R> signals(p, row);
    const Samples<R> grad_y = row.read(p.y);
    const Gradients<R> mixer = convolve_backward(signals.taps, signals.u, grad_y * signals.projected[0]);
    row.put(p.grad_mixer, mixer.taps);
    row.put(p.grad_skip, mixer.taps);
    const std::array grad_projected{grad_y * signals.mixed, mixer.x * signals.projected[2],
                                    mixer.x * signals.projected[1]};
    for (int i = 0; i < 3; ++i) {
      const Gradients<R> projection =
          convolve_backward(row.member(i).taps(p.projection), signals.x[i], grad_projected[i]);
      row.member(i).write(p.grad_x, projection.x);
      row.member(i).put(p.grad_projection, projection.taps);
    }
  });
}

}  // namespace ng::ops
