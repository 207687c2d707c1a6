#include "ops/conv/team.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "ops/conv/team_params.h"

namespace ng::ops {
namespace {

// Smaller teams would move too little of each sector.
constexpr int kLeastWarps = 8;

}  // namespace

bool is_channel_last(const Tensor& signal) {
  return signal.size(1) > 1 && signal.stride(1) == 1 && (signal.size(2) == 1 || signal.stride(2) != 1);
}

int vector_width(std::initializer_list<Tensor> signals) {
  const int64_t size = size_of(signals.begin()->dtype);
  int64_t bytes = kVectorBytes;
  for (const Tensor& signal : signals) {
    if (signal) bytes = std::gcd(std::gcd(bytes, signal.transposed().row_alignment()), signal.size(1) * size);
  }
  return static_cast<int>(bytes / size);
}

Team Team::choose(const Target& target, const Tensor& x, int64_t channels, int most_warps,
                  const Memory& memory) {
  if (!target.cuda || size_of(x.dtype) != 2 || !is_channel_last(x) || x.size(2) == 1) return {};
  for (int warps = most_warps; warps >= kLeastWarps; warps /= 2) {
    const auto fits = [&](int width) { return memory({warps, width}) <= target.shared_memory; };
    if (warps <= channels && std::ranges::all_of(std::initializer_list<int>{1, 2, 4}, fits))
      return {warps, fits(kStagedWidth) ? kStagedWidth : 4};
  }
  return {};
}

std::string Team::kernel_class() const { return format("ng::Team<{}, {}>", warps, width); }

Launch Team::launch(std::string file, std::string kernel, const ConvExtent& extent, int64_t copies,
                    const Memory& memory) const {
  const int64_t blocks = ceil_div(extent.channels.value, warps) * extent.batch * extent.spans.value * copies;
  return {std::move(file), std::move(kernel), blocks, 32 * warps, alone() ? 0 : memory(*this)};
}

}  // namespace ng::ops
