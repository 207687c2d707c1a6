#include "ops/grouped/grouped_gemm.h"

#include "c_api/grouped.h"
#include "c_api/output.h"
#include "ops/grouped/grouped_quantize.h"
#include "runtime/dlpack.h"

using namespace ng;
using namespace ng::c_api;

namespace {

// An operand that is one buffer. `groups` are its own, if they have been read.
ops::GroupedOperand read_values(Call& call, const std::string& name, const ng_grouped_operand& given,
                                const ops::Groups* groups = nullptr) {
  require(
      given.matrices == nullptr,
      "{}: {}.matrices is set, but only ng_grouped_gemm()'s b can have them, in place of values. Pass NULL.",
      call.op(), name);
  ops::Operand operand = declare_operand(call, name + ".values", given.values);
  require(operand.is_quantized() || call.read(name, given.values).scaling == NG_SCALING_NONE,
          "{}: {}.values has a scaling, but its data is {}. Pass codes, or NG_SCALING_NONE.", call.op(), name,
          operand.data.dtype);
  operand.padded = operand.is_quantized();
  return {operand, groups != nullptr ? *groups : read_groups(call, name + ".groups", given.groups),
          call.flag(name + ".columnwise", given.columnwise)};
}

ops::GroupedOperand read_weights(Call& call, const std::string& name, const ng_grouped_operand& given) {
  if (given.matrices == nullptr || given.values != nullptr) return read_values(call, name, given);
  const ops::Groups groups = read_groups(call, name + ".groups", given.groups);
  const ops::PerGroup matrices = read_per_group(call, name + ".matrices", given.matrices, groups.count);
  const DType dtype = check_matrices(call.op(), name + ".matrices", matrices, groups);
  const ops::GroupedTensor whole =
      ops::grouped_quantize(call.program(), matrices, dtype, {}, {.rowwise = true, .columnwise = true});
  return call.flag(name + ".columnwise", given.columnwise) ? whole.columnwise() : whole.rowwise();
}

bool name_the_same_counts(const ng_groups& a, const ng_groups& b) {
  const auto place = [](const DLTensor* counts) { return counts == nullptr ? nullptr : address_of(*counts); };
  return a.count == b.count && a.rows == b.rows && a.host_counts == b.host_counts &&
         place(a.counts) == place(b.counts);
}

}  // namespace

ng_status ng_grouped_gemm(const ng_grouped_operand* a, const ng_grouped_operand* b,
                          const ng_grouped_gemm_options* options, const DLTensor* out, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::GroupedOperand left = read_values(call, "a", call.read("a", a));
    const ops::GroupedOperand right = read_weights(call, "b", call.read("b", b));
    const auto given = call.read_optional("options", options);
    require(!left.columnwise,
            "{}: a.columnwise is 1. Pass rowwise values, or call ng_grouped_gemm_over_rows().", call.op());
    require(right.groups.is_even(),
            "{}: b.groups has counts, but its matrices have one shape. Set them to NULL.", call.op());
    require(given.accumulate == 0,
            "{}: options.accumulate is {}, but it is only for ng_grouped_gemm_over_rows(). Leave it zero.",
            call.op(), given.accumulate);
    ops::GroupedGemmOptions chosen{.fast_accumulation =
                                       call.flag("options.fast_accumulation", given.fast_accumulation)};
    if (given.bias != nullptr)
      chosen.bias = read_per_group(call, "options.bias", given.bias, left.groups.count);
    ops::grouped_gemm(call.program(), call.op(), left, right, call.output("out", out), chosen);
  });
}

ng_status ng_grouped_gemm_over_rows(const ng_grouped_operand* a, const ng_grouped_operand* b,
                                    const ng_grouped_gemm_options* options, const ng_per_group* out,
                                    ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ng_grouped_operand first = call.read("a", a);
    const ng_grouped_operand second = call.read("b", b);
    require(
        name_the_same_counts(call.read("a.groups", first.groups), call.read("b.groups", second.groups)),
        "{}: a.groups and b.groups differ in their sizes, or in where their counts lie. Pass one for both.",
        call.op());
    const ops::GroupedOperand left = read_values(call, "a", first);
    const ops::GroupedOperand right = read_values(call, "b", second, &left.groups);
    const auto given = call.read_optional("options", options);
    require(left.columnwise && right.columnwise,
            "{}: {}.columnwise is 0. Pass columnwise values, or call ng_grouped_gemm().", call.op(),
            left.columnwise ? "b" : "a");
    require(given.bias == nullptr,
            "{}: options.bias is set, but it is only for ng_grouped_gemm(). Pass NULL.", call.op());
    ops::grouped_gemm_over_rows(
        call.program(), call.op(), left, right, read_per_group(call, "out", out, left.groups.count, true),
        {.accumulate = call.flag("options.accumulate", given.accumulate),
         .fast_accumulation = call.flag("options.fast_accumulation", given.fast_accumulation)});
  });
}
