// Which rows are real. These passes serve every back end, and the host reads no length.
#pragma once

#include "ops/attention/attention_params.h"
#include "ops/attention/attention_pass.h"

namespace ng::ops {

// Makes the extents contiguous, and fills in the pass's spans with at most one launch. A side that has only
// lengths gets none: Side::span() reads those where they are.
void find_spans(Program& program, AttentionPass& pass);

enum class SideOf : uint8_t { kQueries, kKeys };

// After find_spans(). `side` is a member of `args`.
template <class Params>
void bind_side(Arguments<Params>& args, Side& side, const AttentionPass& pass, SideOf of) {
  const bool queries = of == SideOf::kQueries;
  const Extents& extents = queries ? pass.query_extents : pass.key_extents;
  const Tensor& spans = queries ? pass.query_spans : pass.key_spans;
  side = {.rows = queries ? pass.query.size(1) : pass.key_rows(),
          .packed = static_cast<bool>(extents.starts)};
  args.bind(side.spans, spans);
  if (!spans) args.bind(side.lengths, extents.lengths);
  args.bind(side.padding, extents.padding);
}

// Zeroes the rows of the pass's outputs that lie outside the spans, and touches no others.
void clear_padding(Program& program, const AttentionPass& pass);

}  // namespace ng::ops
