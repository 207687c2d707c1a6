#include <algorithm>
#include <array>
#include <cmath>

#include "ops/qk_norm/qk_norm_backends.h"
#include "ops/rope/rope_backends.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/sums.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

using Head = std::array<float, kLargestNormalizedHead>;

// The rotation of one token's heads.
class Rotation {
 public:
  Rotation(const RopeParams& p, int kind, int token) : interleaved_(p.interleaved) {
    const int position = p.positions[token];
    if (p.rotated == 0 || position == kPaddingToken) return;
    channels_ = p.rotated;
    const float* angles = static_cast<const float*>(p.angles[kind].data) + position * p.angles[kind].stride;
    for (int i = 0; i < channels_; ++i) {
      cosines_[i] = sine(angles[i], 0.5);
      sines_[i] = sine(angles[i], 0);
    }
  }

  void apply(Head& x) const {
    for_each_pair([&](int u, int v) {
      const float lower = x[u] * cosines_[u] - x[v] * sines_[u];
      x[v] = x[v] * cosines_[v] + x[u] * sines_[v];
      x[u] = lower;
    });
  }

  void apply_transposed(Head& x) const {
    for_each_pair([&](int u, int v) {
      const float lower = x[u] * cosines_[u] + x[v] * sines_[v];
      x[v] = x[v] * cosines_[v] - x[u] * sines_[u];
      x[u] = lower;
    });
  }

 private:
  template <class Visit>
  void for_each_pair(Visit visit) const {
    const int pairs = channels_ / 2;
    if (interleaved_) {
      for (int i = 0; i < pairs; ++i) visit(2 * i, 2 * i + 1);
    } else {
#pragma omp simd
      for (int i = 0; i < pairs; ++i) visit(i, i + pairs);
    }
  }

  bool interleaved_;
  int channels_ = 0;
  Head cosines_;
  Head sines_;
};

template <class Term>
float weighted_sum(const QkNormParams& p, int size, Term term) {
  return static_cast<float>(cpu::sum_of(size, term)) * p.weight;
}

// Centers and scales a head in place, and returns the scale.
float standardize(const QkNormParams& p, int size, Head& x) {
  const float mean = p.centers ? weighted_sum(p, size, [&](int64_t i) { return x[i]; }) : 0.0F;
  for (int i = 0; i < size; ++i) x[i] -= mean;
  const float scale =
      1.0F / std::sqrt(weighted_sum(p, size, [&](int64_t i) { return x[i] * x[i]; }) + p.epsilon);
  for (int i = 0; i < size; ++i) x[i] *= scale;
  return scale;
}

// Turns the gradient of what standardize() made, `x`, into that of its input.
void standardize_backward(const QkNormParams& p, int size, const Head& x, float scale, Head& grad) {
  const float along_x = weighted_sum(p, size, [&](int64_t i) { return grad[i] * x[i]; });
  const float along_ones = p.centers ? weighted_sum(p, size, [&](int64_t i) { return grad[i]; }) : 0.0F;
  for (int i = 0; i < size; ++i) grad[i] = scale * (grad[i] - along_ones - x[i] * along_x);
}

// Ones, for a norm without gamma.
Head factors(const QkNormParams& p, int kind, int size) {
  Head gamma;
  std::fill_n(gamma.data(), size, p.gamma[kind].data == nullptr ? 1.0F : p.gamma_offset);
  cpu::accumulate(p.gamma[kind], 0, 0, size, gamma.data());
  return gamma;
}

int64_t packed_column(const RopeParams& rope, int kind, int head) {
  return int64_t{rope.places[kind][head]} * rope.head_size.value;
}

NG_VECTORISED void transform(const RopeParams& rope, const QkNormParams& p, int kind, int begin, int end) {
  const int size = rope.head_size.value;
  const Head gamma = factors(p, kind, size);
  Head x;
  for (int token = begin; token < end; ++token) {
    const Rotation rotation(rope, kind, token);
    for (int head = 0; head < p.heads[kind]; ++head) {
      cpu::load(rope.x, token, packed_column(rope, kind, head), size, x.data());
      if (!p.before_rope) rotation.apply(x);
      if (p.normalizes) standardize(p, size, x);
      for (int i = 0; i < size; ++i) x[i] *= gamma[i];
      cpu::accumulate(p.beta[kind], 0, 0, size, x.data());
      if (p.before_rope) rotation.apply(x);
      cpu::store(p.sorted[kind], token, int64_t{head} * size, size, x.data());
    }
  }
}

// `partials`, unless it is null, takes the sums for gamma and then those for beta.
NG_VECTORISED void differentiate(const RopeParams& rope, const QkNormParams& p, int kind, int begin, int end,
                                 float* partials) {
  const int size = rope.head_size.value;
  const Head gamma = factors(p, kind, size);
  Head x;
  Head grad;
  Head gamma_sums{};
  Head beta_sums{};
  for (int token = begin; token < end; ++token) {
    const Rotation rotation(rope, kind, token);
    for (int head = 0; head < p.heads[kind]; ++head) {
      cpu::load(p.sorted[kind], token, int64_t{head} * size, size, grad.data());
      if (p.before_rope) rotation.apply_transposed(grad);
      if (p.normalizes) {
        cpu::load(rope.x, token, packed_column(rope, kind, head), size, x.data());
        if (!p.before_rope) rotation.apply(x);
        const float scale = standardize(p, size, x);
        for (int i = 0; i < size; ++i) {
          gamma_sums[i] += grad[i] * x[i];
          beta_sums[i] += grad[i];
          grad[i] *= gamma[i];
        }
        standardize_backward(p, size, x, scale, grad);
      }
      if (!p.before_rope) rotation.apply_transposed(grad);
      cpu::store(p.grad_x, token, packed_column(rope, kind, head), size, grad.data());
    }
  }
  if (partials != nullptr)
    std::copy_n(beta_sums.data(), size, std::copy_n(gamma_sums.data(), size, partials));
}

void copy_values(const RopeParams& rope, const QkNormParams& p, int begin, int end, bool backward) {
  const int64_t bytes = size_of(p.sorted[2].dtype);
  const auto at = [&](const MatrixRef& matrix, int token, int64_t col) {
    return static_cast<std::byte*>(matrix.data) + (token * matrix.stride + col) * bytes;
  };
  for (int token = begin; token < end; ++token) {
    for (int head = 0; head < p.heads[2]; ++head) {
      std::byte* packed = at(backward ? p.grad_x : rope.x, token, packed_column(rope, 2, head));
      std::byte* sorted = at(p.sorted[2], token, int64_t{head} * rope.head_size.value);
      std::copy_n(backward ? sorted : packed, rope.head_size.value * bytes, backward ? packed : sorted);
    }
  }
}

}  // namespace

void normalize_heads_cpu(const RopeParams& rope, const QkNormParams& p) {
  const int64_t cols = int64_t{p.heads[0] + p.heads[1] + p.heads[2]} * rope.head_size.value;
  cpu::parallel_rows(p.tokens, cols, [&](int64_t first, int64_t past) {
    const auto begin = static_cast<int>(first);
    const auto end = static_cast<int>(past);
    for (const int kind : {0, 1}) {
      if (p.heads[kind] > 0) transform(rope, p, kind, begin, end);
    }
    copy_values(rope, p, begin, end, false);
  });
}

int normalize_heads_partial_rows_cpu(int64_t tokens) {
  return static_cast<int>(std::min<int64_t>(ceil_div(tokens, 8), 1024));
}

void normalize_heads_backward_cpu(const RopeParams& rope, const QkNormParams& p) {
  cpu::parallel_for(p.partial_rows, [&](int64_t share) {
    const auto begin = static_cast<int>(share * p.tokens / p.partial_rows);
    const auto end = static_cast<int>((share + 1) * p.tokens / p.partial_rows);
    for (const int kind : {0, 1}) {
      const int64_t first_sum = (share * 2 + kind) * 2 * rope.head_size.value;
      if (p.heads[kind] > 0)
        differentiate(rope, p, kind, begin, end, p.partials == nullptr ? nullptr : p.partials + first_sum);
    }
    copy_values(rope, p, begin, end, true);
  });
}

}  // namespace ng::ops
