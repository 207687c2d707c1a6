#include "layers/permute_passes.h"

#include "core/checks.h"
#include "layers/stored_matrix.h"
#include "ops/copy/copy.h"
#include "ops/permute/permute.h"
#include "ops/permute/route_map.h"

namespace ng::layers {
namespace {

void check_choices(const Pass& pass, const Tensor& choices, int64_t tokens) {
  Check(pass.op, "routing_map", choices).rank(2);
  require(choices.size(0) == tokens,
          "{}: routing_map has shape {}, but inp has {} tokens. Pass a row for each.", pass.op, choices.shape,
          tokens);
}

struct Map {
  Tensor entries;
  Tensor routes;
};

Map make_map(Pass& pass, const Permutation& permutation, int64_t tokens, int64_t rows) {
  Program& program = pass.program;
  const Tensor& choices = permutation.choices;
  if (permutation.routing == Routing::kChunks) {
    const Tensor map = program.temporary(DType::kInt32, {tokens});
    ops::map_from_chunks(program, pass.op, choices, permutation.order, map);
    return {map};
  }
  check_choices(pass, choices, tokens);
  if (permutation.routing == Routing::kMask) {
    const Tensor map = program.temporary(DType::kInt32, {tokens, 2 * choices.cols() + 1});
    return {map, ops::map_from_mask(program, pass.op, choices, rows, map, {})};
  }
  const Tensor map = program.temporary(DType::kInt32, {choices.numel()});
  return {map, ops::map_from_ids(program, pass.op, choices, ops::kMostExperts, rows, map)};
}

// Returns the allocation that holds the permuted rows' scales.
Tensor permute_scales(Pass& pass, const Map& map, const RowScales& scales, int64_t tokens, int64_t rows) {
  ensure(block_height(scales.blocks) == 1, "scales that move each belong to one row");
  Tensor allocation;
  const auto allocate = [&](DType dtype, const Dims& shape) {
    allocation = pass.program.temporary(scales.allocation.dtype, shape);
    return retyped(allocation, dtype);
  };
  const Tensor moved = ops::lay_out_scales(allocate, scales.blocks, rows, scales.cols);
  if (moved.numel() != allocation.numel()) ops::fill_zero(pass.program, allocation);
  ops::permute(pass.program, pass.op, map.entries,
               stored_scales(pass.op, scales.allocation, scales.blocks, tokens, scales.cols), {}, moved, {},
               map.routes);
  return allocation;
}

}  // namespace

void plan_permute(Pass& pass, const Permutation& permutation, const Tensor& x, const Tensor& probs,
                  const RowScales& scales, bool is_codes) {
  Program& program = pass.program;
  Check(pass.op, "inp", x).min_rank(2);
  if (pass.wants_gradient(x)) Check(pass.op, "inp", x).wide();
  const int64_t natural = permutation.routing == Routing::kChunks ? x.rows() : permutation.choices.numel();
  const int64_t rows = permutation.rows < 0 ? natural : permutation.rows;
  const Map made = make_map(pass, permutation, x.rows(), rows);
  const Tensor& map = made.entries;
  const Tensor y = program.temporary(x.dtype, {rows, x.cols()});
  const Tensor permuted_probs = probs ? program.temporary(probs.dtype, {rows}) : Tensor{};
  ops::permute(program, pass.op, map, x, probs, y, permuted_probs, made.routes);

  pass.add_report(map);
  is_codes ? pass.add_report(y) : pass.add_result(y);
  if (probs) pass.add_result(permuted_probs);
  if (scales.blocks != Blocks::kNone) pass.add_report(permute_scales(pass, made, scales, x.rows(), rows));
  if (!pass.wants_gradient(x) && !pass.wants_gradient(probs)) return;
  program.keep(map);
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    if (const Tensor grad_x = later.new_gradient(x))
      ops::unpermute(later.program, later.op, map, given.gradients.front(), {}, grad_x);
    if (const Tensor grad_probs = later.new_gradient(probs))
      ops::unpermute_probs(later.program, later.op, map, given.gradients.back(), grad_probs);
  };
}

void plan_unpermute(Pass& pass, const Tensor& map, const Tensor& x, const Tensor& weights, int64_t tokens) {
  Program& program = pass.program;
  Check(pass.op, "inp", x).wide().rank(2);
  Check(pass.op, "row_id_map", map).min_rank(1);
  Check(pass.op, "merging_probs", weights).min_rank(1);
  if (tokens < 0) tokens = weights && map.rank() == 1 ? ops::tokens_of(weights) : map.size(0);
  const Tensor y = program.temporary(x.dtype, {tokens, x.cols()});
  ops::unpermute(program, pass.op, map, x, weights, y);
  pass.add_result(y);
  if (!pass.wants_gradient(x) && !pass.wants_gradient(weights)) return;
  program.keep(map);
  program.keep(weights);
  if (pass.wants_gradient(weights)) program.keep(x);
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    const Tensor grad_x = later.new_gradient(x);
    ops::unpermute_backward(later.program, later.op, map, x, weights, given.gradients.at(0), grad_x,
                            later.new_gradient(weights));
  };
}

void plan_count_routes(Pass& pass, const Tensor& mask) {
  Check(pass.op, "routing_map", mask).rank(2);
  const Tensor counts = pass.program.temporary(DType::kInt32, {mask.cols()});
  ops::map_from_mask(pass.program, pass.op, mask, 0, {}, counts);
  pass.add_report(counts);
}

}  // namespace ng::layers
