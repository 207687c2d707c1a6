#include "c_api/grouped.h"
#include "ops/copy/copy.h"
#include "ops/grouped/moves.h"

using namespace ng;
using namespace ng::c_api;

ng_status ng_regroup(const DLTensor* x, const ng_groups* x_groups, const DLTensor* out,
                     const ng_groups* out_groups, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor source = call.input("x", x);
    const Tensor result = call.output("out", out);
    const ops::Groups from = read_groups(call, "x_groups", x_groups);
    const ops::Groups to = read_groups(call, "out_groups", out_groups);
    Check(call.op(), "x", source).min_rank(1);
    Check(call.op(), "out", result).dtype(source.dtype).shape({to.rows, source.cols()});
    require(source.rows() == from.rows, "{}: x has shape {}, but x_groups.rows is {}. Set it to {}.",
            call.op(), source.shape, from.rows, source.rows());
    require(from.count == to.count, "{}: x_groups has count {} and out_groups {}. Give them equally many.",
            call.op(), from.count, to.count);
    ops::write_matrix(call.program(), result,
                      [&](const Tensor& matrix) { ops::regroup(call.program(), source, from, matrix, to); });
  });
}
