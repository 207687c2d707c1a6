// Philox4x32-10 (Salmon et al., 2011). Draws are keyed by element index, so every device sees the same ones.
#pragma once

#include "core/portable.h"

namespace ng {

struct RandomBits {
  uint32_t words[4];

  // One of eight uniform 16-bit numbers.
  NG_PORTABLE uint32_t half(int index) const { return (words[index / 2] >> (index % 2 * 16)) & 0xFFFFU; }
};

// `state` is {seed, offset}, drawn from the framework's generator: the key, and the counter's upper half.
NG_PORTABLE RandomBits philox(const int64_t* state, uint64_t counter) {
  const auto seed = static_cast<uint64_t>(state[0]);
  const auto offset = static_cast<uint64_t>(state[1]);
  auto key0 = static_cast<uint32_t>(seed);
  auto key1 = static_cast<uint32_t>(seed >> 32);
  RandomBits x{{static_cast<uint32_t>(counter), static_cast<uint32_t>(counter >> 32),
                static_cast<uint32_t>(offset), static_cast<uint32_t>(offset >> 32)}};
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{0xD2511F53U} * x.words[0];
    const uint64_t b = uint64_t{0xCD9E8D57U} * x.words[2];
    x = {{static_cast<uint32_t>(b >> 32) ^ x.words[1] ^ key0, static_cast<uint32_t>(b),
          static_cast<uint32_t>(a >> 32) ^ x.words[3] ^ key1, static_cast<uint32_t>(a)}};
    key0 += 0x9E3779B9U;
    key1 += 0xBB67AE85U;
  }
  return x;
}

// A dropout probability in steps of 2^-16: an element is dropped when its draw is below `threshold`.
struct DropRate {
  uint32_t threshold;
  float keep_scale;
};

NG_PORTABLE DropRate drop_rate(float probability) {
  const auto threshold = (static_cast<uint32_t>(probability * 131072.0F) + 1) / 2;
  return {threshold, threshold < 65536 ? 1.0F / (1.0F - probability) : 0.0F};
}

}  // namespace ng
