#include "bindings/spec.h"
#include "ops/conv/offsets.h"

namespace ng::bindings {
namespace {

void plan_measure(layers::Pass& pass, const Spec& spec) {
  const Tensor longest = pass.program.temporary(DType::kInt64, {});
  ops::measure_sequences(pass.program, pass.op, spec.tensor("offsets"), spec.integer("tokens"),
                         spec.integer("most_length"), longest);
  pass.add_result(longest);
}

const PassKind kMeasure("MeasureSequencesPass", plan_measure);

}  // namespace
}  // namespace ng::bindings
