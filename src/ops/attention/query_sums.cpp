#include "ops/attention/query_sums.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "ops/attention/query_sums_params.h"
#include "ops/compose/compose.h"

namespace ng::ops {

Producer QuerySums::feed(Producer gradient, bool sequence_first) const {
  if (!sums) return gradient;
  static_assert(offsetof(pipelined::SummedRopeParams, rope) == 0);
  ensure(gradient.arguments.bytes.size() == sizeof(RopeParams), "the sums feed RoPE's gradient");
  Arguments<pipelined::SummedRopeParams> args;
  std::ranges::copy(gradient.arguments.bytes, args.bytes.begin());
  args.bindings = gradient.arguments.bindings;
  args.bind(args->sums, sums);
  args->tokens = TokenGrid::of(shape[0], shape[1], sequence_first);
  args->query_tiles = static_cast<int>(sums.rows() / (shape[0] * shape[2]));
  args->scale = scale;
  gradient.arguments = std::move(args);
  gradient.file = "ops/attention/query_sums.cu";
  gradient.template_prefix =
      format("ng::pipelined::SummedRope<{}, {}>, {}", gradient.template_prefix, kWidthMark, shape[3]);
  return gradient;
}

}  // namespace ng::ops
