// The router's parameters, and its work on one token. Both devices run this code, so that they choose alike.
//
// A Team is the threads that share the token: a warp, or one CPU thread. It has kSize, member(), sync(),
// sum(float), most(uint32_t), least(int), most_among(uint64_t, members), load<T>() and store<T>(); one
// whose members have slots also has unroll<N>(visit).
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
  int best_of_group;  // How many experts make up a group's score.
  int group_shift;    // Two to this power of a team's members take one group.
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

struct Expert {
  int index;
  int slot;  // Its place among those of one member of the team.
};

// Each member keeps the values of `kSlots` experts in registers, and the team then needs over half of them.
// With no slots, it serves any number of experts, and works values out whenever they are needed.
template <class T, class Team, int kSlots>
class TokenRouter {
 public:
  NG_PORTABLE TokenRouter(const RouterParams& p, int64_t token) : p_(p), token_(token) {}

  // `keys` has room for the experts and the groups.
  NG_PORTABLE void forward(uint32_t* keys) const {
    const auto logit = read(p_.logits);
    // Scores rise with their logits, which rank them better: they do not saturate.
    if (p_.bias == nullptr) {
      each_expert([&](Expert e) { keys[e.index] = key_of(logit(e)); });
    } else {
      each_expert([&](Expert e) { keys[e.index] = key_of(repeatable_sigmoid(logit(e)) + p_.bias[e.index]); });
    }
    if (p_.groups > 0) exclude_groups(keys, largest_logit(logit, [](Expert) { return false; }));
    choose(keys, p_.topk, [&](auto visit) { each_expert([&](Expert e) { visit(e.index); }); });

    const auto is_chosen = keep([&](Expert e) { return keys[e.index] == kChosenKey; });
    const auto score = scores(logit, is_chosen);
    const float factor = p_.scale * inverse(sum(score));
    T* probs = row<T>(p_.probs);
    auto* mask = row<uint8_t>(p_.mask);
    each_expert([&](Expert e) {
      mask[e.index] = is_chosen(e);
      Team::store(probs + e.index, p_.weights_all || is_chosen(e) ? factor * score(e) : 0.0F);
    });
  }

  NG_PORTABLE void backward() const {
    const auto logit = read(p_.logits);
    const auto given = read(p_.probs);
    const auto is_chosen =
        keep([&](Expert e) { return p_.weights_all || row<uint8_t>(p_.mask)[e.index] != 0; });
    const auto grad = [&](Expert e) { return is_chosen(e) ? given(e) : 0.0F; };
    const auto score = scores(logit, is_chosen);
    const float factor = inverse(sum(score));
    const float mean_grad = p_.normalizes ? factor * sum([&](Expert e) { return score(e) * grad(e); }) : 0.0F;
    T* grad_logits = row<T>(p_.grad_logits);
    each_expert([&](Expert e) {
      const float slope = p_.sigmoid ? score(e) * sigmoid(-logit(e)) : score(e);
      const float result = p_.scale * (slope * factor) * (grad(e) - mean_grad);
      Team::store(grad_logits + e.index, p_.sums_all || is_chosen(e) ? result : 0.0F);
    });
  }

 private:
  template <class Element>
  NG_PORTABLE Element* row(const MatrixRef& matrix) const {
    return static_cast<Element*>(matrix.data) + token_ * matrix.stride;
  }

  template <class Visit>
  NG_PORTABLE void each_expert(Visit visit) const {
    if constexpr (kSlots == 0) {
      for (int index = Team::member(); index < p_.experts; index += Team::kSize) visit(Expert{index, 0});
    } else {
      Team::template unroll<kSlots>([&](int slot) {
        const int index = slot * Team::kSize + Team::member();
        if (slot < kSlots / 2 || index < p_.experts) visit(Expert{index, slot});
      });
    }
  }

  // Returns a function of an expert with the values of `function`, from the slots if there are any.
  template <class Function>
  NG_PORTABLE auto keep(Function function) const {
    if constexpr (kSlots == 0) {
      return function;
    } else {
      decltype(function(Expert{})) values[kSlots] = {};
      each_expert([&](Expert e) { values[e.slot] = function(e); });
      return [values](Expert e) { return values[e.slot]; };
    }
  }

  NG_PORTABLE auto read(const MatrixRef& matrix) const {
    return keep([values = row<T>(matrix)](Expert e) { return Team::load(values + e.index); });
  }

  template <class Term>
  NG_PORTABLE float sum(const Term& term) const {
    float total = 0;
    each_expert([&](Expert e) { total += term(e); });
    return Team::sum(total);
  }

  NG_PORTABLE float inverse(float total) const {
    return p_.normalizes ? fast_reciprocal(total + 1e-20F) : 1.0F;
  }

  // Of those that a softmax sums.
  template <class Logit, class IsChosen>
  NG_PORTABLE float largest_logit(const Logit& logit, const IsChosen& is_chosen) const {
    if (p_.sigmoid) return 0;
    float max = -float_of(kInfinityBits);
    each_expert([&](Expert e) { max = (p_.sums_all || is_chosen(e)) && logit(e) > max ? logit(e) : max; });
    return value_of(Team::most(key_of(max)));
  }

  // Before they are divided by their sum, and zero for the experts that it leaves out.
  template <class Logit, class IsChosen>
  NG_PORTABLE auto scores(const Logit& logit, const IsChosen& is_chosen) const {
    return keep([this, &logit, &is_chosen, max = largest_logit(logit, is_chosen)](Expert e) {
      const float power = fast_exp(p_.sigmoid ? -logit(e) : logit(e) - max);
      const float score = p_.sigmoid ? fast_reciprocal(1.0F + power) : power;
      return p_.sums_all || is_chosen(e) ? score : 0.0F;
    });
  }

  // Marks the `wanted` largest keys. Each member touches only those that `each` visits, in rising order.
  template <class Each>
  NG_PORTABLE static void choose(uint32_t* keys, int wanted, Each each) {
    constexpr int kNowhere = 1 << 30;
    for (int round = 0; round < wanted; ++round) {
      uint32_t best = kChosenKey;
      int place = kNowhere;
      each([&](int i) {
        const uint32_t key = keys[i];
        place = key > best ? i : place;
        best = key > best ? key : best;
      });
      const uint32_t best_of_all = Team::most(best);
      if (Team::least(best == best_of_all ? place : kNowhere) == place) keys[place] = kChosenKey;
    }
  }

  // What an expert adds to its group's score. A softmax's common divisor changes no order.
  NG_PORTABLE float share_of_group(uint32_t key, float max) const {
    const float value = value_of(key);
    if (p_.sigmoid) return p_.bias == nullptr ? repeatable_sigmoid(value) : value;
    return p_.sums_all ? repeatable_exp(value - max) : value;
  }

  // The sum of a group's best, from the best down, so that it does not depend on the team.
  NG_PORTABLE float group_score(const uint32_t* keys, int group, float max) const {
    const int size = p_.by_group_size.value;
    const int members = 1 << p_.group_shift;
    // Each member starts at another bank of shared memory.
    const int start = p_.by_group_size.remainder(Team::member() & -members);
    const int end = group < p_.groups ? size : 0;
    uint64_t previous = ~uint64_t{0};
    float total = 0;
    for (int round = 0; round < p_.best_of_group; ++round) {
      uint64_t best = 0;
      for (int step = 0; step <= (size - 1) >> p_.group_shift; ++step) {
        const int i = (step << p_.group_shift) + (Team::member() & (members - 1));
        const uint32_t key = i < end ? keys[group * size + start + i - (start + i < size ? 0 : size)] : 0;
        const uint64_t ranked = uint64_t{key} << 32 | static_cast<uint32_t>(i);
        best = ranked < previous && ranked > best ? ranked : best;
      }
      previous = Team::most_among(best, members);
      total += share_of_group(static_cast<uint32_t>(previous >> 32), max);
    }
    return total;
  }

  NG_PORTABLE void exclude_groups(uint32_t* keys, float max) const {
    uint32_t* group_keys = keys + p_.experts;
    Team::sync();
    for (int first = 0; first < p_.groups; first += Team::kSize >> p_.group_shift) {
      const int group = first + (Team::member() >> p_.group_shift);
      const uint32_t key = key_of(group_score(keys, group, max));
      if (group < p_.groups && Team::member() % (1U << p_.group_shift) == 0) group_keys[group] = key;
    }
    Team::sync();
    choose(group_keys, p_.group_topk, [&](auto visit) {
      for (int group = Team::member(); group < p_.groups; group += Team::kSize) visit(group);
    });
    Team::sync();
    each_expert([&](Expert e) {
      if (group_keys[p_.by_group_size.quotient(e.index)] != kChosenKey) keys[e.index] = kExcludedKey;
    });
  }

  const RouterParams& p_;
  int64_t token_;
};

}  // namespace ng
