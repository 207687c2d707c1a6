#include "ops/statistics/statistics.h"

#include "c_api/grouped.h"
#include "c_api/output.h"

using namespace ng;
using namespace ng::c_api;

static_assert(int{NG_STAT_MIN} == kStatMin && int{NG_STAT_MAX} == kStatMax &&
              int{NG_STATISTICS} == kStatistics);

ng_status ng_statistics(const DLTensor* x, const ng_statistics_options* options, const DLTensor* records,
                        ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("x", x);
    const Tensor totals = call.output("records", records);
    const auto given = call.read_optional("options", options);
    const ops::Codes codes{
        given.codes == nullptr ? ops::Operand{} : declare_operand(call, "options.codes", given.codes),
        call.flag("options.columnwise", given.columnwise), call.flag("options.hadamard", given.hadamard)};
    require(codes.operand || !(codes.columnwise || codes.hadamard),
            "{}: options.columnwise or options.hadamard is set, but options.codes is NULL. Pass the codes.",
            call.op());
    ops::measure(call.program(), call.op(), input,
                 given.groups == nullptr ? ops::Groups{} : read_groups(call, "options.groups", given.groups),
                 {codes, given.block_rows, given.block_cols}, totals);
  });
}
