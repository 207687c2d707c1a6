#include "core/dtype.h"

#include <array>

namespace ng {
namespace {

struct Traits {
  const char* name;
  const char* kernel_type;
  int64_t size;
};

// In the order of DType.
constexpr std::array<Traits, 9> kTraits{{
    {"float32", "float", 4},
    {"float16", "ng::f16", 2},
    {"bfloat16", "ng::bf16", 2},
    {"float8_e4m3fn", "ng::e4m3", 1},
    {"float8_e5m2", "ng::e5m2", 1},
    {"uint8", "uint8_t", 1},
    {"int32", "int32_t", 4},
    {"int64", "int64_t", 8},
    {"float64", "double", 8},
}};

const Traits& traits(DType dtype) { return kTraits.at(static_cast<size_t>(dtype)); }

}  // namespace

int64_t size_of(DType dtype) { return traits(dtype).size; }
const char* kernel_type(DType dtype) { return traits(dtype).kernel_type; }
std::ostream& operator<<(std::ostream& out, DType dtype) { return out << traits(dtype).name; }

}  // namespace ng
