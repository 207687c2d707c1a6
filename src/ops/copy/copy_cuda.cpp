#include "ops/copy/copy_backends.h"

namespace ng::ops {

void copy_cuda(Program& program, const Arguments<CopyParams>& args, bool aligned) {
  constexpr int kWide = 8;
  bool wide = aligned && args->shape[0] % kWide == 0 && args->source_strides[0] == 1 &&
              args->destination_strides[0] == 1;
  for (int axis = 1; axis < args->rank; ++axis) {
    wide = wide && args->source_strides[axis] % kWide == 0 && args->destination_strides[axis] % kWide == 0;
  }
  const int width = wide ? kWide : 1;
  program.launch({"ops/copy/copy.cu",
                  format("ng::copy<{}, {}, {}, {}>", kernel_type(args->source_dtype),
                         kernel_type(args->destination_dtype), args->rank, width),
                  ceil_div(args->count / width, int64_t{kCopyThreads} * kCopyRunsPerThread), kCopyThreads},
                 {args});
}

}  // namespace ng::ops
