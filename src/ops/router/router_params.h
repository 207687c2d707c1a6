// The router's parameters, and its work on one token. Both devices run this code, so that they choose alike.
//
// A Team is the threads that share the token: a warp, or one CPU thread. It has kSize, member(), sync(),
// sum(float), most(uint32_t), least(int), most_among(uint64_t, members), load<T>() and store<T>().
#pragma once

#include "core/divisor.h"
#include "core/math.h"

namespace ng {

inline constexpr int kRouterThreads = 128;

struct RouterParams {
  int64_t tokens;
  int experts;
  int topk;
  int groups;  // Zero if they do not limit the choice.
  int group_topk;
  Divisor by_group_size;
  int group_members;  // How many of a team take one group: a power of two.
  bool sigmoid;
  bool sums_all;  // Else the chosen.
  bool weights_all;
  bool normalizes;
  float scale;
  MatrixRef logits;
  MatrixRef mask;
  const float* bias;
  MatrixRef probs;  // In backward, their gradient.
  MatrixRef grad_logits;
  uint32_t* keys;  // [tokens, experts + groups], for a GPU whose shared memory cannot hold them.
};

// A product that no compiler fuses with a sum.
NG_PORTABLE float unfused_product(float a, float b) {
#ifdef __CUDACC_RTC__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// exp(x) for x <= 0, with the same bits on every device.
NG_PORTABLE float repeatable_exp(float x) {
  const float n = nearest_integer(unfused_product(x, kLog2E));
  const float r = (x - unfused_product(n, 0.693359375F)) + unfused_product(n, 2.12194440e-4F);
  float series = unfused_product(1.0F / 5040, r) + 1.0F / 720;
  series = unfused_product(series, r) + 1.0F / 120;
  series = unfused_product(series, r) + 1.0F / 24;
  series = unfused_product(series, r) + 1.0F / 6;
  series = unfused_product(series, r) + 0.5F;
  series = unfused_product(series, r) + 1.0F;
  series = unfused_product(series, r) + 1.0F;
  return n < -125.0F ? 0.0F : unfused_product(series, float_of((bits_of(n + 0x1.8p23F) + 127) << 23));
}

NG_PORTABLE float repeatable_sigmoid(float x) {
  const float small = repeatable_exp(x < 0 ? x : -x);
  return (x < 0 ? small : 1.0F) / (1.0F + small);
}

// Keys compare as their floats do. These two are below that of any float.
inline constexpr uint32_t kChosenKey = 0;
inline constexpr uint32_t kExcludedKey = 1;

NG_PORTABLE uint32_t key_of(float value) {
  const uint32_t bits = bits_of(value + 0.0F);  // Minus zero becomes zero.
  if (value != value) return ~0U;
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}
NG_PORTABLE float value_of(uint32_t key) { return float_of(key >> 31 != 0 ? key ^ 1U << 31 : ~key); }

template <class T, class Team>
class TokenRouter {
 public:
  NG_PORTABLE TokenRouter(const RouterParams& p, int64_t token)
      : p_(p), logits_(row<T>(p.logits, token)), mask_(row<uint8_t>(p.mask, token)), token_(token) {}

  // `keys` has room for the experts and the groups.
  NG_PORTABLE void forward(uint32_t* keys) const {
    // Scores rise with their logits, which rank them better: they do not saturate.
    each_expert([&](int e) {
      keys[e] = key_of(p_.bias == nullptr ? logit(e) : repeatable_sigmoid(logit(e)) + p_.bias[e]);
    });
    if (p_.groups > 0) exclude_groups(keys);
    choose(keys, p_.experts, p_.topk);

    const auto is_chosen = [&](int e) { return keys[e] == kChosenKey; };
    const float max = largest_logit(is_chosen);
    float sum = 0;
    each_expert([&](int e) {
      if (p_.sums_all || is_chosen(e)) sum += score(logit(e), max);
    });
    const float factor = p_.scale * inverse(Team::sum(sum));
    T* probs = row<T>(p_.probs, token_);
    each_expert([&](int e) {
      mask_[e] = is_chosen(e);
      Team::store(probs + e, p_.weights_all || is_chosen(e) ? factor * score(logit(e), max) : 0.0F);
    });
  }

  NG_PORTABLE void backward() const {
    const auto is_chosen = [&](int e) { return p_.weights_all || mask_[e] != 0; };
    const T* grad_probs = row<T>(p_.probs, token_);
    const auto grad = [&](int e) { return is_chosen(e) ? Team::load(grad_probs + e) : 0.0F; };
    const float max = largest_logit(is_chosen);
    float sum = 0;
    float along_scores = 0;
    each_expert([&](int e) {
      if (!p_.sums_all && !is_chosen(e)) return;
      const float value = score(logit(e), max);
      sum += value;
      along_scores += value * grad(e);
    });
    const float factor = inverse(Team::sum(sum));
    const float mean_grad = p_.normalizes ? Team::sum(along_scores) * factor : 0.0F;
    T* grad_logits = row<T>(p_.grad_logits, token_);
    each_expert([&](int e) {
      float result = 0;
      if (p_.sums_all || is_chosen(e)) {
        const float x = logit(e);
        const float slope = p_.sigmoid ? sigmoid(x) * sigmoid(-x) : fast_exp(x - max);
        result = p_.scale * (slope * factor) * (grad(e) - mean_grad);
      }
      Team::store(grad_logits + e, result);
    });
  }

 private:
  template <class Element>
  NG_PORTABLE static Element* row(const MatrixRef& matrix, int64_t token) {
    return static_cast<Element*>(matrix.data) + token * matrix.stride;
  }

  template <class Visit>
  NG_PORTABLE static void each(int count, Visit visit) {
    for (int i = Team::member(); i < count; i += Team::kSize) visit(i);
  }
  template <class Visit>
  NG_PORTABLE void each_expert(Visit visit) const {
    each(p_.experts, visit);
  }

  NG_PORTABLE float logit(int expert) const { return Team::load(logits_ + expert); }
  NG_PORTABLE float score(float x, float max) const { return p_.sigmoid ? sigmoid(x) : fast_exp(x - max); }
  NG_PORTABLE float inverse(float sum) const { return p_.normalizes ? fast_reciprocal(sum + 1e-20F) : 1.0F; }

  // Of those that a softmax sums.
  template <class IsChosen>
  NG_PORTABLE float largest_logit(IsChosen is_chosen) const {
    if (p_.sigmoid) return 0;
    float max = -float_of(kInfinityBits);
    each_expert([&](int e) {
      if ((p_.sums_all || is_chosen(e)) && logit(e) > max) max = logit(e);
    });
    return value_of(Team::most(key_of(max)));
  }

  // Marks the `wanted` largest keys. Each member touches only those that each() gives it.
  NG_PORTABLE static void choose(uint32_t* keys, int count, int wanted) {
    for (int round = 0; round < wanted; ++round) {
      uint32_t best = kChosenKey;
      int place = count;
      each(count, [&](int i) {
        place = keys[i] > best ? i : place;
        best = keys[i] > best ? keys[i] : best;
      });
      const uint32_t best_of_all = Team::most(best);
      if (Team::least(best == best_of_all ? place : count) == place) keys[place] = kChosenKey;
    }
  }

  // What an expert adds to its group's score. A softmax's common divisor changes no order.
  NG_PORTABLE float share_of_group(uint32_t key, float max) const {
    const float value = value_of(key);
    if (p_.sigmoid) return p_.bias == nullptr ? repeatable_sigmoid(value) : value;
    return p_.sums_all ? repeatable_exp(value - max) : value;
  }

  NG_PORTABLE void exclude_groups(uint32_t* keys) const {
    const int size = p_.by_group_size.value;
    const int members = p_.group_members;
    const float max = largest_logit([](int) { return false; });
    uint32_t* group_keys = keys + p_.experts;
    Team::sync();
    for (int first = 0; first < p_.groups; first += Team::kSize / members) {
      const int group = first + Team::member() / members;
      const int end = group < p_.groups ? (group + 1) * size : 0;
      // Experts are added from the best down, so the sum does not depend on the team.
      uint64_t previous = ~uint64_t{0};
      float sum = 0;
      for (int round = 0; round < p_.topk / p_.group_topk; ++round) {
        uint64_t best = 0;
        for (int e = group * size + Team::member() % members; e < end; e += members) {
          const uint64_t ranked = uint64_t{keys[e]} << 32 | static_cast<uint32_t>(e);
          best = ranked < previous && ranked > best ? ranked : best;
        }
        previous = Team::most_among(best, members);
        sum += share_of_group(static_cast<uint32_t>(previous >> 32), max);
      }
      if (group < p_.groups && Team::member() % members == 0) group_keys[group] = key_of(sum);
    }
    Team::sync();
    choose(group_keys, p_.groups, p_.group_topk);
    Team::sync();
    each_expert([&](int e) {
      if (group_keys[p_.by_group_size.quotient(e)] != kChosenKey) keys[e] = kExcludedKey;
    });
  }

  const RouterParams& p_;
  const T* logits_;
  uint8_t* mask_;
  int64_t token_;
};

}  // namespace ng
