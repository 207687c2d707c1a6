#include "ops/quantize/swizzle.h"

#include "ops/quantize/swizzle_params.h"

namespace ng::ops {

Dims swizzled_shape(Blocks blocks, const Tensor& scales, int64_t rows) {
  const int bytes_per_scale = scale_dtype(blocks) == DType::kFloat32 ? 4 : 1;
  return {round_up(rows, 128), round_up(scales.cols() * bytes_per_scale, 4)};
}

void swizzle_scales(Program& program, Blocks blocks, const Tensor& scales, int64_t rows, const Tensor& out) {
  ensure(out.shape == swizzled_shape(blocks, scales, rows) && out.is_contiguous() && size_of(out.dtype) == 1,
         "swizzled scales have a tensor that fits");
  Arguments<SwizzleParams> args;
  bind_scales(args, args->scales, scales);
  args->rows = rows;
  args->length = scales.cols() * block_length(blocks);
  args->tiles_across = out.cols() / 4;
  args->word_count = out.numel() / 4;
  args.bind(args->words, out);
  if (program.target().cuda) {
    return program.launch({"ops/quantize/swizzle.cu", format("ng::swizzle_scales<{}>", kernel_name(blocks)),
                           ceil_div(args->word_count, kSwizzleThreads), kSwizzleThreads},
                          {args});
  }
  dispatch(blocks, [&]<Blocks kBlocks> {
    program.call(args, [](const SwizzleParams& p) {
      for (int64_t i = 0; i < p.word_count; ++i) p.words[i] = swizzled_word<kBlocks>(p, i);
    });
  });
}

}  // namespace ng::ops
