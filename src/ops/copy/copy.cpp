#include "ops/copy/copy.h"

#include <algorithm>
#include <cstring>

#include "ops/copy/copy_backends.h"
#include "runtime/cuda/driver.h"

namespace ng::ops {
namespace {

struct Axis {
  int64_t size;
  int64_t source_stride;
  int64_t destination_stride;
};

// The fewest axes that describe the copy, in the destination's memory order, innermost first.
std::vector<Axis> coalesce(const Tensor& source, const Tensor& destination) {
  std::vector<Axis> axes;
  for (int i = source.rank(); i-- > 0;) {
    if (source.size(i) != 1) axes.push_back({source.size(i), source.stride(i), destination.stride(i)});
  }
  std::ranges::stable_sort(axes, {}, [](const Axis& axis) { return std::abs(axis.destination_stride); });
  std::vector<Axis> merged;
  for (const Axis& axis : axes) {
    if (!merged.empty() && axis.source_stride == merged.back().source_stride * merged.back().size &&
        axis.destination_stride == merged.back().destination_stride * merged.back().size) {
      merged.back().size *= axis.size;
    } else {
      merged.push_back(axis);
    }
  }
  if (merged.empty()) merged.push_back({1, 1, 1});
  return merged;
}

// FP32 is copied without arithmetic, so integers and FP64 can travel as runs of it.
Tensor as_words(Tensor tensor) {
  const int64_t words = size_of(tensor.dtype) / 4;
  for (int64_t& stride : tensor.strides) stride *= words;
  tensor.shape.push_back(words);
  tensor.strides.push_back(1);
  tensor.dtype = DType::kFloat32;
  return tensor;
}

// So can bytes, as FP8.
Tensor as_codes(Tensor tensor) {
  tensor.dtype = DType::kE4M3;
  return tensor;
}

bool starts_aligned(const Tensor& tensor) {
  return tensor.buffer_alignment == kVectorBytes && tensor.offset % kVectorBytes == 0;
}

std::optional<Tensor> matrix_view(const Tensor& tensor) {
  std::optional<Tensor> matrix = tensor.try_view({tensor.rows(), tensor.cols()});
  return matrix && matrix->has_contiguous_rows() ? matrix : std::nullopt;
}

Tensor copy_of(Program& program, const Tensor& tensor, DType dtype) {
  Tensor result = program.temporary(dtype, tensor.shape);
  copy(program, tensor, result);
  return result;
}

}  // namespace

void copy(Program& program, const Tensor& source, const Tensor& destination) {
  ensure(source.shape == destination.shape, "a copy keeps the shape");
  if (source.numel() == 0) return;
  if (source.dtype == DType::kUInt8) {
    ensure(source.dtype == destination.dtype, "a copy of bytes keeps the type");
    return copy(program, as_codes(source), as_codes(destination));
  }
  if (source.dtype == DType::kInt32 || size_of(source.dtype) == 8 || size_of(destination.dtype) == 8) {
    ensure(source.dtype == destination.dtype, "a copy of integers or of FP64 keeps the type");
    return copy(program, as_words(source), as_words(destination));
  }
  const std::vector<Axis> axes = coalesce(source, destination);
  if (axes.size() > kMostCopyAxes) {
    for (int64_t i = 0; i < source.size(0); ++i) copy(program, source.select(0, i), destination.select(0, i));
    return;
  }

  Arguments<CopyParams> args;
  args.bind(args->source, source);
  args.bind(args->destination, destination);
  args->source_dtype = source.dtype;
  args->destination_dtype = destination.dtype;
  args->rank = static_cast<int>(axes.size());
  args->count = source.numel();
  for (size_t i = 0; i < axes.size(); ++i) {
    args->shape[i] = axes[i].size;
    args->source_strides[i] = axes[i].source_stride;
    args->destination_strides[i] = axes[i].destination_stride;
  }
  if (!program.target().cuda) return program.call(args, copy_cpu);
  copy_cuda(program, args, starts_aligned(source) && starts_aligned(destination));
}

void fill_zero(Program& program, const Tensor& tensor) {
  if (tensor.numel() == 0) return;
  struct Params {
    MatrixRef matrix;
    int64_t rows;
    int64_t cols;
  };
  const std::optional<Tensor> matrix =
      tensor.is_contiguous() ? tensor.view({1, tensor.numel()}) : matrix_view(tensor);
  if (!matrix || matrix->stride(0) < 0) {
    Tensor zero = program.zeros(tensor.dtype, {1});
    zero.shape = tensor.shape;
    zero.strides = Dims(tensor.shape.size(), 0);
    return copy(program, zero, tensor);
  }
  Arguments<Params> args;
  args.bind(args->matrix, *matrix);
  args->rows = matrix->rows();
  args->cols = matrix->cols();
  program.call(args, [on_gpu = program.target().cuda, size = size_of(tensor.dtype)](const Params& p,
                                                                                    Stream stream) {
    if (on_gpu) return cuda::fill_zero(p.matrix.data, p.rows, p.cols * size, p.matrix.stride * size, stream);
    for (int64_t row = 0; row < p.rows; ++row) {
      std::memset(static_cast<std::byte*>(p.matrix.data) + row * p.matrix.stride * size, 0, p.cols * size);
    }
  });
}

Tensor dense(Program& program, const Tensor& tensor, DType dtype) {
  if (!tensor) return tensor;
  if (tensor.dtype == dtype && tensor.is_contiguous() && starts_aligned(tensor))
    return tensor.view(tensor.shape);
  return copy_of(program, tensor, dtype);
}

Tensor cast(Program& program, const Tensor& tensor, DType dtype) {
  return !tensor || tensor.dtype == dtype ? tensor : copy_of(program, tensor, dtype);
}

Tensor as_matrix(Program& program, const Tensor& tensor) {
  if (!tensor) return tensor;
  if (std::optional<Tensor> matrix = matrix_view(tensor)) return *matrix;
  return copy_of(program, tensor, tensor.dtype).view({tensor.rows(), tensor.cols()});
}

void write_matrix(Program& program, const Tensor& destination,
                  const std::function<void(const Tensor&)>& write) {
  if (!destination) return write(destination);
  if (std::optional<Tensor> matrix = matrix_view(destination)) return write(*matrix);
  const Tensor staged = program.temporary(destination.dtype, destination.shape);
  write(staged.view({staged.rows(), staged.cols()}));
  copy(program, staged, destination);
}

}  // namespace ng::ops
