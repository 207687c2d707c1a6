// A product on Hopper whose kernel also applies an activation, and runs that producer's writer.
//
// Algorithm: the grouped product's, with another ending. Its eight multiplying warps round a tile's sums into
//   shared memory, and then act as a writer's crew, whose producer reads them there. The tile's last two
//   stages lend the memory, so the ring keeps its depth, and the other two already fill for the next tile. A
//   gated activation's tile is 128 columns of each half.
// Traffic: the product is never read, and is written only with kStores.
// Limits: one group, 16-bit results, halves that are whole tiles wide, and a sum of at least four stages.
//   The bits are those of the product followed by the writer's own kernel.
#include "ops/activation/activation.cu"
#include "ops/grouped/grouped_gemm_multiplier.cuh"

namespace ng::grouped {

static_assert(kMultiplyingWarps * kWarpSize == kTileThreads && kTileRows == kTileSize && kHalf == kTileSize);

// The multiplying warps. A maximum waits in a register for the kernel's end.
struct MultiplyingCrew {
  char* memory;
  float& amax;

  __device__ void sync() const { asm volatile("bar.sync 1, %0;" ::"n"(kTileThreads) : "memory"); }
  __device__ void sync_and_raise(float*, float value) const {
    amax = fmaxf(amax, value);
    sync();
  }
  template <class Tile>
  __device__ Tile& room(int) const {
    static_assert(sizeof(Tile) <= kMultiplyingWarps * 2 * kOutBox * kWindowBytes);
    return *reinterpret_cast<Tile*>(memory);
  }
};

// 128x128 rounded sums, as two panels.
struct ResultTile {
  char* data;

  __device__ char* panel(int index) const { return data + index * kTileRows * kWindowBytes; }
  template <class T>
  __device__ Packed<T, 8> run(uint32_t row, uint32_t col) const {
    return load<T, 8>(chunk_at(panel(col / 64), row, col / 8 % 8), 0);
  }
};

// An activation that takes x from result tiles.
template <class Activation, class T, int kTiles>
struct Fed {
  struct Params {
    const ActivationParams& activation;
    ResultTile tiles[2];
  };
  using Loaded = Activation::Loaded;
  static constexpr int kWidth = Activation::kWidth;
  static constexpr int kHalves = 1;

  const Params& p;
  int64_t col;

  __device__ Loaded fetch(int64_t row) const {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      loaded.runs[i] = p.tiles[i].template run<T>(static_cast<uint32_t>(row) % kTileSize,
                                                  static_cast<uint32_t>(col) % kTileSize);
    return loaded;
  }
  __device__ void produce(const Loaded& loaded, int64_t row, Floats<kWidth>* y) const {
    Activation{p.activation, col}.produce(loaded, row, y);
  }
};

template <class C, class Activation, class W, class WriterParameters, bool kStores>
struct WrittenResults {
  static constexpr int kHeldStages = 2;
  static constexpr bool kInBlocks = kSame<WriterParameters, BlockParams>;
  using Source = Fed<Activation, typename C::Out, C::kPaired ? 2 : 1>;

  const GroupedGemmParams& p;
  const Window& window;
  Shared<C>& shared;
  const ActivationParams& activation;
  const WriterParameters& writer;
  float amax = 0.0F;

  __device__ void begin() const {
    if constexpr (!kInBlocks) {
      if (kPresent<typename W::Fp8> && blockIdx.x == 0 && threadIdx.x == 0)
        record_scale(writer, writer_scale(writer));
    }
  }

  __device__ void end() const {
    if constexpr (!kInBlocks) {
      const uint32_t of_warp = __reduce_max_sync(kWholeWarp, bits_of(amax));
      if (W::kAmax && lane() == 0) atomicMax(reinterpret_cast<uint32_t*>(writer.amax), of_warp);
    }
  }

  __device__ void take(const Work& announced, const Floats<4>* sums, int warp, Turn next) {
    const Work work = announced;
    const auto tile = [&](int half) {
      return ResultTile{shared.stages[Turn{next.count - 2 + half}.stage()].b};
    };
    const auto col = [&](int half) { return C::col_of_half(work.col, half, p.n); };
    const MultiplyingCrew crew{shared.results[0][0], amax};
    crew.sync();  // The other warpgroup has read the stages.
#pragma unroll
    for (int half = 0; half < 2; ++half) put(work, sums + half * kHalf / 8, warp, col(half), tile(half));
#pragma unroll 1
    for (int half = 0; half < (C::kPaired ? 1 : 2) && col(half) < p.n; ++half) {
      crew.sync();
      const typename Source::Params inputs{activation, {tile(half), tile(1)}};
      const TilePlace place{work.row, col(half), work.rows, kTileSize};
      if constexpr (kInBlocks) {
        write_block_tile<Source, typename C::Out, W>(crew, inputs, writer, place);
      } else {
        write_tile<Source, W>(crew, inputs, writer, place);
      }
    }
    if (kStores && lane() == 0) wait_for_stores();
    publish_to_products();  // The copy engine writes the stages next.
    __syncwarp();
  }

 private:
  // Rounds this warp's rows of one half into `tile`, and starts to store them.
  __device__ void put(const Work& work, const Floats<4>* sums, int warp, int col, ResultTile tile) const {
    const auto rows_of = [&](int panel) { return tile.panel(panel) + warp * kOutBox * kWindowBytes; };
#pragma unroll
    for (int n = 0; n < 2; ++n)
      fill_panel<C>(p, rows_of(n), sums + n * kPanelCols<C> / 8, work.factor, 0, col + n * kPanelCols<C>);
    if constexpr (kStores) {
      publish_to_products();
      __syncwarp();
      const int rows = work.rows - warp * kOutBox;
      if (lane() == 0 && rows > 0 && col < p.n) {
        const Box<kOutBox> box(work.out + warp * kOutBox * p.out_stride, p.out_stride, rows);
#pragma unroll
        for (int n = 0; n < 2; ++n) box.store(window, col + n * kPanelCols<C>, rows_of(n), false);
        commit_stores();
      }
      __syncwarp();
    }
  }
};

template <class C, class Activation, class W, class WriterParameters, bool kStores>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    multiply_and_write(const __grid_constant__ HopperParams hopper,
                       const __grid_constant__ GroupedGemmParams p,
                       const __grid_constant__ ActivationParams activation,
                       const __grid_constant__ WriterParameters writer) {
  Shared<C>& shared = Shared<C>::of_block();
  take_roles<C>(
      hopper, p, none{}, shared,
      WrittenResults<C, Activation, W, WriterParameters, kStores>{p, hopper.out, shared, activation, writer});
}

}  // namespace ng::grouped
