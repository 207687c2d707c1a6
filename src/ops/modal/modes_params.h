// What the kernels of modal filters share: parameters read where they lie, and the sums of their gradients.
#pragma once

#include "core/divisor.h"
#include "core/formats.h"

namespace ng {

// A matrix of any real type and strides, each row of which serves a group of channels. Kernels touch it once
// for each channel, so they are not specialised on its type. A null `data` means that it is absent.
struct ParameterRef {
  void* data;
  int64_t row_stride;
  int64_t col_stride;
  Divisor group;  // Channels to a row.
  DType dtype;

  template <class Value>
  NG_PORTABLE Value of_channel(int64_t channel, int64_t col) const {
    const int64_t index = group.quotient(static_cast<int>(channel)) * row_stride + col * col_stride;
    if (dtype == DType::kBFloat16) return to_float(static_cast<const bf16*>(data)[index]);
    if (dtype == DType::kFloat16) return to_float(static_cast<const f16*>(data)[index]);
    if constexpr (kSame<Value, double>) {
      if (dtype == DType::kFloat64) return static_cast<const double*>(data)[index];
    }
    return static_cast<const float*>(data)[index];
  }

  NG_PORTABLE void set(int64_t row, int64_t col, double value) const {
    const int64_t index = row * row_stride + col * col_stride;
    if (dtype == DType::kBFloat16) {
      static_cast<bf16*>(data)[index] = from_float<bf16>(static_cast<float>(value));
    } else if (dtype == DType::kFloat16) {
      static_cast<f16*>(data)[index] = from_float<f16>(static_cast<float>(value));
    } else if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[index] = static_cast<float>(value);
    } else {
      static_cast<double*>(data)[index] = value;
    }
  }
};

struct ModesRef {
  ParameterRef log_poles;
  ParameterRef residues;
  int64_t count;

  // Never so negative that a multiple of it is infinite. The pole is zero either way, even in FP64.
  template <class Value>
  NG_PORTABLE Value log_pole(int64_t channel, int64_t mode) const {
    constexpr Value kLeast = -1000;
    const auto value = log_poles.of_channel<Value>(channel, mode);
    return value < kLeast ? kLeast : value;
  }

  template <class Value>
  NG_PORTABLE Value residue(int64_t channel, int64_t mode) const {
    return residues.of_channel<Value>(channel, mode);
  }
};

inline constexpr int kMostGradientSums = 4;
inline constexpr int kGradientSumThreads = 256;

// gradient[row, col] = the sum of shares[term, channel, col] over all terms, and the channels of that row.
struct GradientSum {
  const void* shares;
  ParameterRef gradient;
  int64_t rows;
  int64_t cols;
  int64_t terms;

  NG_PORTABLE int64_t addends() const { return terms * gradient.group.value; }
  // Where addend `i` of an element lies in `shares`.
  NG_PORTABLE int64_t index(int64_t row, int64_t col, int64_t i) const {
    const int64_t group = gradient.group.value;
    const int64_t term = group == 1 ? i : i / group;
    return ((term * rows + row) * group + (i - term * group)) * cols + col;
  }
};

struct GradientSumParams {
  GradientSum sums[kMostGradientSums];
  int64_t end_block[kMostGradientSums];  // On a GPU, each sum has its own blocks.
  int team[kMostGradientSums];           // Lanes to an element: 1 or 32.
};

}  // namespace ng
