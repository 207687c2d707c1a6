#pragma once

#include "ops/permute/route_map.h"
#include "ops/permute/route_map_params.h"

namespace ng::ops {

void map_from_mask_cpu(const MaskMapParams& p, DType dtype);
void map_from_ids_cpu(std::string_view op, const IdMapParams& p);
// Checks those of the sizes and the order that it has, and writes the map if it has that.
void map_from_chunks_cpu(std::string_view op, const ChunkMapParams& p);

Tensor map_from_mask_cuda(Program& program, Arguments<MaskMapParams> args, DType dtype, const Tensor& totals,
                          bool writes_map);
Tensor map_from_ids_cuda(Program& program, const Arguments<IdMapParams>& given);
void map_from_chunks_cuda(Program& program, Arguments<ChunkMapParams> args);

}  // namespace ng::ops
