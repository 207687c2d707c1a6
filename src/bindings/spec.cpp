#include "bindings/spec.h"

#include <map>

namespace ng::bindings {
namespace {

std::map<std::string, PassKind::Planner>& planners() {
  static std::map<std::string, PassKind::Planner> table;
  return table;
}

}  // namespace

PassKind::PassKind(const char* kind, Planner planner) noexcept { planners().emplace(kind, planner); }

void plan_forward(layers::Pass& pass, const Spec& spec) {
  const auto found = planners().find(spec.text("kind"));
  ensure(found != planners().end(), "a description is of a known kind");
  const PassKind::Planner plan = found->second;
  plan(pass, spec);
}

}  // namespace ng::bindings
