// The gradients of dense attention on Hopper, in five products a tile.
//
// Algorithm: a block owns 128 keys, and one warp streams the queries that see them, of every head in the
//   group, through a ring of stages. Each of two warpgroups takes 64 of the keys: it recomputes their
//   scores, transposed, and keeps the gradients of their keys and values in registers. The gradient of the
//   queries needs both warpgroups' scores. So each computes half of it one tile late, and never waits for the
//   other; they take turns at the exponentials, while the other's products run. Those halves are added to
//   FP32 sums in L2, straight from registers: the products leave shared memory no bandwidth to spare.
//   Two more warps see to it that the sums have been cleared by then.
// Traffic: keys and values are read once. Blocks of one head walk the same queries at about the same time.
// Limits: 16-bit heads of size 64 or 128 with aligned rows, all of them real, and no mask but a window. The
//   queries' gradients are summed in no fixed order. Weights and the gradients of scores are rounded to T.
#include "core/math.h"
#include "ops/attention/sm90_backward_sums.cuh"
#include "ops/attention/sm90_tiles.cuh"

namespace ng::pipelined {

constexpr int kStages = 3;
constexpr int kTeamKeys = 64;

using Stages = Ring<kStages, true>;
using Claims = Ring<8, false>;  // Its slots hold nothing. It says how many steps ahead sums are cleared.

template <int kSize>
struct Shared {
  static constexpr int kQueries = kTileElements / kSize;
  static constexpr int kKeyPanel = kKeys * kWindowBytes;
  static constexpr int kQueryPanel = kQueries * kWindowBytes;

  struct Stage {
    char query[kSize / 64][kQueryPanel];
    char grad_out[kSize / 64][kQueryPanel];
  };

  char key[kSize / 64][kKeyPanel];
  char value[kSize / 64][kKeyPanel];
  Stage stages[kStages];
  char grad_scores[2][kQueries / 64][kKeyPanel];  // Transposed. Steps take the two in turn.
  float statistics[kStages][2 * kQueries];
  Stages ring;
  Claims claims;
  Gate keys_loaded;
  Gate scores_written[2];  // And the sums that they go to are cleared.
  Gate scores_read[2];
};

// A block's keys, and its walk through the tiles of queries, and in each through the heads.
//
// The walks of one lane meet each tile at about the same time, so that L2 serves all but the first. Blocks
// that start together go down from tiles that are equal modulo the length of their walks. Under a causal
// mask, the rest of their section then start one by one and end together, and so go up.
template <int kSize>
struct Walk {
  int sequence;
  int key_head;
  int first_key;
  int steps;
  Tiles tiles;
  int tile;
  int direction;
  int member = 0;  // Of the group.

  // A section begins with the keys that a causal mask shows to the most queries.
  __device__ Walk(const AttentionParams& p, const BackwardParams& own) {
    const int section = blockIdx.x / (own.section * own.key_tiles);
    const int rest = blockIdx.x % (own.section * own.key_tiles);
    const int lanes = min(own.section, own.lanes - section * own.section);
    const int index = section * own.section + rest % lanes;
    sequence = index / static_cast<int>(p.key_heads);
    key_head = index % static_cast<int>(p.key_heads);
    first_key = rest / lanes * kKeys;
    tiles = own.seeing(first_key, Shared<kSize>::kQueries, p.queries.rows, p.keys.rows);
    const int count = tiles.end - tiles.begin;
    steps = count * static_cast<int>(p.group);
    direction = rest < own.first_wave ? -1 : 1;
    tile = direction > 0 ? tiles.begin : tiles.begin + (own.query_tiles - 1 - tiles.begin) % max(count, 1);
  }

  __device__ int head(const AttentionParams& p) const {
    return key_head * static_cast<int>(p.group) + member;
  }
  // Among the tiles of all heads.
  __device__ uint32_t index(const AttentionParams& p, const BackwardParams& own) const {
    return (sequence * static_cast<int>(p.query_heads) + head(p)) * own.query_tiles + tile;
  }
  __device__ void advance(const AttentionParams& p) {
    if (++member < static_cast<int>(p.group)) return;
    member = 0;
    tile = tile + direction < tiles.begin ? tiles.end - 1 : tile + direction;
  }
};

template <class T, int kSize>
__device__ void load_tiles(const BackwardWindows& windows, const AttentionParams& p,
                           const BackwardParams& own, Shared<kSize>& shared) {
  constexpr int kQueries = Shared<kSize>::kQueries;
  Walk<kSize> walk(p, own);
  if (walk.steps == 0) return;
  const auto keys = [&](const HeadsRef& heads) {
    return box_of<T, kKeys>(heads, walk.sequence, walk.key_head, walk.first_key, p.keys.rows);
  };
  const auto queries = [&](const HeadsRef& heads) {
    return box_of<T, kQueries>(heads, walk.sequence, walk.head(p), walk.tile * kQueries, p.queries.rows);
  };
  shared.keys_loaded.arrive_and_expect(sizeof(shared.key) + sizeof(shared.value));
  load_panels(keys(p.key), windows.key, shared.key, shared.keys_loaded);
  load_panels(keys(p.value), windows.value, shared.value, shared.keys_loaded);
  Stages::Place place;
#pragma unroll 1
  for (int step = 0; step < walk.steps; ++step, walk.advance(p), place = place.next()) {
    auto& stage = shared.stages[place.slot];
    Gate& filled = shared.ring.claim(place);
    filled.arrive_and_expect(sizeof(stage) + sizeof(shared.statistics[0]));
    load_panels(queries(p.query), windows.query, stage.query, filled);
    load_panels(queries(p.grad_out), windows.grad_out, stage.grad_out, filled);
    filled.copy(shared.statistics[place.slot], own.statistics + int64_t{walk.index(p, own)} * 2 * kQueries,
                sizeof(shared.statistics[0]));
  }
}

template <int kSize>
__device__ void claim_sums(const AttentionParams& p, const BackwardParams& own, Shared<kSize>& shared) {
  Walk<kSize> walk(p, own);
  Claims::Place place;
#pragma unroll 1
  for (int step = 0; step < walk.steps; ++step, walk.advance(p), place = place.next()) {
    Gate& claimed = shared.claims.claim(place);
    clear_if_first(own, walk.index(p, own));
    if (lane() == 0) claimed.arrive();
  }
}

template <int kSize>
__device__ void await_sums(const AttentionParams& p, const BackwardParams& own, Shared<kSize>& shared) {
  Walk<kSize> walk(p, own);
  Claims::Place place;
#pragma unroll 1
  for (int step = 0; step < walk.steps; ++step, walk.advance(p), place = place.next()) {
    shared.claims.wait_for(place);
    wait_until_cleared(own, walk.index(p, own));
    Gate& written = shared.scores_written[step % 2];
    written.wait(step / 2 % 2 ^ 1);
    shared.claims.release(place);
    if (lane() == 0) written.arrive();
  }
}

// The levels of a thread's queries, and then their deltas. While products run, a read of shared memory takes
// hundreds of cycles, so it stays kAhead vectors ahead of their use.
template <int kQueries>
class StatisticsReader {
 public:
  __device__ void start(const float* of_tile) {
    own_ = of_tile + lane() % 4 * 4;
#pragma unroll
    for (int j = 0; j < kAhead; ++j) read(j);
  }

  // Calls visit(x, block, element, the value for x's column): first for part 0, and then for part 1.
  template <int kPart, class Visit>
  __device__ void apply(Floats<4> (&scores)[kQueries / 8], Visit visit) {
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      const Floats<4> values = ahead_[(kPart * kVectors + j) % kAhead];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        visit(scores[2 * j + i / 4][i % 4], 2 * j + i / 4, i % 4, values[i / 4 * 2 + i % 2]);
      read(kPart * kVectors + j + kAhead);
    }
  }

 private:
  static constexpr int kVectors = kQueries / 16;
  static constexpr int kAhead = 4;

  __device__ void read(int j) {
    if (j < 2 * kVectors) ahead_[j % kAhead] = read_now(own_ + 16 * j);
  }

  const float* own_;
  Floats<4> ahead_[kAhead];
};

// One warp's 16 keys.
template <class T, int kSize>
class Multiplier {
  using S = Shared<kSize>;
  static constexpr int kQueries = S::kQueries;
  using Scores = Floats<4>[kQueries / 8];
  using Rounded = Words<4>[kQueries / 16];
  using Sums = Floats<4>[kSize / 8];

 public:
  __device__ Multiplier(const AttentionParams& p, const BackwardParams& own, S& shared, int warp)
      : p_(p), own_(own), shared_(shared), warp_(warp), walk_(p, own) {}

  __device__ void run(const BackwardWindows& windows) {
    Sums key_sums = {};
    Sums value_sums = {};
    pin_all(key_sums);
    pin_all(value_sums);
    if (walk_.steps > 0) {
      if (team() == 1) pass_turn(team());
      shared_.keys_loaded.wait(0);
      take_step<true>(0, key_sums, value_sums);
#pragma unroll 1
      for (int step = 1; step < walk_.steps; ++step) take_step<false>(step, key_sums, value_sums);
      Floats<4> query_sums[8];
      start_query_sums(walk_.steps - 1, query_sums);
      wait_for_products();
      add_query_sums(query_sums);
    }
    // The other warpgroup is in its last step or past it, so the two stages before that one are free.
    write(key_sums, p_.scale, p_.grad_key, windows.grad_key, place_.slot);
    write(value_sums, 1.0F, p_.grad_value, windows.grad_value, place_.next().slot);
  }

 private:
  __device__ int team() const { return warp_ / 4; }
  __device__ static void arrive(Gate& gate) {
    __syncwarp();
    if (lane() == 0) gate.arrive();
  }

  // Waits for the stage at `place_`, and starts to read its statistics.
  __device__ void enter_stage() {
    shared_.ring.wait_for(place_);
    statistics_.start(shared_.statistics[place_.slot]);
  }

  template <bool kFirst>
  __device__ __forceinline__ void take_step(uint32_t step, Sums& key_sums, Sums& value_sums) {
    const auto& stage = shared_.stages[place_.slot];
    const bool is_last = static_cast<int>(step) + 1 == walk_.steps;
    // The last term is zero. Without it the compiler keeps sixteen descriptors from step to step, and spills.
    uint32_t unknown = step;
    pin(unknown);
    const uint32_t own_rows = team() * kTeamKeys * kWindowBytes + (unknown >> 31 << 10);
    Scores weights;
    Scores gradient;
    if constexpr (kFirst) enter_stage();
    open_products();
    start_dots(weights, shared_.key[0] + own_rows, stage.query);
    start_dots(gradient, shared_.value[0] + own_rows, stage.grad_out);
    wait_for_products<1>();
    pin_all(weights);
    take_turn(team());
    statistics_.template apply<0>(
        weights, [&](float& x, int, int, float level) { x = fast_exp2(fmaf(x, p_.scale * kLog2E, -level)); });
    mask(weights);
    pin_all(weights);
    if (team() == 0 || !is_last) pass_turn(team());
    wait_for_products();
    pin_all(gradient);
    statistics_.template apply<1>(
        gradient, [&](float& x, int n, int i, float delta) { x = weights[n][i] * (x - delta); });
    Rounded rounded_weights;
    Rounded rounded_gradient;
#pragma unroll
    for (int j = 0; j < kQueries / 16; ++j) {
      rounded_weights[j] = round_sixteen<T>(weights + 2 * j);
      rounded_gradient[j] = round_sixteen<T>(gradient + 2 * j);
    }
    share(step, rounded_gradient);

    // What has a long latency follows a product that it can run beside.
    Floats<4> query_sums[8];
    if constexpr (!kFirst) start_query_sums(step - 1, query_sums);
    start_sums(value_sums, rounded_weights, stage.grad_out);
    publish_to_products();  // It also orders the reads of the statistics before the stage is refilled.
    arrive(shared_.scores_written[step % 2]);
    if constexpr (!kFirst) {
      wait_for_products<1>();
      arrive(shared_.scores_read[(step - 1) % 2]);
      add_query_sums(query_sums);
    }
    start_sums(key_sums, rounded_gradient, stage.query);
    tile_before_ = walk_.index(p_, own_);
    walk_.advance(p_);
    const auto used = place_;
    place_ = place_.next();
    if (!is_last) enter_stage();
    wait_for_products();
    pin_all(key_sums);
    pin_all(value_sums);
    shared_.ring.release(used);
  }

  // Queries past the end need none: their level is infinite.
  __device__ void mask(Scores& weights) const {
    const int first_key = walk_.first_key + warp_ * kWarpRows;
    const int ahead = first_key - walk_.tile * kQueries;
    const int keys = static_cast<int>(p_.keys.rows);
    if (ahead + kWarpRows - 1 <= own_.reach.most && ahead - (kQueries - 1) >= own_.reach.least &&
        first_key + kWarpRows <= keys)
      return;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = 8 * lower + lane() / 4;
      // The first of this thread's columns that sees the key, and how many do.
      const int first = ahead + row - own_.reach.most - lane() % 4 * 2;
      const uint32_t count = first_key + row < keys ? own_.reach.most - own_.reach.least + 1 : 0;
#pragma unroll
      for (int i = 0; i < kQueries / 4; ++i) {
        if (static_cast<uint32_t>(i / 2 * 8 + i % 2 - first) >= count)
          weights[i / 2][2 * lower + i % 2] = 0.0F;
      }
    }
  }

  // 64 rows of `of_keys` with every row of `of_queries`.
  __device__ void start_dots(Scores& dots, const void* of_keys, const void* of_queries) const {
    const Panels a(of_keys, S::kKeyPanel);
    const Panels b(of_queries, S::kQueryPanel);
    wgmma<T, kQueries, false>(dots, a.at(0), b.at(0));
#pragma unroll
    for (int i = 1; i < kSize / 16; ++i)
      wgmma<T, kQueries, true>(dots, a.at(i / 4 * S::kKeyPanel + i % 4 * 32),
                               b.at(i / 4 * S::kQueryPanel + i % 4 * 32));
    commit_products();
  }

  __device__ static void start_sums(Sums& sums, const Rounded& factors, const void* of_queries) {
    const Panels b(of_queries, S::kQueryPanel);
    open_products();
#pragma unroll
    for (int j = 0; j < kQueries / 16; ++j) wgmma<T, kSize>(sums, factors[j], b.at(j * kSliceBytes));
    commit_products();
  }

  // Leaves the gradient of the scores for both warpgroups.
  __device__ void share(uint32_t step, const Rounded& gradient) {
    shared_.scores_read[step % 2].wait(step / 2 % 2 ^ 1);
#pragma unroll
    for (int i = 0; i < kQueries / 64; ++i)
      store_panel(shared_.grad_scores[step % 2][i] + warp_ * kSliceBytes,
                  [&](int j) { return gradient[4 * i + j]; });
  }

  // The warpgroup's 64x64: half of the channels, or half of the queries.
  __device__ void start_query_sums(uint32_t step, Floats<4> (&sums)[8]) {
    shared_.scores_written[step % 2].wait(step / 2 % 2);
    const Panels a(shared_.grad_scores[step % 2][kSize == 64 ? team() : 0], S::kKeyPanel);
    const Panels b(shared_.key[kSize == 64 ? 0 : team()], S::kKeyPanel);
    open_products();
    wgmma<T, 64, false, true>(sums, a.at(0), b.at(0));
#pragma unroll
    for (int j = 1; j < kKeys / 16; ++j)
      wgmma<T, 64, true, true>(sums, a.at(j * kSliceBytes), b.at(j * kSliceBytes));
    commit_products();
  }

  __device__ void add_query_sums(Floats<4> (&sums)[8]) {
    pin_all(sums);
    float* total = own_.query_sums + int64_t{tile_before_} * kTileElements + warp_ * kWarpSums;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      asm volatile(
          "red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(total + (j * kWarpSize + lane()) * 4),
          "f"(sums[j][0]), "f"(sums[j][1]), "f"(sums[j][2]), "f"(sums[j][3]));
    }
  }

  __device__ void write(const Sums& sums, float factor, const HeadsRef& to, const Window& window, int stage) {
    char* panels = reinterpret_cast<char*>(&shared_.stages[stage]) + warp_ * (kSize / 64) * kSliceBytes;
    write_rows<T>(
        sums, {factor, factor}, panels,
        {to, window, walk_.sequence, walk_.key_head, walk_.first_key + warp_ * kWarpRows, p_.keys.rows});
  }

  const AttentionParams& p_;
  const BackwardParams& own_;
  S& shared_;
  int warp_;
  Walk<kSize> walk_;
  Stages::Place place_;
  StatisticsReader<kQueries> statistics_;
  uint32_t tile_before_ = 0;
};

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 1)
    differentiate(const __grid_constant__ BackwardWindows windows, const __grid_constant__ AttentionParams p,
                  const __grid_constant__ BackwardParams own) {
  static_assert(sizeof(Shared<kSize>) <= kBackwardSharedBytes);
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  if (threadIdx.x == 0) {
    shared.ring.reset(kWarps);
    shared.claims.reset(1);
    shared.keys_loaded.reset(1);
    for (Gate& gate : shared.scores_written) gate.reset(kWarps + 1);
    for (Gate& gate : shared.scores_read) gate.reset(kWarps);
    publish_to_products();
  }
  __syncthreads();
  wait_for_earlier_kernels();
  take_roles<240>([&](int warp) { Multiplier<T, kSize>(p, own, shared, warp).run(windows); },
                  [&] { load_tiles<T, kSize>(windows, p, own, shared); },
                  [&](int helper) {
                    if (helper == 0) claim_sums(p, own, shared);
                    if (helper == 1) await_sums(p, own, shared);
                  });
}

}  // namespace ng::pipelined
