#include "ops/collective/shared_amax.h"

#include <utility>

#include "ops/collective/collective.h"
#include "ops/quantize/transformed_amax.h"

namespace ng::ops {

Quantizer with_shared_amax(Program& program, const Ranks& ranks, Producer& part, Quantizer quantizer,
                           Usage& usage) {
  const bool measures = quantizer.scaling == Scaling::kCurrent || quantizer.scaling == Scaling::kNvfp4;
  const bool columnwise = usage.columnwise || usage.storage;
  if (!ranks || !measures || quantizer.knows_amax || !(usage.rowwise || columnwise)) return quantizer;
  const bool transformed = quantizer.hadamard && columnwise;
  const Tensor amaxes = program.temporary(DType::kFloat32, {transformed ? 2 : 1});
  quantizer.amax = amaxes.slice(0, 0, 1);
  const Tensor plain = part.row_pass ? std::exchange(usage.plain, {}) : Tensor{};
  if (transformed) {
    quantizer.hadamard_amax = amaxes.slice(0, 1, 1);
    measure_transformed(program, part, quantizer, plain);
  } else {
    write(program, part, {.amax = quantizer.amax}, {.plain = plain});
  }
  part.row_pass = {};
  max_across(program, ranks, amaxes);
  quantizer.knows_amax = true;
  return quantizer;
}

}  // namespace ng::ops
