#include "runtime/cuda/window.h"

#include <array>
#include <bit>

#include "runtime/cuda/driver.h"

namespace ng::cuda {
namespace {

CUtensorMapDataType element_type(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case DType::kFloat16:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case DType::kBFloat16:
      return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    default:
      ensure(size_of(dtype) == 1, "a window holds wide values or bytes");
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  }
}

}  // namespace

Window make_window(const Target& target, DType dtype, int rows, int64_t cols, int64_t stride) {
  if (!target.has_device()) return {};
  static const auto kEncode =
      driver().library.function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const std::array<cuuint64_t, 4> sizes{static_cast<cuuint64_t>(cols), static_cast<cuuint64_t>(rows),
                                        1U << 28, 1U << 25};
  const std::array<cuuint64_t, 3> strides{static_cast<cuuint64_t>(stride), 16, cuuint64_t{1} << 32};
  const std::array<cuuint32_t, 4> box{static_cast<cuuint32_t>(kWindowBytes / size_of(dtype)),
                                      static_cast<cuuint32_t>(rows), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  const ContextGuard context(target.device);
  CUtensorMap map;
  check(kEncode(&map, element_type(dtype), sizes.size(), std::bit_cast<void*>(kWindowOrigin), sizes.data(),
                strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a matrix to the copy engine");
  return std::bit_cast<Window>(map);
}

}  // namespace ng::cuda
