// Scales that come from the amax of a whole matrix, of which each rank has a part.
#pragma once

#include "ops/collective/ranks.h"
#include "ops/quantize/operand.h"

namespace ng::ops {

// If `quantizer` would measure an amax, this measures it first and takes the largest of all ranks'. The
// result then gives `part` the codes that the whole would get. What a row pass has done by then is taken out
// of `part` and `usage`.
Quantizer with_shared_amax(Program& program, const Ranks& ranks, Producer& part, Quantizer quantizer,
                           Usage& usage);

}  // namespace ng::ops
