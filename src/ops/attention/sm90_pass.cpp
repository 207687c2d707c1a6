#include "ops/attention/sm90_pass.h"

#include <algorithm>

#include "runtime/cuda/window.h"

namespace ng::ops::sm90 {
namespace {

constexpr int64_t kMostRows = int64_t{1} << 28;

bool is_plain(const AttentionPass& pass) {
  const int64_t size = pass.query.cols();
  return size_of(pass.query.dtype) == 2 && (size == 64 || size == 128) && pass.value.cols() == size &&
         !pass.query_extents && !pass.key_extents && !pass.query_extents.starts && !pass.key_extents.starts &&
         !pass.page_table && !pass.hidden && !pass.bias && !pass.alibi && !pass.alibi_slopes &&
         !pass.diagonal_shifts && pass.dropout == 0;
}

}  // namespace

bool suits(const Target& target, const AttentionPass& pass) {
  return target.has_wgmma() && is_plain(pass) && pass.query.numel() > 0 && pass.key.numel() > 0 &&
         std::max(pass.query.rows(), pass.key.rows()) <= kMostRows &&
         (pass.is_backward() ? suits_backward : suits_forward)(target, pass);
}

bool takes(const Tensor& tensor) {
  if (tensor.rank() != 4) return tensor.is_contiguous();
  const int64_t stride = tensor.stride(1) * size_of(tensor.dtype);
  return tensor.has_aligned_rows() && stride > 0 && stride < int64_t{1} << 32 && stride % kVectorBytes == 0;
}

// NOLINTNEXTLINE(misc-const-correctness): both functions append to it.
void plan(Program& program, const AttentionPass& pass, const Arguments<AttentionParams>& args) {
  (pass.is_backward() ? plan_backward : plan_forward)(program, pass, args);
}

pipelined::Reach reach_of(const AttentionPass& pass) {
  const int64_t queries = pass.query.size(1);
  const int64_t keys = pass.key.size(1);
  const int64_t diagonal = pass.window.bottom_right ? keys - queries : 0;
  const auto bound = [&](int64_t count) {
    return count < 0 ? queries + keys : std::min(count, queries + keys);
  };
  return {static_cast<int>(diagonal - bound(pass.window.left)),
          static_cast<int>(diagonal + bound(pass.window.right))};
}

ng::Window window_on(const Target& target, const Tensor& heads, int rows) {
  return cuda::make_window(target, heads.dtype, rows, heads.cols(), heads.stride(1) * size_of(heads.dtype));
}

std::string instance(std::string_view kernel, const Tensor& heads) {
  return format("ng::pipelined::{}<{}, {}>", kernel, kernel_type(heads), heads.cols());
}

}  // namespace ng::ops::sm90
