#include "c_api/output.h"
#include "ops/quantize/dequantize.h"
#include "ops/quantize/scale_update.h"
#include "ops/quantize/swizzle.h"

using namespace ng;
using namespace ng::c_api;

ng_status ng_quantize(const DLTensor* x, const ng_output* y, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("x", x);
    Check(call.op(), "x", input).wide().min_rank(1);
    write_output(call, ops::identity(call.program(), input), input.shape, "y", y);
  });
}

ng_status ng_dequantize(const ng_operand* x, const DLTensor* y, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::Operand operand = read_operand(call, "x", x);
    const Tensor plain = call.output("y", y);
    ops::Producer values = ops::dequantize(call.program(), call.op(), operand, plain.dtype);
    Check(call.op(), "y", plain).wide().min_rank(1);
    // NVFP4's last block may be partly padding.
    if (ops::codes_shape(operand.blocks, 1, plain.cols())[1] == operand.data.cols())
      values.cols = plain.cols();
    Check(call.op(), "y", plain).shape(operand.data.shape.with_last(values.cols));
    ops::write(call.program(), values, {}, {.plain = plain});
  });
}

ng_status ng_swizzle_scales(const ng_operand* x, const DLTensor* out, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::Operand operand = read_operand(call, "x", x);
    const Tensor swizzled = call.output("out", out);
    require(operand.blocks != Blocks::kNone,
            "{}: x.scaling is {}, which has no blocks. Pass NG_SCALING_BLOCK, _MXFP8 or _NVFP4.", call.op(),
            call.read("x", x).scaling);
    require(
        scale_dtype(operand.blocks) != DType::kFloat32 || operand.power_of_two,
        "{}: x.power_of_two is 0, and only powers of two become MXFP8's scales. Quantize with that flag, and "
        "set it here.",
        call.op());
    const int64_t rows = operand.data.rows();
    Check(call.op(), "out", swizzled)
        .dtype(DType::kUInt8)
        .shape(ops::swizzled_shape(operand.blocks, operand.scale_inv, rows))
        .contiguous();
    require(swizzled.buffer_alignment >= 4, "{}: out is aligned to {} bytes. Align it to 4.", call.op(),
            swizzled.buffer_alignment);
    ops::swizzle_scales(call.program(), operand.blocks, operand.scale_inv, rows, swizzled);
  });
}

ng_status ng_update_scales(size_t count, const DLTensor* const* scales, const DLTensor* const* amax_histories,
                           const ng_scale_update_options* options, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const auto given = call.read_optional("options", options);
    call.choice("options.format", given.format, "NG_FORMAT_", NG_FORMAT_E5M2);
    call.choice("options.amax_rule", given.amax_rule, "NG_AMAX_", NG_AMAX_MOST_RECENT);
    if (count > 0) {
      call.require_pointer("scales", static_cast<const void*>(scales));
      call.require_pointer("amax_histories", static_cast<const void*>(amax_histories));
    }
    std::vector<ops::ScaleState> states(count);
    for (size_t i = 0; i < count; ++i) {
      states[i] = {call.output(format("scales[{}]", i), scales[i]),
                   call.output(format("amax_histories[{}]", i), amax_histories[i])};
    }
    ops::update_scales(call.program(), call.op(),
                       {.format = given.format == NG_FORMAT_E4M3 ? DType::kE4M3 : DType::kE5M2,
                        .margin = static_cast<float>(given.margin),
                        .most_recent = given.amax_rule == NG_AMAX_MOST_RECENT},
                       states);
  });
}
