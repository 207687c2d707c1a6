#include "ops/multi_tensor/table_cpu.h"

#include <span>

namespace ng::ops {
namespace {

template <class T, class Rounding>
NG_VECTORISED void encode(const ListedArray& array, int64_t begin, std::span<float> values,
                          Rounding rounding) {
  const int64_t count = std::ssize(values);
  for (int64_t first = 0; array.scales != nullptr && first < count; first += kScaledBlock) {
    const std::span<float> block = values.subspan(first, std::min<int64_t>(kScaledBlock, count - first));
    uint32_t largest = 0;
    for (const float value : block) largest = std::max(largest, magnitude_bits(value));
    const float scale = array.scales[(begin + first) / kScaledBlock] = scale_of_block<T>(largest);
    for (float& value : block) value *= inverse_of_power(scale);
  }
  for (int64_t i = 0; i < count; ++i) values[i] = rounding.template apply<T>(values[i], begin + i);
}

template <class Rounding>
void write_rounded(const TableStretch& at, int list, StretchValues& values, Rounding rounding) {
  if (!at.has(list)) return;
  dispatch_float(at.dtypes[list], [&]<class T>(T) {
    encode<T>(at.arrays[list], at.begin, std::span(values).first(at.count), rounding);
  });
  cpu::store(at.arrays[list].data, at.dtypes[list], at.begin, at.count, values.data());
}

}  // namespace

void TableStretch::read(int list, StretchValues& values) const {
  if (!has(list)) return values.fill(0);
  const auto& [data, scales] = arrays[list];
  cpu::load(data, dtypes[list], begin, count, values.data());
  for (int64_t i = 0; scales != nullptr && i < count; ++i) values[i] *= scales[(begin + i) / kScaledBlock];
}

void TableStretch::write(int list, StretchValues& values) const {
  write_rounded(*this, list, values, NearestRounding{});
}

void TableStretch::write(int list, StretchValues& values, UnbiasedRounding rounding) const {
  write_rounded(*this, list, values, rounding);
}

}  // namespace ng::ops
