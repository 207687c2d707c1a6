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
  int first = 0;
  int count = 0;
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
  explicit Row(const ModalMixerParams& p)
      : p_(p), length_(p.extent.length), past_(p.extent.history), u_(length_), z_(length_) {}

  void forward(int row) {
    project(row);
    for_each_set([&](const ModeSet& set) {
      write_modes(p_.final.modes, set, scan(set, read_modes(p_.initial.modes, set), u_, z_));
    });
    for (int64_t t = 0; t < length_; ++t) z_[t] *= projected_[0][t];
    narrow(z_.data(), length_, p_.y.at<T>(batch_, channel_));
    if (p_.final.history.data == nullptr) return;
    for (int i = 0; i < 3; ++i) narrow(x_[i].data() + length_, past_, history(p_.final, i));
  }

  void backward(int row) {
    project(row);
    gate_back();
    p_.grad_skip.put(batch_, channel_, 0, real(dot(grad_z_.data(), u_.data(), length_)));
    for_each_set([&](const ModeSet& set) {
      const PerMode initial = read_modes(p_.initial.modes, set);
      const PerMode grad_final = read_modes(p_.final.modes, set);
      scan(set, initial, u_, z_);
      const ModeGradients gradients = differentiate_modes(set, initial, u_, grad_z_, grad_final);
      for (int m = 0; m < set.count; ++m)
        p_.grad_modes.put(batch_, channel_, set.first + m, real(gradients.log_poles[m]),
                          real(gradients.residues[m]));
      write_modes(p_.grad_initial.modes, set, scan_back(set, grad_final, grad_z_, grad_u_));
    });
    project_back(0, grad_y_, z_);
    project_back(1, grad_u_, projected_[2]);
    project_back(2, grad_u_, projected_[1]);
  }

  void summarise(int row) {
    project(row);
    if (p_.y.data == nullptr)
      return for_each_set(
          [&](const ModeSet& set) { write_modes(p_.final.modes, set, scan(set, {}, u_, z_)); });
    gate_back();
    for_each_set([&](const ModeSet& set) {
      write_modes(p_.grad_initial.modes, set, scan_back(set, {}, grad_z_, grad_u_));
    });
  }

 private:
  static Real<T> real(double value) { return static_cast<Real<T>>(value); }

  static void widen(const T* source, int64_t count, double* values) {
    std::transform(source, source + count, values, [](T value) { return to_real(value); });
  }

  static void narrow(const double* values, int64_t count, T* destination) {
    std::transform(values, values + count, destination,
                   [](double value) { return from_real<T>(real(value)); });
  }

  int triple(int i) const { return 3 * channel_ + i; }
  T* history(const ModalStateRef& state, int i) const { return state.history.at<T>(batch_, triple(i)); }

  double tap(int i, int64_t j) const { return p_.projection.at<Real<T>>(triple(i), j); }

  // Finds p_i and u, and starts z with the skip.
  void project(int row) {
    batch_ = p_.extent.channels.quotient(row);
    channel_ = p_.extent.channels.remainder(row);
    skip_ = p_.skip.at<Real<T>>(channel_);
    for (int i = 0; i < 3; ++i) {
      x_[i].assign(past_ + length_, 0.0);
      if (p_.initial.history.data != nullptr) widen(history(p_.initial, i), past_, x_[i].data());
      widen(p_.x.at<T>(batch_, triple(i)), length_, x_[i].data() + past_);
      projected_[i].assign(length_, 0.0);
      for (int64_t j = 0; j <= past_; ++j)
        add_scaled(projected_[i].data(), tap(i, j), x_[i].data() + past_ - j, length_);
    }
    for (int64_t t = 0; t < length_; ++t) {
      u_[t] = projected_[1][t] * projected_[2][t];
      z_[t] = skip_ * u_[t];
    }
  }

  // Finds the gradient of z, and starts that of u with the skip.
  void gate_back() {
    grad_y_.resize(length_);
    grad_z_.resize(length_);
    grad_u_.resize(length_);
    widen(p_.y.at<T>(batch_, channel_), length_, grad_y_.data());
    for (int64_t t = 0; t < length_; ++t) {
      grad_z_[t] = grad_y_[t] * projected_[0][t];
      grad_u_[t] = skip_ * grad_z_[t];
    }
  }

  // The gradient of p_i is a * b.
  void project_back(int i, const Samples& a, const Samples& b) {
    grad_p_.resize(length_);
    for (int64_t t = 0; t < length_; ++t) grad_p_[t] = a[t] * b[t];
    grad_x_.assign(past_ + length_, 0.0);
    if (p_.final.history.data != nullptr) widen(history(p_.final, i), past_, grad_x_.data() + length_);
    for (int64_t j = 0; j <= past_; ++j) {
      add_scaled(grad_x_.data() + past_ - j, tap(i, j), grad_p_.data(), length_);
      p_.grad_projection.put(batch_, triple(i), j,
                             real(dot(grad_p_.data(), x_[i].data() + past_ - j, length_)));
    }
    if (p_.grad_initial.history.data != nullptr) narrow(grad_x_.data(), past_, history(p_.grad_initial, i));
    if (p_.grad_x.data != nullptr)
      narrow(grad_x_.data() + past_, length_, p_.grad_x.at<T>(batch_, triple(i)));
  }

  template <class Visit>
  void for_each_set(Visit visit) const {
    for (int first = 0; first < p_.modes.count(); first += kModalSet) {
      ModeSet set{first, std::min(kModalSet, p_.modes.count() - first)};
      for (int m = 0; m < set.count; ++m) {
        set.poles[m] = std::exp(double{p_.modes.log_pole<Real<T>>(channel_, first + m)});
        set.residues[m] = p_.modes.residue<Real<T>>(channel_, first + m);
      }
      visit(set);
    }
  }

  PerMode read_modes(const SignalRef& modes, const ModeSet& set) const {
    PerMode values{};
    if (modes.data != nullptr)
      std::copy_n(modes.at<Real<T>>(batch_, channel_) + set.first, set.count, values.begin());
    return values;
  }

  void write_modes(const SignalRef& modes, const ModeSet& set, const PerMode& values) const {
    if (modes.data != nullptr)
      std::copy_n(values.begin(), set.count, modes.at<Real<T>>(batch_, channel_) + set.first);
  }

  const ModalMixerParams& p_;
  int64_t length_;
  int64_t past_;
  int batch_ = 0;
  int channel_ = 0;
  double skip_ = 0;
  std::array<Samples, 3> x_;  // After their history.
  std::array<Samples, 3> projected_;
  Samples u_, z_, grad_y_, grad_z_, grad_u_, grad_p_, grad_x_;
};

template <class Visit>
void for_each_row(const ModalMixerParams& p, Visit visit) {
  dispatch_real(p.dtype, [&]<class T>(T) {
    cpu::parallel_rows(p.rows(), p.extent.length * p.modes.count(), [&](int64_t begin, int64_t end) {
      Row<T> worker(p);
      for (int64_t row = begin; row < end; ++row) visit(worker, static_cast<int>(row));
    });
  });
}

}  // namespace

void modal_mixer_cpu(const ModalMixerParams& p) {
  for_each_row(p, [](auto& worker, int row) { worker.forward(row); });
}

void modal_summary_cpu(const ModalMixerParams& p) {
  for_each_row(p, [](auto& worker, int row) { worker.summarise(row); });
}

void modal_mixer_backward_cpu(const ModalMixerParams& p) {
  for_each_row(p, [](auto& worker, int row) { worker.backward(row); });
}

}  // namespace ng::ops
