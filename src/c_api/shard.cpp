#include "ops/shard/shard.h"

#include "c_api/output.h"

using namespace ng;
using namespace ng::c_api;

namespace {

ops::Shard read_shard(Call& call, const ng_shard* pointer) {
  const ng_shard given = call.read("shard", pointer);
  ops::Shard shard{.values = call.input("shard.values", given.values),
                   .start = given.start,
                   .rows = given.rows,
                   .cols = given.cols,
                   .columnwise = call.flag("shard.columnwise", given.columnwise)};
  call.choice("shard.rounding", given.rounding, "NG_SHARD_ROUNDING_", NG_SHARD_ROUNDING_BFLOAT16);
  if (given.rounding != NG_SHARD_ROUNDING_NONE)
    shard.rounding = given.rounding == NG_SHARD_ROUNDING_FLOAT16 ? DType::kFloat16 : DType::kBFloat16;
  return shard;
}

}  // namespace

ng_status ng_partial_amax(const ng_shard* shard, const ng_quantizer* quantizer, const DLTensor* block_amax,
                          ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::Shard range = read_shard(call, shard);
    const ops::Quantizer rule = read_quantizer(call, "quantizer", quantizer);
    ops::partial_amax(call.program(), call.op(), range, rule, call.optional_output("block_amax", block_amax));
  });
}

ng_status ng_partial_cast(const ng_shard* shard, const ng_quantizer* quantizer, const DLTensor* block_amax,
                          const DLTensor* codes, const DLTensor* scale_inv, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::Shard range = read_shard(call, shard);
    ops::Quantizer rule = read_quantizer(call, "quantizer", quantizer);
    const Tensor amaxes = call.optional_input("block_amax", block_amax);
    const Tensor bytes = call.output("codes", codes);
    if (rule.scaling != ops::Scaling::kNvfp4) {
      Check(call.op(), "codes", bytes).fp8();
      rule.format = bytes.dtype;
    }
    ops::partial_cast(call.program(), call.op(), range, rule, amaxes, bytes,
                      call.output("scale_inv", scale_inv));
  });
}
