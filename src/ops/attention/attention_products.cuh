// The two products that attention and its gradients are made of, on tensor cores.
//
// dots() multiplies the block's rows by a tile's, and accumulate() adds a tile's rows in proportion to
// weights, which never leave the registers. Under kWarpgroups both only start, and finish() waits for them.
#pragma once

#include "ops/attention/attention_schedule.cuh"

namespace ng::tiled {

// c[16x8] += a[16x8] * b[8x8], of which the hardware reads 11 significant bits.
__device__ inline void mma_tf32(Floats<4>& c, const Words<4>& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// mma() over 32 bytes of each row, for FP32 too. That takes three TF32 products of the operands' high and low
// parts. Tensor cores truncate their sums, so the running one is kept out of them.
template <class T>
__device__ void multiply_add(Floats<4>& c, const Words<4>& a, uint32_t b0, uint32_t b1) {
  if constexpr (sizeof(T) == 2) {
    mma<T>(c, a, b0, b1);
  } else {
    const auto high = [](uint32_t x) { return (x + 0x1000U) & 0xFFFFE000U; };
    const auto low = [&](uint32_t x) { return bits_of(float_of(x) - float_of(high(x))); };
    const Words<4> high_a{high(a[0]), high(a[1]), high(a[2]), high(a[3])};
    Floats<4> product{};
    mma_tf32(product, {low(a[0]), low(a[1]), low(a[2]), low(a[3])}, high(b0), high(b1));
    mma_tf32(product, high_a, low(b0), low(b1));
    mma_tf32(product, high_a, high(b0), high(b1));
    c += product;
  }
}

// Scores, as the first operand of accumulate().
template <class C>
struct Weights {
  using T = typename C::Element;
  static constexpr int kDepth = 2 * C::kChunk;  // The columns that one instruction takes.
  static constexpr int kSteps = C::kColumns / kDepth;

  Words<4> blocks[C::kStrips][kSteps];

  __device__ explicit Weights(const Scores<C>& scores) {
#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip) {
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          if constexpr (sizeof(T) == 2) {
            const Floats<4>& x = scores.blocks[strip][2 * k + n / 2];
            blocks[strip][k][n] = pack_pair<T>(x[n % 2 * 2], x[n % 2 * 2 + 1]);
          } else {  // This takes the even columns first, and accumulate() reads rows in that order.
            blocks[strip][k][n] = bits_of(scores.blocks[strip][k][n % 2 * 2 + n / 2]);
          }
          if constexpr (C::has(kWarpgroups)) pin(blocks[strip][k][n]);
        }
      }
    }
  }
};

template <class C, int kWidth>
__device__ void pin_all(Fragment<C, kWidth>& fragment) {
  fragment.for_each([](float& x, int, int) { pin(x); });
}

// Waits until these results of products can be read. kPending later products may go on.
template <int kPending = 0, class C, int... kWidths>
__device__ void finish(Fragment<C, kWidths>&... results) {
  if constexpr (C::has(kWarpgroups)) {
    wait_for_products<kPending>();
    (pin_all(results), ...);
  }
}

// Calls both, so that the copies are issued while the tensor cores work.
template <class C, class Products, class Copies>
__device__ void overlap(Products products, Copies copies) {
  if constexpr (!C::has(kWarpgroups)) copies();
  products();
  if constexpr (C::has(kWarpgroups)) copies();
}

// scores = own * other^T
template <class C, int kWidth>
__device__ void dots(Scores<C>& scores, Tile<C, C::kRows, kWidth> own, Tile<C, C::kColumns, kWidth> other) {
  using T = typename C::Element;
  if constexpr (C::has(kWarpgroups)) {
    // The shuffle tells the compiler that a warp's lanes agree, which spares it a loop over their values.
    const int group = C::kWarps == 4 ? 0 : __shfl_sync(kWholeWarp, warp() / 4, 0);
    const Panels a(own.data + group * 4 * kStripRows * kPanelRowBytes, own.kPanelBytes);
    const Panels b(other.data, other.kPanelBytes);
    open_products();
#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip) {
      const int row = strip * C::kWarps * kStripRows;
      wgmma<T, C::kColumns, false>(scores.blocks[strip], a.at(own.offset(row, 0)), b.at(0));
#pragma unroll
      for (int chunk = 2; chunk < own.kChunks; chunk += 2) {
        wgmma<T, C::kColumns, true>(scores.blocks[strip], a.at(own.offset(row, chunk)),
                                    b.at(other.offset(0, chunk)));
      }
    }
    commit_products();
  } else {
    const int own_start = own.offset(C::strip_row(0) + lane() % 16, lane() / 16);
    const int other_start = other.offset(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
    scores = {};
#pragma unroll
    for (int chunk = 0; chunk < own.kChunks; chunk += 2) {
      Words<4> a[C::kStrips];
#pragma unroll
      for (int strip = 0; strip < C::kStrips; ++strip) {
        a[strip] = load_blocks(own.at(own_start, strip * C::kWarps * kStripRows, chunk));
      }
#pragma unroll
      for (int n = 0; n < scores.kBlocks; n += 2) {
        const Words<4> b = load_blocks(other.at(other_start, 8 * n, chunk));
#pragma unroll
        for (int strip = 0; strip < C::kStrips; ++strip) {
          multiply_add<T>(scores.blocks[strip][n], a[strip], b[0], b[1]);
          multiply_add<T>(scores.blocks[strip][n + 1], a[strip], b[2], b[3]);
        }
      }
    }
  }
}

// Completes dots() for heads of `size` elements, of which the tiles held the `width` from `held` on. It reads
// the rest from global memory, for the columns from position `first` on. The order of a dot product's terms
// is free, which lets each lane take 16 neighbouring bytes.
template <class C, bool kTransposed>
__device__ void add_other_slices(Scores<C>& scores, const OwnRows<C, kTransposed>& rows, const HeadsRef& own,
                                 const Columns<C>& columns, const HeadsRef& other, int head, int first,
                                 int size, int held, int width) {
  using T = typename C::Element;
#pragma unroll 1
  for (int start = 0; C::has(kSliced) && start < size; start += kQuad * C::kChunk) {
    if (start >= held && start < held + width) continue;
    const int col = start + quad_lane() * C::kChunk;
    Packed<T, C::kChunk> a[C::kOwnRows];
#pragma unroll
    for (int i = 0; i < C::kOwnRows; ++i) a[i] = rows.row(own, C::own_row(i)).chunk(col, size);
#pragma unroll
    for (int n = 0; n < scores.kBlocks; ++n) {
      const auto b = columns.row(other, head, first + 8 * n + lane() / kQuad).chunk(col, size);
#pragma unroll
      for (int i = 0; i < C::kOwnRows; i += 2) {
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
          multiply_add<T>(scores.blocks[i / 2][n],
                          {a[i].words[k], a[i + 1].words[k], a[i].words[k + 1], a[i + 1].words[k + 1]},
                          b.words[k], b.words[k + 1]);
        }
      }
    }
  }
}

// sums += weights * other
template <class C, int kWidth>
__device__ void accumulate(Fragment<C, kWidth>& sums, const Weights<C>& weights,
                           Tile<C, C::kColumns, kWidth> other) {
  using T = typename C::Element;
  if constexpr (C::has(kWarpgroups)) {
    static_assert(kWidth % 64 == 0);
    constexpr int kPiece = kWidth % 128 == 0 ? 128 : 64;
    const Panels b(other.data, other.kPanelBytes);
    pin_all(sums);
    open_products();
#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip) {
#pragma unroll
      for (int k = 0; k < weights.kSteps; ++k) {
#pragma unroll
        for (int n = 0; n < sums.kBlocks; n += kPiece / 8) {
          wgmma<T, kPiece>(sums.blocks[strip] + n, weights.blocks[strip][k], b.at(other.offset(16 * k, n)));
        }
      }
    }
    commit_products();
  } else {
    const int start = sizeof(T) == 2 ? other.offset(lane() % 16, lane() / 16)
                                     : other.offset(2 * quad_lane(), lane() / 16) + lane() / kQuad % 4 * 4;
#pragma unroll
    for (int k = 0; k < weights.kSteps; ++k) {
#pragma unroll
      for (int n = 0; n < sums.kBlocks; n += 2) {
        Words<4> b;
        if constexpr (sizeof(T) == 2) {
          b = load_blocks<true>(other.at(start, 16 * k, n));
        } else {  // ldmatrix cannot transpose words.
#pragma unroll
          for (int w = 0; w < 4; ++w) {
            b[w] = *reinterpret_cast<const uint32_t*>(other.at(start, 8 * k + w % 2, 2 * (n + w / 2)));
          }
        }
#pragma unroll
        for (int strip = 0; strip < C::kStrips; ++strip) {
          multiply_add<T>(sums.blocks[strip][n], weights.blocks[strip][k], b[0], b[1]);
          multiply_add<T>(sums.blocks[strip][n + 1], weights.blocks[strip][k], b[2], b[3]);
        }
      }
    }
  }
}

}  // namespace ng::tiled
