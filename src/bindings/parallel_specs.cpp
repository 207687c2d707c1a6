#include "bindings/parallel_specs.h"

#include <array>

#include "bindings/loan.h"
#include "ops/attention/per_head.h"

namespace ng::bindings {
namespace {

// Calls the functions of a `_specs.parallel.Ranks`. A message is known by the address of its result, or else
// of what it gives.
class FrameworkCarrier final : public ops::Carrier {
 public:
  explicit FrameworkCarrier(const Spec& spec)
      : start_(spec.function("start")), wait_(spec.function("wait")), compare_(spec.function("compare")) {}

  void start(const Target& target, const ops::Message& m) const override {
    static constexpr std::array kNames{"all_gather", "reduce_scatter", "sum",        "max",
                                       "broadcast",  "reduce",         "all_to_all", "send_receive"};
    const auto vector = [&](void* data, int64_t count) {
      return count == 0 ? ffi::Any() : ffi::Any(lend(target, data, m.dtype, {count}));
    };
    start_(kNames.at(static_cast<size_t>(m.collective)),
           vector(m.given, m.given == m.result ? 0 : m.given_count), vector(m.result, m.result_count), m.root,
           m.source, m.asynchronous ? ffi::Any(key(m)) : ffi::Any());
  }

  void wait(const ops::Message& message) const override { wait_(key(message)); }

  void compare(const Target& target, const std::string& op, const std::string& name,
               const Dims& shape) const override {
    compare_(op, name, target.cuda ? target.device : -1, ffi::Array<int64_t>(shape.begin(), shape.end()));
  }

 private:
  static int64_t key(const ops::Message& message) {
    return reinterpret_cast<intptr_t>(message.result_count > 0 ? message.result : message.given);
  }

  ffi::Function start_;
  ffi::Function wait_;
  ffi::Function compare_;
};

void plan_alibi_slopes(layers::Pass& pass, const Spec& spec) {
  pass.add_result(ops::default_alibi_slopes(pass.program, spec.integer("heads")));
}

const PassKind kAlibiSlopes("AlibiSlopesPass", plan_alibi_slopes);

}  // namespace

ops::Ranks optional_ranks(const Spec& owner, const char* key) {
  if (!owner.has(key)) return {};
  const Spec spec = owner[key];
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
