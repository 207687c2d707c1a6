#include "c_api/grouped.h"
#include "c_api/output.h"

using namespace ng;
using namespace ng::c_api;

ng_status ng_grouped_quantize(const DLTensor* x, const ng_groups* groups, const ng_output* y,
                              ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("x", x);
    Check(call.op(), "x", input).wide().min_rank(1);
    const ops::Groups split = read_groups(call, "groups", groups);
    require(input.rows() == split.rows, "{}: x has shape {}, but groups.rows is {}. Set it to {}.", call.op(),
            input.shape, split.rows, input.rows());
    write_output(call, ops::identity(call.program(), input), input.shape, "y", y, &split);
  });
}

ng_status ng_grouped_quantize_matrices(const ng_per_group* x, const ng_groups* groups, const ng_output* y,
                                       ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::PerGroup matrices = read_per_group(call, "x", x, call.read("groups", groups).count);
    const ops::Groups split = read_groups(call, "groups", groups);
    const DType dtype = check_matrices(call.op(), "x", matrices, split);
    const ops::Producer rows = ops::stacked_rows(call.program(), matrices, dtype);
    write_output(call, rows, {rows.rows, rows.cols}, "y", y, &split);
  });
}
