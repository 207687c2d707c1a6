#include <algorithm>

#include "ops/attention/attention_backends.h"

namespace ng::ops {
namespace {

constexpr int kAttentionThreads = 128;
constexpr int kAttentionTile = 64;
constexpr int64_t kWarps = kAttentionThreads / 32;

// Whether the kernels can read the tensor four elements at a time.
bool has_whole_runs(const Tensor& tensor) {
  return !tensor || (tensor.cols() % 4 == 0 && tensor.row_alignment() >= 4 * size_of(tensor.dtype));
}

// A kernel that writes `result`, with one block for each tile of its rows and slice of its columns. `kernel`
// is the start of its name, which ng::Tiling in attention_tiles.cuh completes.
Launch tile_launch(const char* file, const char* kernel, const AttentionPass& pass, const Tensor& result) {
  const int64_t width = result.cols() <= 64 ? round_up(std::max<int64_t>(result.cols(), 1), 32) : 128;
  const int64_t slices = std::max<int64_t>(ceil_div(result.cols(), width), 1);
  const bool runs = has_whole_runs(pass.query) && has_whole_runs(pass.key) && has_whole_runs(pass.value) &&
                    has_whole_runs(pass.grad_out);
  return {file,
          format("{}ng::Tiling<{}, {}, {}, {}>>", kernel, kernel_type(result), runs ? 4 : 1, width,
                 pass.dropout != 0),
          result.size(0) * result.size(2) * ceil_div(result.size(1), kAttentionTile) * slices,
          kAttentionThreads};
}

}  // namespace

void attention_cuda(Program& program, const AttentionPass& pass, Arguments<AttentionParams> args) {
  if (!pass.is_plain()) fail(Fault::kUnsupported, "attention: the CUDA kernels take only a causal mask.");
  if (!pass.is_backward()) {
    return program.launch(tile_launch("ops/attention/attention.cu", "ng::attention<", pass, pass.out),
                          {args});
  }
  const char* file = "ops/attention/attention_backward.cu";
  args.bind(args->delta, program.temporary(DType::kFloat32, pass.log_sum_exp.shape));
  program.launch({file, format("ng::attention_delta<{}>", kernel_type(pass.out)),
                  ceil_div(pass.log_sum_exp.numel(), kWarps), kAttentionThreads},
                 {args});
  program.launch(tile_launch(file, "ng::attention_gradient<ng::Of::kQuery, ", pass, pass.gradients.query),
                 {args});
  program.launch(tile_launch(file, "ng::attention_gradient<ng::Of::kKey, ", pass, pass.gradients.key),
                 {args});
  program.launch(tile_launch(file, "ng::attention_gradient<ng::Of::kValue, ", pass, pass.gradients.value),
                 {args});
}

}  // namespace ng::ops
