#include "layers/context.h"

#include "ops/collective/collective.h"
#include "ops/collective/shared_amax.h"

namespace ng::layers {

ops::Quantizer Context::sharing(Program& program, ops::Producer& part,
                                const ops::Quantizer& quantizer) const {
  ops::Usage usage{.rowwise = true};
  ops::Quantizer shared = ops::with_shared_amax(program, heads ? heads : keys, part, quantizer, usage);
  if (heads && keys && shared.knows_amax) ops::max_across(program, keys, shared.amax);
  return shared;
}

}  // namespace ng::layers
