// A product on Hopper whose kernel also applies an activation, and runs that producer's writer.
//
// Algorithm: the grouped product's, with the ending of ending.cuh. Its crew acts as a writer's, whose
//   producer reads the rounded tile. A gated activation's tile is 128 columns of each half.
// Traffic: the product is never read, and is written only with kStores.
// Limits: one group, 16-bit results, halves that are whole tiles wide, and a sum of at least four stages.
//   The bits are those of the product followed by the writer's own kernel.
#include "ops/activation/activation.cu"
#include "ops/fused_gemm/ending.cuh"

namespace ng::grouped {

static_assert(kCrewThreads == kTileThreads && kTileRows == kTileSize && kHalf == kTileSize);

// An activation that takes x from kCount of a tile's halves.
template <class Activation, class T, int kCount>
struct Fed {
  struct Params {
    const ActivationParams& activation;
    Halves halves;
    int first;
  };
  using Loaded = Activation::Loaded;
  static constexpr int kWidth = Activation::kWidth;
  static constexpr int kHalves = 1;

  const Params& p;
  int64_t col;

  __device__ Loaded fetch(int64_t row) const {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      loaded.runs[i] = p.halves.template run<T>(p.first + i, static_cast<uint32_t>(row) % kTileSize,
                                                static_cast<uint32_t>(col) % kTileSize);
    return loaded;
  }
  __device__ void produce(const Loaded& loaded, int64_t row, Floats<kWidth>* y) const {
    Activation{p.activation, col}.produce(loaded, row, y);
  }
};

// The multiplying warps as a writer's crew. The scale and a maximum stay in registers from tile to tile.
template <class C>
struct MultiplyingCrew {
  float factor = 1.0F;
  mutable float amax = 0.0F;

  __device__ float scale(const WriterParams&) const { return factor; }
  __device__ void sync() const { sync_crew(); }
  __device__ void sync_and_raise(float*, float value) const {
    amax = fmaxf(amax, value);
    sync();
  }
  template <class Tile>
  __device__ Tile& room(int) const {
    static_assert(sizeof(Tile) <= sizeof(Shared<C>::results));
    return *reinterpret_cast<Tile*>(Shared<C>::of_block().results);
  }
};

template <class C, class Activation, class W, class WriterParameters>
struct Writing {
  static constexpr bool kInBlocks = kSame<WriterParameters, BlockParams>;
  using Source = Fed<Activation, typename C::Out, C::kPaired ? 2 : 1>;

  const GroupedGemmParams& p;
  const ActivationParams& activation;
  const WriterParameters& writer;
  MultiplyingCrew<C> crew{};

  __device__ void begin() {
    if constexpr (!kInBlocks) {
      if (!kPresent<typename W::Fp8>) return;
      crew.factor = writer_scale(writer);
      if (blockIdx.x == 0 && threadIdx.x == 0) record_scale(writer, crew.factor);
    }
  }

  __device__ void end() const {
    if constexpr (!kInBlocks) {
      const uint32_t of_warp = __reduce_max_sync(kWholeWarp, bits_of(crew.amax));
      if (W::kAmax && lane() == 0) atomicMax(reinterpret_cast<uint32_t*>(writer.amax), of_warp);
    }
  }

  __device__ void take(const Work& work, const Halves& halves) const {
    __builtin_assume(threadIdx.x < kCrewThreads);
    const auto col = [&](int half) { return C::col_of_half(work.col, half, p.n); };
#pragma unroll 1
    for (int half = 0; half < (C::kPaired ? 1 : 2) && col(half) < p.n; ++half) {
      crew.sync();
      const typename Source::Params inputs{activation, halves, half};
      const TilePlace place{work.row, col(half), work.rows, kTileSize};
      if constexpr (kInBlocks) {
        write_block_tile<Source, typename C::Out, W>(crew, inputs, writer, place);
      } else if (work.rows == kTileSize) {  // Without branches between rows, their work overlaps.
        write_tile<Source, W>(crew, inputs, writer, {work.row, col(half), kTileSize, kTileSize});
      } else {
        write_tile<Source, W>(crew, inputs, writer, place);
      }
    }
  }
};

template <class C, class Activation, class W, class WriterParameters, bool kStores>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    multiply_and_write(const __grid_constant__ HopperParams hopper,
                       const __grid_constant__ GroupedGemmParams p,
                       const __grid_constant__ ActivationParams activation,
                       const __grid_constant__ WriterParameters writer) {
  multiply_for<C, kStores>(Writing<C, Activation, W, WriterParameters>{p, activation, writer}, hopper, p);
}

}  // namespace ng::grouped
