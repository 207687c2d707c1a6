// A transform of N complex points, modulo z^N - i, by a team of threads that hold them in registers.
//
// Forward, a level splits each remainder modulo z^2m - w^2 into those modulo z^m - w and z^m + w. That leaves
// the spectrum in bit-reversed order, which no product minds, and from which the inverse decimates in time.
// Both ways a butterfly is six FMAs, twiddle included, and the first pass has constant roots.
//
// A pass does up to five levels on the points of one thread: those whose positions differ only in a field of
// bits. The thread's index supplies the other bits. Between passes the field moves, by an exchange through
// shared memory that is free of bank conflicts. Only the first exchange reaches beyond a warp.
#pragma once

#include "ops/fft_conv/roots.cuh"

namespace ng {

template <class R, int kCount>
struct Points {
  Complex<R> values[kCount];

  __device__ Complex<R>& operator[](int i) { return values[i]; }
  __device__ const Complex<R>& operator[](int i) const { return values[i]; }
};

// A team transforms 2^kColumnLog interleaved columns. In the time domain, point i of its thread t has
// position t + kTeam * i. With kInParts an exchange moves real and then imaginary parts, through half the
// memory.
template <class R, int kLog, int kRadixLog, bool kInParts, int kColumnLog = 0>
class Fft {
  static constexpr int kTopField = kLog + kColumnLog - kRadixLog;  // A field is named by its lowest bit.

 public:
  static constexpr int kRadix = 1 << kRadixLog;
  static constexpr int kTeamLog = kTopField;
  static constexpr int kTeam = 1 << kTeamLog;
  // Of shared memory, for each thread of the block.
  static constexpr int kBytes = (kRadix + 1) * sizeof(R) * (kInParts ? 1 : 2);
  using Registers = Points<R, kRadix>;

  __device__ explicit Fft(void* shared) : shared_(shared) {}

  // kReal promises that the imaginary parts are zero. They are not read.
  template <bool kReal>
  __device__ void forward(Registers& v) const {
    if constexpr (kTopField > kColumnLog) synchronise();
#pragma unroll
    for (int level = 0; level < kRadixLog; ++level) {
      const int span = kRadix >> (level + 1);
#pragma unroll
      for (int pair = 0; pair < kRadix / 2; ++pair) {
        const int i = pair / span * span + pair;
        const Complex<R> w = constant_root<R>(1 + 4 * reverse_bits(pair / span, level), level + 3);
        if (kReal && level == 0) {
          const R a = v[i].re;
          const R b = v[i + span].re;
          v[i] = {fma(w.re, b, a), w.im * b};
          v[i + span] = {fma(-w.re, b, a), -v[i].im};
        } else {
          butterfly(v[i], v[i + span], w);
        }
      }
    }
    forward_below<kTopField>(v);
  }

  // Exact but for rounding: it divides by N. It must follow a forward transform, or synchronise().
  __device__ void inverse(Registers& v) const {
    inverse_up_to<kTopField>(v);
    constexpr R kScale = R{1} / (1 << kLog);
#pragma unroll
    for (int i = 0; i < kRadix; ++i) {
      const Complex<R> w = constant_root<R>(i, kRadixLog + 2);
      v[i] = v[i] * Complex<R>{w.re * kScale, -w.im * kScale};
    }
  }

  __device__ static void synchronise() { synchronise<kTopField>(); }

 private:
  static constexpr int field_below(int field) {
    return field - kRadixLog > kColumnLog ? field - kRadixLog : kColumnLog;
  }

  __device__ static void butterfly(Complex<R>& a, Complex<R>& b, Complex<R> w) {
    const Complex<R> sum = a.plus(w, b);
    b = {fma(R{2}, a.re, -sum.re), fma(R{2}, a.im, -sum.im)};
    a = sum;
  }

  // For each level from kLevel on, the root that this thread's butterflies share.
  template <int kBits, bool kForward, int kLevel>
  __device__ static void load_roots(Complex<R> (&roots)[kRadixLog], int t) {
    if constexpr (kLevel < kRadixLog) {
      roots[kLevel] = load_root<R, kBits, kBits + kLevel + (kForward ? 3 : 1), kForward>(t);
      load_roots<kBits, kForward, kLevel + 1>(roots, t);
    }
  }

  template <int kAbove>
  __device__ void forward_below(Registers& v) const {
    if constexpr (kAbove > kColumnLog) {
      constexpr int kField = field_below(kAbove);
      constexpr int kFirst = kRadixLog - (kAbove - kField);
      Complex<R> roots[kRadixLog];
      load_roots<kTopField - kField, true, kFirst>(roots, threadIdx.x % kTeam >> kField);
      exchange<kAbove, kField>(v);
#pragma unroll
      for (int level = kFirst; level < kRadixLog; ++level) {
        const int span = kRadix >> (level + 1);
#pragma unroll
        for (int pair = 0; pair < kRadix / 2; ++pair) {
          const int i = pair / span * span + pair;
          butterfly(v[i], v[i + span], rotate(roots[level], reverse_bits(pair / span, level), level + 1));
        }
      }
      forward_below<kField>(v);
    }
  }

  __device__ static void inverse_constant_levels(Registers& v) {
#pragma unroll
    for (int level = 0; level < kRadixLog; ++level) {
      const int span = 1 << level;
#pragma unroll
      for (int pair = 0; pair < kRadix / 2; ++pair) {
        const int k = pair % span;
        Complex<R>& a = v[2 * pair - k];
        Complex<R>& b = v[2 * pair - k + span];
        if (k == 0 || 2 * k == span) {
          const Complex<R> turned = k == 0 ? b : Complex<R>{b.im, -b.re};
          b = {a.re - turned.re, a.im - turned.im};
          a = {a.re + turned.re, a.im + turned.im};
        } else {
          butterfly(a, b, constant_root<R>(k, level + 1).conjugate());
        }
      }
    }
  }

  // The roots of z^N - i are those of unity, turned. Undoing that turn multiplies each position by a root:
  // the last pass folds the thread's factor of it into its first level, and inverse() applies the rest.
  template <int kField>
  __device__ void inverse_up_to(Registers& v) const {
    if constexpr (kField == kColumnLog) {
      inverse_constant_levels(v);
    } else {
      constexpr int kBelow = field_below(kField);
      constexpr int kFirst = kRadixLog - (kField - kBelow);
      constexpr int kBits = kField - kColumnLog;
      inverse_up_to<kBelow>(v);
      const int t = threadIdx.x % (1 << kField) >> kColumnLog;
      Complex<R> roots[kRadixLog];
      load_roots<kBits, false, kFirst>(roots, t);
      Complex<R> turn;
      if constexpr (kField == kTopField) turn = load_root<R, kBits, kLog + 2, false>(t);
      exchange<kBelow, kField>(v);
      if constexpr (kField == kTopField) roots[kFirst] = roots[kFirst] * turn;
#pragma unroll
      for (int level = kFirst; level < kRadixLog; ++level) {
        const int span = 1 << level;
#pragma unroll
        for (int pair = 0; pair < kRadix / 2; ++pair) {
          const int k = pair % span;
          Complex<R>& a = v[2 * pair - k];
          if (kField == kTopField && level == kFirst) a = a * turn.conjugate();
          butterfly(a, v[2 * pair - k + span], rotate(roots[level], k, level + 1).conjugate());
        }
      }
    }
  }

  // Waits for the 2^kScope threads that share this one's part of the buffer. A team larger than a warp is
  // the whole block.
  template <int kScope>
  __device__ static void synchronise() {
    if constexpr (kScope > 5) {
      __syncthreads();
    } else if constexpr (kTeam >= 32) {
      __syncwarp();
    } else {
      __syncwarp(((1U << kTeam) - 1) << (threadIdx.x % 32 / kTeam * kTeam));
    }
  }

  // Where this thread's point i lies under a field. The padding shifts the banks from one group of threads to
  // the next, and is the same share in every exchange, so a warp keeps to one part of the buffer.
  template <int kField, int kLowerField>
  __device__ static int slot(int i) {
    const auto padded = [](int position) {
      return position + (position >> (kLowerField + kRadixLog) << kLowerField);
    };
    const int t = threadIdx.x;
    return padded((t >> kField << (kField + kRadixLog)) + t % (1 << kField)) + padded(i << kField);
  }

  template <int kFrom, int kTo>
  __device__ void exchange(Registers& v) const {
    constexpr int kLower = kFrom < kTo ? kFrom : kTo;
    constexpr int kUpper = kFrom + kTo - kLower;
    const auto move = [&]<class Value>(Value* buffer, auto part) {
#pragma unroll
      for (int i = 0; i < kRadix; ++i) buffer[slot<kFrom, kLower>(i)] = part(i);
      synchronise<kUpper>();
#pragma unroll
      for (int i = 0; i < kRadix; ++i) part(i) = buffer[slot<kTo, kLower>(i)];
    };
    if constexpr (kInParts) {
      move(static_cast<R*>(shared_), [&](int i) -> R& { return v[i].re; });
      synchronise<kUpper>();
      move(static_cast<R*>(shared_), [&](int i) -> R& { return v[i].im; });
    } else {
      move(static_cast<Complex<R>*>(shared_), [&](int i) -> Complex<R>& { return v[i]; });
    }
    // Waiting now, and not before the next exchange, lets that one's stores mingle with the butterflies.
    if constexpr (kTo > kColumnLog && kTo < kTopField) synchronise<kTo>();
  }

  void* shared_;
};

}  // namespace ng
