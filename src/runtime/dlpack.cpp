#include "runtime/dlpack.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

namespace ng {
namespace {

std::optional<DType> dtype_of(DLDataType type) {
  struct Entry {
    uint8_t code;
    uint8_t bits;
    DType dtype;
  };
  static constexpr std::array<Entry, 10> kEntries{{
      {kDLBfloat, 16, DType::kBFloat16},
      {kDLFloat, 32, DType::kFloat32},
      {kDLUInt, 8, DType::kUInt8},
      {kDLFloat, 16, DType::kFloat16},
      {kDLInt, 64, DType::kInt64},
      {kDLInt, 32, DType::kInt32},
      {kDLFloat8_e4m3fn, 8, DType::kE4M3},
      {kDLFloat8_e5m2, 8, DType::kE5M2},
      {kDLFloat, 64, DType::kFloat64},
      {kDLBool, 8, DType::kUInt8},
  }};
  for (const Entry& entry : kEntries) {
    if (entry.code == type.code && entry.bits == type.bits && type.lanes == 1) return entry.dtype;
  }
  return std::nullopt;
}

std::string describe(DLDataType type) {
  static constexpr std::array kKinds{"int", "uint", "float", "handle", "bfloat", "complex"};
  if (type.code == kDLBool) return "bool";
  if (type.code < kKinds.size() && type.lanes == 1) return format("{}{}", kKinds[type.code], int{type.bits});
  return format("(DLPack code {}, {} bits, {} lanes)", int{type.code}, int{type.bits}, type.lanes);
}

bool is_host(DLDevice device) { return device.device_type == kDLCPU || device.device_type == kDLCUDAHost; }

bool is_on(DLDevice device, const Target& target) {
  return target.cuda ? device.device_type == kDLCUDA && device.device_id == target.device : is_host(device);
}

std::string describe(DLDevice device) {
  if (is_host(device)) return "cpu";
  if (device.device_type == kDLCUDA) return format("cuda:{}", device.device_id);
  return format("DLPack device type {}", static_cast<int>(device.device_type));
}

int64_t alignment_of(const DLTensor& tensor) {
  return std::gcd(reinterpret_cast<intptr_t>(address_of(tensor)), kVectorBytes);
}

}  // namespace

Target target_of(std::string_view op, std::string_view name, const DLTensor& tensor) {
  if (is_host(tensor.device)) return Target::cpu();
  require(tensor.device.device_type == kDLCUDA, "{}: {} is on {}. Move it to the CPU or a CUDA device.", op,
          name, describe(tensor.device));
  return Target::gpu(tensor.device.device_id);
}

Tensor declare_argument(Program& program, std::string_view op, std::string_view name,
                        const DLTensor& tensor) {
  const Target& target = program.target();
  const std::string expected = describe(DLDevice{target.cuda ? kDLCUDA : kDLCPU, target.device});
  require(is_on(tensor.device, target), "{}: {} is on {}, but the input is on {}. Move them to one device.",
          op, name, describe(tensor.device), expected);
  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  if (!dtype) {
    fail(Fault::kInvalidArgument,
         "{}: {} has dtype {}. Convert it: values are float32, float16 or bfloat16, and indices int32 or "
         "int64.",
         op, name, describe(tensor.dtype));
  }
  require(tensor.ndim == 0 || (tensor.ndim > 0 && tensor.shape != nullptr),
          "{}: {} has ndim {} and no valid shape. Fill in the DLTensor's ndim and shape.", op, name,
          tensor.ndim);
  const Dims shape(tensor.shape, tensor.shape + tensor.ndim);
  require(std::ranges::all_of(shape, [](int64_t size) { return size >= 0; }),
          "{}: {} has shape {}. Sizes cannot be negative.", op, name, shape);
  require(shape.product() == 0 || tensor.data != nullptr,
          "{}: {} has shape {} but no memory. Pass a tensor that holds data.", op, name, shape);
  require(alignment_of(tensor) >= size_of(*dtype),
          "{}: {} is at address {}. Align it to its element size, {}.", op, name, address_of(tensor),
          size_of(*dtype));
  const Dims strides = tensor.strides == nullptr ? contiguous_strides(shape)
                                                 : Dims(tensor.strides, tensor.strides + tensor.ndim);
  return program.argument(*dtype, shape, strides, alignment_of(tensor));
}

bool matches(const Tensor& planned, const Target& target, const DLTensor& tensor) {
  if (tensor.ndim != planned.rank() || dtype_of(tensor.dtype) != planned.dtype ||
      !is_on(tensor.device, target) || alignment_of(tensor) != planned.buffer_alignment ||
      !std::equal(planned.shape.begin(), planned.shape.end(), tensor.shape) ||
      (tensor.data == nullptr && planned.numel() > 0)) {
    return false;
  }
  if (planned.numel() == 0) return true;  // Frameworks disagree on the strides of nothing.
  if (tensor.strides == nullptr) return planned.is_contiguous();
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != planned.strides[axis]) return false;
  }
  return true;
}

}  // namespace ng
