#include "ops/grouped/moves.h"

#include <algorithm>
#include <vector>

#include "ops/copy/copy.h"
#include "ops/grouped/moves_params.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

bool suits_vectors(const Tensor& x) {
  return x.has_aligned_rows() && x.cols() * size_of(x.dtype) % kVectorBytes == 0;
}

// Calls `function` with the unit's type.
template <class Function>
void with_unit(int64_t bytes, Function function) {
  switch (bytes) {
    case 1:
      return function(MoveUnit<1>{});
    case 2:
      return function(MoveUnit<2>{});
    case 4:
      return function(MoveUnit<4>{});
    case 8:
      return function(MoveUnit<8>{});
    default:
      return function(MoveUnit<kVectorBytes>{});
  }
}

template <class Unit>
void regroup_cpu(const RegroupParams& p) {
  cpu::parallel_for(p.to.left_over().first_tile, [&](int64_t tile) {
    const Group g = p.to.owner(static_cast<int>(tile));
    const int first = (static_cast<int>(tile) - g.first_tile) * kGroupTile;
    for (int row = first; row < std::min(g.rows, first + kGroupTile); ++row) p.move<Unit>(g, row, 0, 1);
  });
}

}  // namespace

void regroup(Program& program, const Tensor& x, const Groups& from, const Tensor& out, const Groups& to) {
  ensure(from.count == to.count && x.rows() == from.rows && out.shape == Dims{to.rows, x.cols()} &&
             x.dtype == out.dtype && out.has_contiguous_rows(),
         "regrouped matrices fit their groups and each other");
  if (out.numel() == 0) return;
  const Tensor matrix = as_matrix(program, x);
  const int64_t bytes = suits_vectors(matrix) && suits_vectors(out) ? kVectorBytes : size_of(x.dtype);
  const int64_t per_unit = bytes / size_of(x.dtype);
  Arguments<RegroupParams> args;
  from.bind(args, args->from);
  to.bind(args, args->to);
  args.bind(args->x, matrix);
  args.bind(args->out, out);
  args->x_stride = matrix.stride(0) / per_unit;
  args->out_stride = out.stride(0) / per_unit;
  args->cols = out.cols() / per_unit;
  if (!program.target().cuda)
    return with_unit(bytes, [&]<class Unit>(Unit) { program.call(args, regroup_cpu<Unit>); });
  program.launch({"ops/grouped/moves.cu", format("ng::regroup<{}>", bytes), to.padded_rows() / kRegroupRows,
                  kMoveThreads},
                 {args});
}

void stack(Program& program, std::span<const Tensor> parts, const Tensor& out) {
  const Tensor& first = parts.front();
  const int64_t count = std::ssize(parts);
  ensure(count <= kMostListed && out.shape == Dims{count, first.rows(), first.cols()} &&
             std::ranges::all_of(parts,
                                 [&](const Tensor& part) {
                                   return part.shape == first.shape && part.strides == first.strides &&
                                          part.dtype == out.dtype;
                                 }),
         "stacked matrices are alike");
  if (out.numel() == 0) return;
  const bool vectors = suits_vectors(out) && std::ranges::all_of(parts, suits_vectors);
  const int64_t bytes = vectors ? kVectorBytes : size_of(out.dtype);
  const int64_t per_unit = bytes / size_of(out.dtype);
  Arguments<StackParams> args;
  *args = {.rows = first.rows(),
           .cols = first.cols() / per_unit,
           .row_stride = first.stride(0) / per_unit,
           .col_stride = first.stride(1),
           .out_group_stride = out.stride(0) / per_unit,
           .out_row_stride = out.stride(1) / per_unit,
           .out_col_stride = out.stride(2)};
  args.bind(args->out, out);
  for (size_t i = 0; i < parts.size(); ++i) args.bind(args->list.data[i], parts[i]);
  if (program.target().cuda) {
    return program.launch({"ops/grouped/moves.cu", format("ng::stack<{}>", bytes),
                           count * ceil_div(args->rows * args->cols, kMoveThreads), kMoveThreads},
                          {args});
  }
  with_unit(bytes, [&]<class Unit>(Unit) {
    program.call(args, [count](const StackParams& p) {
      cpu::parallel_for(count * p.rows, [&](int64_t line) {
        for (int64_t col = 0; col < p.cols; ++col) p.move<Unit>(line / p.rows, line % p.rows, col);
      });
    });
  });
}

}  // namespace ng::ops
