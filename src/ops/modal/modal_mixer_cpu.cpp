// The recurrence as it is written, one row at a time, in FP64, with vectors across the modes.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "ops/modal/modal_mixer_backends.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

using Samples = std::vector<double>;
using PerMode = std::array<double, kModalSet>;

// Some of a row's modes. Those that it lacks have no pole and no residue.
struct ModeSet {
  int64_t first = 0;
  int64_t count = 0;
  PerMode poles{};
  PerMode residues{};
};

// Adds the sum of residues * s to z, and returns the last s.
NG_VECTORISED PerMode scan(const ModeSet& set, PerMode s, const Samples& u, Samples& z) {
  for (size_t t = 0; t < u.size(); ++t) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int m = 0; m < kModalSet; ++m) {
      s[m] = set.poles[m] * s[m] + u[t];
      sum += set.residues[m] * s[m];
    }
    z[t] += sum;
  }
  return s;
}

struct ModeGradients {
  PerMode log_poles{};
  PerMode residues{};
};

// Carries `slope`, the derivative of s by the log pole, along with s, so that no s needs to be stored.
NG_VECTORISED ModeGradients differentiate_modes(const ModeSet& set, PerMode s, const Samples& u,
                                                const Samples& grad_z, const PerMode& grad_final) {
  ModeGradients gradients;
  PerMode slope{};
  for (size_t t = 0; t < u.size(); ++t) {
#pragma omp simd
    for (int m = 0; m < kModalSet; ++m) {
      slope[m] = set.poles[m] * (slope[m] + s[m]);
      s[m] = set.poles[m] * s[m] + u[t];
      gradients.log_poles[m] += grad_z[t] * slope[m];
      gradients.residues[m] += grad_z[t] * s[m];
    }
  }
  for (int m = 0; m < kModalSet; ++m)
    gradients.log_poles[m] = set.residues[m] * gradients.log_poles[m] + grad_final[m] * slope[m];
  return gradients;
}

// Takes the gradient of the final s to that of the initial one, and adds to grad_u on the way.
NG_VECTORISED PerMode scan_back(const ModeSet& set, PerMode grad_s, const Samples& grad_z, Samples& grad_u) {
  for (size_t t = grad_z.size(); t-- > 0;) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int m = 0; m < kModalSet; ++m) {
      grad_s[m] += set.residues[m] * grad_z[t];
      sum += grad_s[m];
      grad_s[m] *= set.poles[m];
    }
    grad_u[t] += sum;
  }
  return grad_s;
}

NG_VECTORISED void add_scaled(double* __restrict sums, double scale, const double* values, int64_t count) {
  for (int64_t t = 0; t < count; ++t) sums[t] += scale * values[t];
}

NG_VECTORISED double dot(const double* a, const double* b, int64_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t t = 0; t < count; ++t) sum += a[t] * b[t];
  return sum;
}

// One channel of one batch row. Its buffers serve row after row.
template <class T>
class Row {
 public:
  explicit Row(const ModalMixerParams& p) : p_(p), past_(p.taps - 1), u_(p.length), z_(p.length) {}

  void forward(int64_t row) {
    project(row);
    for_each_set([&](const ModeSet& set) {
      write_modes(p_.final.modes, set, scan(set, read_modes(p_.initial.modes, set), u_, z_));
    });
    for (int64_t t = 0; t < p_.length; ++t) z_[t] *= projected_[0][t];
    narrow(z_.data(), p_.length, p_.y.row<T>(batch_, channel_));
    if (p_.final.history == nullptr) return;
    for (int i = 0; i < 3; ++i) narrow(x_[i].data() + p_.length, past_, history(p_.final, i));
  }

  void backward(int64_t row) {
    project(row);
    grad_y_.resize(p_.length);
    grad_z_.resize(p_.length);
    grad_u_.resize(p_.length);
    widen(p_.grad_y.row<T>(batch_, channel_), p_.length, grad_y_.data());
    for (int64_t t = 0; t < p_.length; ++t) {
      grad_z_[t] = grad_y_[t] * projected_[0][t];
      grad_u_[t] = skip_ * grad_z_[t];
    }
    static_cast<Real<T>*>(p_.skip_shares)[row] =
        static_cast<Real<T>>(dot(grad_z_.data(), u_.data(), p_.length));
    for_each_set([&](const ModeSet& set) {
      const PerMode initial = read_modes(p_.initial.modes, set);
      const PerMode grad_final = read_modes(p_.grad_final.modes, set);
      scan(set, initial, u_, z_);
      const ModeGradients gradients = differentiate_modes(set, initial, u_, grad_z_, grad_final);
      write_modes(p_.log_pole_shares, set, gradients.log_poles);
      write_modes(p_.residue_shares, set, gradients.residues);
      write_modes(p_.grad_initial.modes, set, scan_back(set, grad_final, grad_z_, grad_u_));
    });
    project_back(0, grad_y_, z_);
    project_back(1, grad_u_, projected_[2]);
    project_back(2, grad_u_, projected_[1]);
  }

 private:
  static void widen(const T* source, int64_t count, double* values) {
    std::transform(source, source + count, values, [](T value) { return to_real(value); });
  }

  static void narrow(const double* values, int64_t count, T* destination) {
    std::transform(values, values + count, destination,
                   [](double value) { return from_real<T>(static_cast<Real<T>>(value)); });
  }

  T* history(const ModalStateRef& state, int i) const {
    return static_cast<T*>(state.history) + (3 * row_ + i) * past_;
  }

  double tap(int i, int64_t j) const { return p_.projection.of_channel<double>(3 * channel_ + i, j); }

  // Finds p_i and u, and starts z with the skip.
  void project(int64_t row) {
    row_ = row;
    batch_ = row / p_.channels;
    channel_ = row % p_.channels;
    skip_ = p_.skip.data == nullptr ? 0.0 : p_.skip.of_channel<double>(channel_, 0);
    for (int i = 0; i < 3; ++i) {
      x_[i].assign(past_ + p_.length, 0.0);
      if (p_.initial.history != nullptr) widen(history(p_.initial, i), past_, x_[i].data());
      widen(p_.x.row<T>(batch_, 3 * channel_ + i), p_.length, x_[i].data() + past_);
      projected_[i].assign(p_.length, 0.0);
      for (int64_t j = 0; j < p_.taps; ++j)
        add_scaled(projected_[i].data(), tap(i, j), x_[i].data() + past_ - j, p_.length);
    }
    for (int64_t t = 0; t < p_.length; ++t) {
      u_[t] = projected_[1][t] * projected_[2][t];
      z_[t] = skip_ * u_[t];
    }
  }

  // The gradient of p_i is a * b.
  void project_back(int i, const Samples& a, const Samples& b) {
    grad_p_.resize(p_.length);
    for (int64_t t = 0; t < p_.length; ++t) grad_p_[t] = a[t] * b[t];
    grad_x_.assign(past_ + p_.length, 0.0);
    if (p_.grad_final.history != nullptr) widen(history(p_.grad_final, i), past_, grad_x_.data() + p_.length);
    for (int64_t j = 0; j < p_.taps; ++j) {
      add_scaled(grad_x_.data() + past_ - j, tap(i, j), grad_p_.data(), p_.length);
      static_cast<Real<T>*>(p_.projection_shares)[(3 * row_ + i) * p_.taps + j] =
          static_cast<Real<T>>(dot(grad_p_.data(), x_[i].data() + past_ - j, p_.length));
    }
    if (p_.grad_initial.history != nullptr) narrow(grad_x_.data(), past_, history(p_.grad_initial, i));
    if (p_.grad_x.data != nullptr)
      narrow(grad_x_.data() + past_, p_.length, p_.grad_x.row<T>(batch_, 3 * channel_ + i));
  }

  template <class Visit>
  void for_each_set(Visit visit) const {
    for (int64_t first = 0; first < p_.modes.count; first += kModalSet) {
      ModeSet set{first, std::min<int64_t>(kModalSet, p_.modes.count - first)};
      for (int64_t m = 0; m < set.count; ++m) {
        set.poles[m] = std::exp(p_.modes.log_pole<double>(channel_, first + m));
        set.residues[m] = p_.modes.residue<double>(channel_, first + m);
      }
      visit(set);
    }
  }

  PerMode read_modes(const void* data, const ModeSet& set) const {
    PerMode values{};
    if (data != nullptr)
      std::copy_n(static_cast<const Real<T>*>(data) + row_ * p_.modes.count + set.first, set.count,
                  values.begin());
    return values;
  }

  void write_modes(void* data, const ModeSet& set, const PerMode& values) const {
    if (data != nullptr)
      std::copy_n(values.begin(), set.count, static_cast<Real<T>*>(data) + row_ * p_.modes.count + set.first);
  }

  const ModalMixerParams& p_;
  int64_t past_;
  int64_t row_ = 0;
  int64_t batch_ = 0;
  int64_t channel_ = 0;
  double skip_ = 0;
  std::array<Samples, 3> x_;  // After their history.
  std::array<Samples, 3> projected_;
  Samples u_, z_, grad_y_, grad_z_, grad_u_, grad_p_, grad_x_;
};

template <class Visit>
void for_each_row(const ModalMixerParams& p, Visit visit) {
  dispatch_real(p.dtype, [&]<class T>(T) {
    cpu::parallel_rows(p.batch * p.channels, p.length * p.modes.count, [&](int64_t begin, int64_t end) {
      Row<T> worker(p);
      for (int64_t row = begin; row < end; ++row) visit(worker, row);
    });
  });
}

}  // namespace

void modal_mixer_cpu(const ModalMixerParams& p) {
  for_each_row(p, [](auto& worker, int64_t row) { worker.forward(row); });
}

void modal_mixer_backward_cpu(const ModalMixerParams& p) {
  for_each_row(p, [](auto& worker, int64_t row) { worker.backward(row); });
}

}  // namespace ng::ops
