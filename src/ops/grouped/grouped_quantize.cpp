#include "ops/grouped/grouped_quantize.h"

namespace ng::ops {
namespace {

Usage for_groups(Usage usage, const Producer& producer, const Groups& groups, const Quantizer& quantizer) {
  if (quantizer.custom) {
    fail(Fault::kUnsupported,
         "grouped_quantize: the quantizer is written in Python, and cannot serve groups whose sizes only the "
         "device "
         "knows. Use a built-in recipe, or a Linear for each group.");
  }
  const auto per_group = [&](const Tensor& numbers) {
    return !numbers || numbers.shape == Dims{groups.count};
  };
  ensure(producer.rows == groups.rows && per_group(quantizer.scale) && per_group(quantizer.amax) &&
             per_group(quantizer.hadamard_amax) &&
             (!usage.column_sums || usage.column_sums.shape == Dims{groups.count, producer.cols}),
         "a grouped quantizer's tensors fit its groups");
  usage.groups = &groups;
  return usage;
}

}  // namespace

void grouped_quantize_into(Program& program, const Producer& producer, const Quantizer& quantizer,
                           const GroupedTensor& result, const Usage& usage) {
  quantize_into(program, producer, quantizer, result.forms,
                for_groups(usage, producer, result.groups, quantizer));
}

GroupedTensor grouped_quantize(Program& program, const Producer& producer, const Groups& groups,
                               const Quantizer& quantizer, const Usage& usage) {
  if (quantizer.scaling == Scaling::kNone)
    return {groups, quantize(program, producer, quantizer, for_groups(usage, producer, groups, quantizer))};
  const auto temporary = [&](DType dtype, const Dims& shape) { return program.temporary(dtype, shape); };
  GroupedTensor result = usage.storage ? stored(usage.storage, quantizer, groups, producer.cols)
                                       : lay_out(temporary, quantizer, groups, producer.cols, usage);
  grouped_quantize_into(program, producer, quantizer, result, usage);
  return result;
}

GroupedTensor grouped_quantize(Program& program, const PerGroup& matrices, DType dtype,
                               const Quantizer& quantizer, const Usage& usage) {
  const Tensor first = matrices[0];
  const Groups groups = even_groups("grouped_quantize", matrices.count(), first.rows());
  const bool quantized = quantizer.scaling != Scaling::kNone;
  if (quantized || matrices.stacked || first.dtype != dtype || usage.plain) {
    const DType values = quantized && !usage.plain ? first.dtype : dtype;
    return grouped_quantize(program, stacked_rows(program, matrices, values), groups, quantizer, usage);
  }
  const PerGroup apart{with_one_stride(program, matrices.parts)};
  grouped_quantize(program, stacked_rows(program, apart, dtype), groups, quantizer,
                   {.column_sums = usage.column_sums});
  Tensor whole = apart.parts.front();
  whole.shape[0] = groups.rows;
  return {groups, {{whole}, {whole.transposed()}}, apart.parts};
}

}  // namespace ng::ops
