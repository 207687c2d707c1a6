// How a writer serves a matrix whose rows divide into groups: each tile gets the parameters that its group
// would have as a matrix of its own. ops/grouped/grouped_tensor.h gives the layout.
#pragma once

#include "ops/grouped/groups_params.h"
#include "ops/quantize/block_params.h"

namespace ng {

static_assert(kGroupTile == kTileSize);

struct Grouping {
  GroupsRef groups;  // There are none for a dense matrix.
  int64_t all_cols;  // Of both halves.
  int64_t plain_row_bytes;
  // From one group's number to the next one's. They are zero for absent tensors, which so stay null.
  int64_t given_scale_stride;
  int64_t measured_amax_stride;
  int64_t scale_stride;
  int64_t scale_inv_stride;
  int64_t amax_stride;
  int64_t columnwise_amax_stride;

  NG_PORTABLE WriterParams of_group(WriterParams p, const Group& g) const {
    narrow(p, g);
    p.rowwise.data = after(p.rowwise.data, {.row = p.rowwise.stride}, g);
    p.columnwise.data = after(p.columnwise.data, {.tile = kTileSize}, g);
    p.columnwise_length = p.columnwise_vector_length = int64_t{g.tiles()} * kTileSize;
    p.amax += g.index * amax_stride;
    p.given_scale += g.index * given_scale_stride;
    p.measured_amax += g.index * measured_amax_stride;
    p.scale += g.index * scale_stride;
    p.scale_inv += g.index * scale_inv_stride;
    return p;
  }

  NG_PORTABLE BlockParams of_group(BlockParams p, const Group& g, Blocks blocks) const {
    narrow(p, g);
    const int64_t scale_bytes = scale_dtype(blocks) == DType::kFloat32 ? 4 : 1;
    BlockLines& rows = p.rowwise;
    const int64_t line_bytes = rows.scales.line_stride * scale_bytes;
    rows.codes.data = after(rows.codes.data, {.row = rows.codes.stride}, g);
    // NVRTC 13 miscompiles `squares ? GroupSteps{.tile = n} : GroupSteps{.row = n}`: it sets both members.
    const bool squares = block_height(blocks) > 1;
    rows.scales.data = after(rows.scales.data, {squares ? 0 : line_bytes, squares ? line_bytes : 0, 0}, g);
    rows.amax += g.index * amax_stride;
    rows.first_counter += g.first_row * strips_in_line(rows);

    BlockLines& cols = p.columnwise;
    cols.length = int64_t{g.tiles()} * kTileSize;
    cols.bytes = cols.length / codes_per_byte(blocks);
    cols.codes.data = after(cols.codes.data, {.tile = kTileSize / codes_per_byte(blocks)}, g);
    cols.scales.data =
        after(cols.scales.data,
              {.tile = kTileSize / block_length(blocks) * cols.scales.block_stride * scale_bytes}, g);
    cols.amax += g.index * columnwise_amax_stride;
    cols.first_counter += g.first_tile * all_cols * (kTileSize / kStrip);
    return p;
  }

 private:
  // Only the CPU tells what is absent by its null pointer.
  template <class T>
  NG_PORTABLE static T* after(T* whole, const GroupSteps& steps, const Group& g) {
#ifndef __CUDACC_RTC__
    if (whole == nullptr) return nullptr;
#endif
    return steps.into(whole, g);
  }

  template <class Params>
  NG_PORTABLE void narrow(Params& p, const Group& g) const {
    p.rows = g.rows;
    p.plain.data = after(p.plain.data, {.row = plain_row_bytes}, g);
    p.column_sums = after(p.column_sums, {.tile = all_cols * int64_t{sizeof(float)}}, g);
  }
};

}  // namespace ng
