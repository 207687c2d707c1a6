// Reads the descriptions of passes that python/narrowgauge/_specs defines.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <span>

#include "layers/pass.h"

namespace ng::bindings {

namespace ffi = tvm::ffi;
using Fields = ffi::Map<ffi::String, ffi::Any>;

// One named tuple of a description, which names a tensor by its position in `arguments`.
class Spec {
 public:
  Spec(Fields fields, std::span<const Tensor> arguments)
      : fields_(std::move(fields)), arguments_(arguments) {}

  bool has(const char* key) const { return fields_.at(key) != nullptr; }
  // For a field that a program which an earlier release exported may lack.
  bool has_added(const char* key) const { return fields_.count(key) != 0 && has(key); }
  bool flag(const char* key) const { return fields_.at(key).cast<bool>(); }
  int64_t integer(const char* key) const { return fields_.at(key).cast<int64_t>(); }
  float number(const char* key) const { return static_cast<float>(fields_.at(key).cast<double>()); }
  std::string text(const char* key) const { return fields_.at(key).cast<std::string>(); }
  Tensor tensor(const char* key) const { return argument(fields_.at(key)); }
  ffi::Function function(const char* key) const { return fields_.at(key).cast<ffi::Function>(); }
  Spec operator[](const char* key) const { return {fields_.at(key).cast<Fields>(), arguments_}; }

  std::vector<int64_t> integers(const char* key) const {
    const auto values = fields_.at(key).cast<ffi::Array<int64_t>>();
    return {values.begin(), values.end()};
  }

  std::vector<Tensor> tensors(const char* key) const {
    std::vector<Tensor> result;
    for (const ffi::Any& item : fields_.at(key).cast<ffi::Array<ffi::Any>>())
      result.push_back(argument(item));
    return result;
  }

  template <class Value>
  std::vector<Value> each(const char* key, Value (*read)(const Spec&)) const {
    std::vector<Value> result;
    for (const Fields& item : fields_.at(key).cast<ffi::Array<Fields>>())
      result.push_back(read({item, arguments_}));
    return result;
  }

  // The enumerator whose place among `names` is that of the text.
  template <class Enum>
  Enum choice(const char* key, std::initializer_list<std::string_view> names) const {
    const auto* const found = std::ranges::find(names, text(key));
    ensure(found != names.end(), "a choice has a known name");
    return static_cast<Enum>(found - names.begin());
  }

  // The floating-point type of that name, or `otherwise` for None.
  DType dtype(const char* key, DType otherwise = DType::kFloat32) const {
    if (!has(key)) return otherwise;
    for (const DType candidate :
         {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kE4M3, DType::kE5M2}) {
      if (format("{}", candidate) == text(key)) return candidate;
    }
    fail(Fault::kInvalidArgument, "The compute dtype is {}. Use float32, float16 or bfloat16.", text(key));
  }

 private:
  Tensor argument(const ffi::Any& index) const {
    if (index == nullptr) return {};
    ensure(index.cast<size_t>() < arguments_.size(), "a description names one of its pass's arguments");
    return arguments_[index.cast<size_t>()];
  }

  Fields fields_;
  std::span<const Tensor> arguments_;
};

// A constant of this type says how to plan the descriptions whose class is named `kind`.
struct PassKind {
  using Planner = void (*)(layers::Pass&, const Spec&);
  PassKind(const char* kind, Planner planner) noexcept;
};

void plan_forward(layers::Pass& pass, const Spec& spec);

}  // namespace ng::bindings
