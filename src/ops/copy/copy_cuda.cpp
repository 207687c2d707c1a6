#include <algorithm>

#include "ops/copy/copy_backends.h"

namespace ng::ops {
namespace {

// Whether `axis` is contiguous, and all of its rows are whole runs of `width`.
bool has_runs(const CopyParams& p, const int64_t* strides, int axis, int64_t width) {
  for (int other = 0; other < p.rank; ++other) {
    if (other != axis && strides[other] % width != 0) return false;
  }
  return strides[axis] == 1 && p.shape[axis] % width == 0;
}

bool has_runs(const CopyParams& p, int source_axis, int64_t width) {
  return has_runs(p, p.source_strides, source_axis, width) && has_runs(p, p.destination_strides, 0, width);
}

}  // namespace

void copy_cuda(Program& program, const Arguments<CopyParams>& args, bool aligned) {
  const int wide = args->source_dtype == DType::kFloat64 ? 2 : 8;
  const int width = aligned && has_runs(*args, 0, wide) ? wide : 1;
  program.launch({"ops/copy/copy.cu",
                  format("ng::copy<{}, {}, {}, {}>", kernel_type(args->source_dtype),
                         kernel_type(args->destination_dtype), args->rank, width),
                  ceil_div(args->count / width, int64_t{kCopyThreads} * kCopyRunsPerThread), kCopyThreads},
                 {args});
}

void transpose_cuda(Program& program, const Arguments<CopyParams>& args, bool aligned) {
  const int64_t size = std::max({size_of(args->source_dtype), size_of(args->destination_dtype), int64_t{2}});
  const int wide = static_cast<int>(kVectorBytes / size);
  const int width = aligned && has_runs(*args, 1, wide) ? wide : 1;
  program.launch({"ops/copy/transpose.cu",
                  format("ng::transpose<{}, {}, {}>", kernel_type(args->source_dtype),
                         kernel_type(args->destination_dtype), width),
                  count_tiles(*args, transpose_side(width)), kTransposeThreads},
                 {args});
}

}  // namespace ng::ops
