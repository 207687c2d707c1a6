// Lays out the tiles that FP8 attention streams, and measures what backward needs of their rows.
//
// Algorithm: a block takes 128 rows of one head through shared memory. ldmatrix transposes pairs of bytes,
//   and a byte permutation separates them, which leaves columns in the order of place_in_run().
// Traffic: the codes are read once and written once for each orientation. With the queries, `out` is read.
// Limits: rows are whole vectors of 16 bytes. The only atomic is a maximum.
#include "ops/fp8_attention/sm90_tiles.cuh"

namespace ng::fp8 {

inline constexpr int kLayingWarps = kLayingThreads / kWarpSize;
static_assert(kLaidRows == 16 * kLayingWarps);

// These two write a matrix at `offset` in each of the block's tiles.
template <class C, int kWidth>
__device__ void write_rows(Matrix<kWidth> rows, uint8_t* tiles, int offset) {
  constexpr int kBytes = C::kColumns * kWidth;
#pragma unroll
  for (int first = 0; first < kLaidRows * kWidth; first += 16 * kLayingThreads) {
    const int at = first + 16 * threadIdx.x;
    store(tiles, at / kBytes * C::kColumns * C::kTileWidth + offset + at % kBytes,
          load<uint8_t, 16>(rows.data, at));
  }
}

template <class C, int kWidth>
__device__ void write_transpose(Matrix<kWidth> rows, uint8_t* tiles, int offset) {
  const int first = 16 * warp();
  uint8_t* transpose = tiles + first / C::kColumns * C::kColumns * C::kTileWidth + offset;
  const bool odd = lane() % 2 != 0;
#pragma unroll
  for (int chunk = 0; chunk < rows.kChunks; chunk += 2) {
    const Words<4> pairs =
        load_blocks<true>(rows.data + rows.offset(first + lane() % 16, chunk + lane() / 16));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // A lane has four bytes of two rows. After a trade with its neighbour it has eight of one.
      const uint32_t own = __byte_perm(pairs[2 * half], pairs[2 * half + 1], odd ? 0x7531 : 0x6420);
      const uint32_t other = __byte_perm(pairs[2 * half], pairs[2 * half + 1], odd ? 0x6420 : 0x7531);
      const uint32_t got = __shfl_xor_sync(kWholeWarp, other, 1);
      const int row = transposed_row(16 * (chunk + half) + lane() / kQuad * 2 + odd);
      store(transpose, Matrix<C::kColumns>::offset(row, first % C::kColumns / 16) + quad_lane() / 2 * 8,
            Packed<uint8_t, 8>{odd ? got : own, odd ? own : got});
    }
  }
}

template <class C>
__global__ void __launch_bounds__(kLayingThreads)
    lay_out_tiles(const __grid_constant__ AttentionParams p, const __grid_constant__ Params f) {
  __shared__ alignas(1024) char memory[kLaidRows * (C::kKeyWidth + C::kValueWidth)];
  const Matrix<C::kKeyWidth> firsts{memory};
  const Matrix<C::kValueWidth> seconds{memory + kLaidRows * C::kKeyWidth};
  if (blockIdx.x == 0 && threadIdx.x == 0) *f.jobs_taken = 0;

  const Side& side = C::kTransposed ? p.queries : p.keys;
  const auto heads = static_cast<uint32_t>(C::kTransposed ? p.query_heads : p.key_heads);
  const int head = blockIdx.x % heads;
  const uint32_t part = blockIdx.x / heads;
  const int64_t padded_row = int64_t{part} * kLaidRows;
  const int sequence = side.packed
                           ? find_sequence(p, padded_row, [&](int n) { return padded_origin(side, n); })
                           : part / static_cast<uint32_t>(ceil_div(side.rows, kLaidRows));
  const Span span = side.span(sequence);
  const int64_t position = padded_row - padded_origin(side, sequence);
  if (position < 0 || position >= span.length) return;
  const int first = span.first + static_cast<int>(position);
  const int count = span.length - static_cast<int>(position);

  firsts.template fill<kLaidRows, kLayingThreads>(C::kTransposed ? p.query : p.key, sequence, head, first,
                                                  count, p.key_size);
  seconds.template fill<kLaidRows, kLayingThreads>(C::kTransposed ? p.grad_out : p.value, sequence, head,
                                                   first, count, p.value_size);
  commit_copies();

  // Two lanes measure a row, and take its chunks in turn.
  constexpr int kOwnChunks = seconds.kChunks / 2;
  const int row = 16 * warp() + lane() % 16;
  const auto chunk = [](int n) { return 2 * n + lane() / 16; };
  Packed<typename C::Wide, 16> outs[kOwnChunks] = {};
  float level = infinity();
  if (C::kTransposed && row < count) {
    level = fmaf(p.log_sum_exp[p.row_of(sequence, head, first + row)], kLog2E, -kWeightBits);
#pragma unroll
    for (int n = 0; n < kOwnChunks; ++n) {
      if (16 * chunk(n) >= p.value_size) break;
      outs[n] = load<typename C::Wide, 16>(p.out.first.data,
                                           p.out.offset(sequence, head, first + row) + 16 * chunk(n));
    }
  }
  wait_for_copies();
  __syncthreads();

  uint8_t* tiles = f.tiles + (head * f.padded_columns + padded_row) * C::kTileWidth;
  write_rows<C>(firsts, tiles, 0);
  if constexpr (C::kGoal != Goal::kQueries) write_transpose<C>(seconds, tiles, C::kSecondTranspose);
  if constexpr (C::kBackward) {
    write_rows<C>(seconds, tiles, C::kSecond);
    write_transpose<C>(firsts, tiles, C::kFirstTranspose);

    float norm = 0;
    float delta = 0;
#pragma unroll
    for (int n = 0; n < kOwnChunks; ++n) {
      const Floats<16> codes =
          unpack(load<typename C::Grad, 16>(seconds.data, seconds.offset(row, chunk(n))));
      const Floats<16> out = unpack(outs[n]);
#pragma unroll
      for (int k = 0; k < 16; ++k) {
        norm = fmaf(codes[k], codes[k], norm);
        delta = fmaf(codes[k], out[k], delta);
      }
    }
    norm += __shfl_xor_sync(kWholeWarp, norm, 16);
    Norms& norms =
        f.norms[sequence * p.key_heads + (C::kTransposed ? head / static_cast<int>(p.group) : head)];
    raise_amax<kLayingThreads>(C::kTransposed ? &norms.grad_out : &norms.value, fmaxf(norm, 0.0F));
    if constexpr (C::kTransposed) {
      delta += __shfl_xor_sync(kWholeWarp, delta, 16);
      if (f.out_scale_inv != nullptr) delta *= *f.out_scale_inv;
      Statistics& statistics = f.statistics[(head * f.padded_queries + padded_row + row) / 16];
      if (lane() < 16) {
        statistics.levels[place_in_run(row)] = level > -infinity() ? level : infinity();
      } else {
        statistics.deltas[place_in_run(row)] = delta / *f.value_scale_inv;
      }
    }
  }
}

}  // namespace ng::fp8
