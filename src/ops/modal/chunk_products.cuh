// Tensor-core products on a tile that is seen as a matrix of 16 chunks by 32 samples.
//
// Lane 4g + q holds samples 8q to 8q + 7 of chunks 2g and 2g + 1, and modes 4q to 4q + 3 of each. The order
// of a product's inner axis is free, so the tables are stored in the order that makes those runs the operands
// and the results as they lie: nothing moves between lanes.
//
// Each operand is the sum of two BF16 terms, which has 16 bits and FP32's range. One term would be a sixth
// faster, but modes with close poles cancel, and so do the sums that are the parameters' gradients.
#pragma once

#include "ops/modal/tile_row.cuh"

namespace ng {

inline constexpr int kChunk = 32;
inline constexpr int kTerms = 2;

// The sample at row or column `index` of 8x8 block `block`. Reversing both reverses time.
__device__ inline int chunk_sample(int block, int index) { return 8 * (index / 2) + 2 * block + index % 2; }

// Four modes at each of the lane's two chunks.
struct ChunkModes {
  Vector<float, 4> at[2];
};

struct Terms {
  uint32_t words[kTerms];

  __device__ Terms(float low, float high) {
    words[0] = pack_pair<bf16>(low, high);
    words[1] =
        pack_pair<bf16>(low - unpack_element<bf16>(words[0], 0), high - unpack_element<bf16>(words[0], 1));
  }
};

// The chunks' samples as a left operand, in two steps of 16.
struct ChunkSamples {
  Words<4> steps[kTerms][2];

  __device__ explicit ChunkSamples(const Samples<float>& x) {
#pragma unroll
    for (int pair = 0; pair < kModalRun; ++pair) {
      const Terms terms(x[2 * pair], x[2 * pair + 1]);
#pragma unroll
      for (int t = 0; t < kTerms; ++t) block(t, pair / 4, pair % 4) = terms.words[t];
    }
  }

  // Of the even chunks, or of the odd ones.
  __device__ uint32_t& block(int term, int odd, int index) {
    return steps[term][index / 2][2 * (index % 2) + odd];
  }
};

// The chunks' samples as a result.
struct ChunkSums {
  Floats<4> blocks[4] = {};

  __device__ Samples<float> samples() const {
    Samples<float> x;
#pragma unroll
    for (int k = 0; k < 2 * kModalRun; ++k) x[k] = blocks[k % kModalRun / 2][2 * (k / kModalRun) + k % 2];
    return x;
  }
};

// Calls product(i, j) on the pairs of terms that matter.
template <class Product>
__device__ void for_each_term_pair(Product product) {
  product(0, 1);
  product(1, 0);
  product(0, 0);
}

// A value for each of a chunk's samples and 16 modes. ldmatrix reads it transposed or not, and from either
// end.
class ModeTable {
 public:
  __device__ static int own_sample() { return chunk_sample(lane() / 8, lane() % 8); }

  // Each lane gives the values at its own sample.
  __device__ void fill(const Vector<float, kModalSet>& values) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto pair = [&](int q) { return Terms(values[4 * q + 2 * half], values[4 * q + 2 * half + 1]); };
      const Terms a = pair(0), b = pair(1), c = pair(2), d = pair(3);
#pragma unroll
      for (int t = 0; t < kTerms; ++t)
        rows_[t][half][lane()] = {a.words[t], b.words[t], c.words[t], d.words[t]};
    }
  }

  // For each chunk and mode, the sum of x[j] * table[j], or of x[j] * table[31 - j].
  template <bool kReversed>
  __device__ ChunkModes gather(const ChunkSamples& x) const {
    ChunkModes result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Words<4> table[kTerms];
#pragma unroll
      for (int t = 0; t < kTerms; ++t) table[t] = load_blocks<true>(&row<kReversed>(t, half, lane()));
      Floats<4> sums{};
      for_each_term_pair([&](int i, int j) {
        mma<bf16>(sums, x.steps[i][0], table[j][0], table[j][1]);
        mma<bf16>(sums, x.steps[i][1], table[j][2], table[j][3]);
      });
#pragma unroll
      for (int k = 0; k < 4; ++k) result.at[k / 2][2 * half + k % 2] = sums[k];
    }
    return result;
  }

  // Adds to each sample j the sum over the modes of their values times table[j], or table[31 - j].
  template <bool kReversed>
  __device__ void scatter(const ChunkModes& modes, ChunkSums& sums) const {
    Words<4> left[kTerms];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const Terms terms(modes.at[k % 2][k / 2 * 2], modes.at[k % 2][k / 2 * 2 + 1]);
#pragma unroll
      for (int t = 0; t < kTerms; ++t) left[t][k] = terms.words[t];
    }
#pragma unroll
    for (int block = 0; block < 4; block += 2) {
      Words<4> table[kTerms];
#pragma unroll
      for (int t = 0; t < kTerms; ++t)
        table[t] = load_blocks(&row<kReversed>(t, lane() / 8 % 2, 8 * (block + lane() / 16) + lane() % 8));
      for_each_term_pair([&](int i, int j) {
        mma<bf16>(sums.blocks[block], left[i], table[j][0], table[j][1]);
        mma<bf16>(sums.blocks[block + 1], left[i], table[j][2], table[j][3]);
      });
    }
  }

 private:
  template <bool kReversed>
  __device__ const uint4& row(int term, int half, int index) const {
    return rows_[term][half][kReversed ? kChunk - 1 - index : index];
  }

  uint4 rows_[kTerms][2][kChunk];
};

// An 8x8 block of a matrix that depends only on the lag depends only on the distance between its two blocks
// of samples, from -3 to 3.
inline constexpr int kLagBlocks = 7;

// The causal convolution within a chunk.
class ToeplitzTable {
 public:
  __device__ void fill(const float (&filter)[kChunk]) {
#pragma unroll
    for (int b = 0; b < kLagBlocks; ++b) {
      const int lag = chunk_sample(b - 3, lane() / 4) - chunk_sample(0, 2 * (lane() % 4));
      const Terms terms(lag >= 0 ? filter[lag] : 0.0F, lag >= 1 ? filter[lag - 1] : 0.0F);
#pragma unroll
      for (int t = 0; t < kTerms; ++t) words_[t][b][lane()] = terms.words[t];
    }
  }

  template <bool kTransposed>
  __device__ void convolve(const ChunkSamples& x, ChunkSums& sums) const {
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int distance = kTransposed ? lane() / 8 - block : block - lane() / 8;
      Words<4> table[kTerms];
#pragma unroll
      for (int t = 0; t < kTerms; ++t)
        table[t] = load_blocks<kTransposed>(&words_[t][distance + 3][4 * (lane() % 8)]);
      for_each_term_pair([&](int i, int j) {
        mma<bf16>(sums.blocks[block], x.steps[i][0], table[j][0], table[j][1]);
        mma<bf16>(sums.blocks[block], x.steps[i][1], table[j][2], table[j][3]);
      });
    }
  }

 private:
  alignas(16) uint32_t words_[kTerms][kLagBlocks][kWarpSize];
};

// The sums of a[j + lag] * b[j] within chunks, for each lag: the gradient of a ToeplitzTable's filter.
class LagSums {
 public:
  using Scratch = float[kLagBlocks][8][8];

  __device__ void add(ChunkSamples a, ChunkSamples b) {
    // The inner axis is now the chunks.
#pragma unroll
    for (int k = 0; k < 8 * kTerms; ++k) {
      a.block(k / 8, k % 2, k / 2 % 4) = transpose_block(a.block(k / 8, k % 2, k / 2 % 4));
      b.block(k / 8, k % 2, k / 2 % 4) = transpose_block(b.block(k / 8, k % 2, k / 2 % 4));
    }
    for_each_term_pair([&](int i, int j) {
#pragma unroll
      for (int top = 0; top < 4; top += 2) {
        const Words<4> left{a.block(i, 0, top), a.block(i, 0, top + 1), a.block(i, 1, top),
                            a.block(i, 1, top + 1)};
#pragma unroll
        for (int block = 0; block < 4; ++block)
          mma<bf16>(sums_[top - block + 3], left, b.block(j, 0, block), b.block(j, 1, block));
      }
    });
  }

  // Lane i gets the sum at lag i.
  __device__ float total(Scratch& scratch) const {
#pragma unroll
    for (int k = 0; k < 2 * kLagBlocks; ++k) {
      const int b = k / 2;
      scratch[b][lane() / 4][2 * (lane() % 4) + k % 2] =
          (b + 1 < kLagBlocks ? sums_[b][k % 2] : 0.0F) + (b > 0 ? sums_[b - 1][2 + k % 2] : 0.0F);
    }
    __syncwarp();
    float sum = 0;
#pragma unroll
    for (int col = 0; col < 8; ++col) {
      // The sample that lies `lane` after this column's is chunk_sample(distance, row), in up to two ways.
      const int sample = chunk_sample(0, col) + lane();
      const int distance = sample / 2 % 4;
      const int row = 2 * (sample / 8) + sample % 2;
      if (row < 8) sum += scratch[distance + 3][row][col];
      if (row + 2 < 8 && distance > 0) sum += scratch[distance - 1][row + 2][col];
    }
    return sum;
  }

 private:
  Floats<4> sums_[kLagBlocks - 1] = {};  // Each holds two neighbouring distances.
};

}  // namespace ng
