#include "ops/copy/copy.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>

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

// Moves the source's innermost axis to second place, if it is another than the destination's. Along a short
// axis most of a tile would be empty, and the caches join what is read.
bool arrange_for_tiles(std::vector<Axis>& axes) {
  constexpr int64_t kLeastSide = 8;
  // A broadcast axis is not walked in memory.
  const auto inner = std::ranges::min_element(axes, {}, [](const Axis& axis) {
    return axis.source_stride == 0 ? std::numeric_limits<int64_t>::max() : std::abs(axis.source_stride);
  });
  if (inner == axes.begin() || axes.front().source_stride == 0) return false;
  if (std::min(inner->size, axes.front().size) < kLeastSide) return false;
  std::rotate(axes.begin() + 1, inner, inner + 1);
  return true;
}

// A copy that keeps the type does no arithmetic, so one type of each size serves all.
DType carrier_of(DType dtype) {
  constexpr std::array kBySize{DType::kE4M3, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
  return kBySize.at(std::countr_zero(static_cast<uint64_t>(size_of(dtype))));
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
  const bool converts = source.dtype != destination.dtype;
  for (const DType dtype : {source.dtype, destination.dtype})
    ensure(!converts || is_wide(dtype) || is_fp8(dtype), "a copy of integers or of FP64 keeps the type");
  std::vector<Axis> axes = coalesce(source, destination);
  if (axes.size() > kMostCopyAxes) {
    for (int64_t i = 0; i < source.size(0); ++i) copy(program, source.select(0, i), destination.select(0, i));
    return;
  }

  const bool tiled = arrange_for_tiles(axes);
  Arguments<CopyParams> args;
  args.bind(args->source, source);
  args.bind(args->destination, destination);
  args->source_dtype = converts ? source.dtype : carrier_of(source.dtype);
  args->destination_dtype = converts ? destination.dtype : args->source_dtype;
  args->rank = static_cast<int>(axes.size());
  args->count = source.numel();
  for (size_t i = 0; i < axes.size(); ++i) {
    args->shape[i] = axes[i].size;
    args->source_strides[i] = axes[i].source_stride;
    args->destination_strides[i] = axes[i].destination_stride;
  }
  if (!program.target().cuda) return program.call(args, tiled ? transpose_cpu : copy_cpu);
  (tiled ? transpose_cuda : copy_cuda)(program, args, starts_aligned(source) && starts_aligned(destination));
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
    return copy(program, program.zeros(tensor.dtype, {1}).repeated(tensor.shape), tensor);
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
