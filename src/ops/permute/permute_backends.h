#pragma once

#include "ops/permute/permute.h"
#include "ops/permute/permute_params.h"

namespace ng::ops {

// Raises on the first entry that is out of range.
void check_map_cpu(std::string_view op, const RouteMap& map);

// Each is the twin of the kernel of that name in permute.cu.
void scatter_rows_cpu(const PermuteParams& p);
void scatter_weighted_rows_cpu(const PermuteParams& p);
void clear_unreached_rows_cpu(const PermuteParams& p);
void combine_rows_cpu(const PermuteParams& p);
void gather_probs_cpu(const PermuteParams& p);

}  // namespace ng::ops
