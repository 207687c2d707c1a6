#include "ops/multi_tensor/table_cpu.h"
#include "ops/optimizer/update.h"

namespace ng::ops {
namespace {

struct Elements {
  StretchValues gradient;
  StretchValues weight;
  StretchValues first;
  StretchValues second;
};

template <class Rule>
NG_VECTORISED void apply(StepCoefficients c, Elements& e, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    e.weight[i] = Rule::apply(c, e.gradient[i], e.weight[i], e.first[i], e.second[i]);
  }
}

uint16_t* halves(const TableStretch& at, UpdateList list) {
  return static_cast<uint16_t*>(at.arrays[list].data) + at.begin;
}

void read_weights(const TableStretch& at, bool has_remainders, StretchValues& weights) {
  if (!has_remainders) return at.read(at.has(kMasters) ? kMasters : kParameters, weights);
  for (int64_t i = 0; i < at.count; ++i)
    weights[i] = join_master(halves(at, kParameters)[i], halves(at, kMasters)[i]);
}

void write_weights(const TableStretch& at, bool has_remainders, const StepCoefficients& c,
                   StretchValues& weights) {
  if (!has_remainders) {
    at.write(kParameters, weights);  // It has no scales, so `weights` stay.
    return at.write(kMasters, weights, rounding_of(c, kMasters));
  }
  for (int64_t i = 0; i < at.count; ++i) {
    const uint32_t both = split_master(weights[i]);
    halves(at, kParameters)[i] = static_cast<uint16_t>(both >> 16);
    halves(at, kMasters)[i] = static_cast<uint16_t>(both);
  }
}

template <class Rule>
void update(const UpdateParams& p, bool has_remainders) {
  StepCoefficients c = *p.coefficients;
  if (c.skip) return;
  c.rate *= p.rate_factor;
  for_each_stretch(p.table, [&](const TableStretch& at) {
    Elements e{};
    at.read(kGradients, e.gradient);
    if (Rule::kReadsWeight) read_weights(at, has_remainders, e.weight);
    at.read(kFirstMoments, e.first);
    at.read(kSecondMoments, e.second);
    apply<Rule>(c, e, at.count);
    write_weights(at, has_remainders, c, e.weight);
    at.write(kFirstMoments, e.first, rounding_of(c, kFirstMoments));
    at.write(kSecondMoments, e.second, rounding_of(c, kSecondMoments));
  });
}

}  // namespace

void update_weights_cpu(const UpdateParams& p, Update rule, bool has_remainders) {
  switch (rule) {
    case Update::kAdam:
      return update<AdamRule>(p, has_remainders);
    case Update::kSgd:
      return update<SgdRule>(p, has_remainders);
    case Update::kMuonMomentum:
      return update<MuonMomentumRule>(p, has_remainders);
    case Update::kMuonDescent:
      return update<MuonDescentRule>(p, has_remainders);
  }
}

}  // namespace ng::ops
