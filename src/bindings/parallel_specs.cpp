#include "bindings/parallel_specs.h"

#include <array>

#include "bindings/loan.h"
#include "ops/attention/per_head.h"

namespace ng::bindings {
namespace {

// Calls the functions of a `_specs.parallel.Ranks`. A message is known by the address of its result.
class FrameworkCarrier final : public ops::Carrier {
 public:
  explicit FrameworkCarrier(const Spec& spec)
      : start_(spec.function("start")), wait_(spec.function("wait")), compare_(spec.function("compare")) {}

  void start(const Target& target, const ops::Message& m) const override {
    static constexpr std::array kNames{"all_gather", "reduce_scatter", "sum", "max", "broadcast", "reduce"};
    const ffi::Any given =
        m.given == m.result ? ffi::Any() : ffi::Any(lend(target, m.given, m.dtype, {m.given_count}));
    start_(kNames.at(static_cast<size_t>(m.collective)), given,
           lend(target, m.result, m.dtype, {m.result_count}), m.root,
           m.asynchronous ? ffi::Any(key(m)) : ffi::Any());
  }

  void wait(const ops::Message& message) const override { wait_(key(message)); }

  void compare(const Target& target, const std::string& op, const std::string& name,
               const Dims& shape) const override {
    compare_(op, name, target.cuda ? target.device : -1, ffi::Array<int64_t>(shape.begin(), shape.end()));
  }

 private:
  static int64_t key(const ops::Message& message) { return reinterpret_cast<intptr_t>(message.result); }

  ffi::Function start_;
  ffi::Function wait_;
  ffi::Function compare_;
};

void plan_alibi_slopes(layers::Pass& pass, const Spec& spec) {
  pass.add_result(ops::default_alibi_slopes(pass.program, spec.integer("heads")));
}

const PassKind kAlibiSlopes("AlibiSlopesPass", plan_alibi_slopes);

}  // namespace

ops::Ranks optional_ranks(const Spec& owner) {
  if (!owner.has("ranks")) return {};
  const Spec spec = owner["ranks"];
  return {spec.integer("size"), spec.integer("rank"), std::make_shared<const FrameworkCarrier>(spec),
          spec.flag("sums_products")};
}

layers::Sharding optional_sharding(const Spec& owner) {
  if (!owner.has("sharding")) return {};
  const Spec spec = owner["sharding"];
  return {optional_ranks(spec), spec.choice<layers::Split>("mode", {"none", "column", "row"}),
          spec.flag("sequence"), spec.integer("forward_pieces"), spec.integer("backward_pieces")};
}

}  // namespace ng::bindings
