// out = softmax(scores) * value for dense attention on Hopper.
//
// Algorithm: a block stays on its multiprocessor and takes jobs of 128 queries from a counter, the longest
//   first. One thread streams their keys and values through a ring, and each of two warpgroups holds 64 of
//   the queries in registers. A step starts the scores of one tile together with the weighted sums of the
//   tile before, and computes the exponentials while those run. The tile before may be the last job's, so the
//   pipeline never drains, which is what short sequences need.
// Traffic: queries are read once. Keys and values come from L2 for all but the first of a section's jobs.
// Limits: 16-bit heads of size 64 or 128 with aligned rows, all of them real, a positive scale, and no mask
//   but a window. Weights are rounded to T. Results repeat bit for bit.
#include "ops/attention/attention_softmax.cuh"
#include "ops/attention/sm90_forward_params.h"
#include "ops/attention/sm90_tiles.cuh"

namespace ng::pipelined {

static_assert(kForwardQueries == kKeys && kForwardQueries == kWarps * kWarpRows);
constexpr int kPanelBytes = kKeys * kWindowBytes;

struct alignas(16) Job {
  int sequence;
  int head;
  int first_row;
  int last_tile;  // Steps go down from there.
  int steps;      // Zero ends the kernel.

  // A section begins with the queries that a causal mask shows the most keys.
  __device__ static Job at(const AttentionParams& p, const ForwardParams& own, uint32_t index) {
    const uint32_t first_head = index / (own.section * own.query_tiles) * own.section;
    const uint32_t rest = index - first_head * own.query_tiles;
    const uint32_t heads = min(own.section, own.heads - first_head);
    const uint32_t head = first_head + rest % heads;
    const int first_row = (own.query_tiles - 1 - rest / heads) * kForwardQueries;
    const Tiles tiles = own.seen_from(first_row, p.queries.rows, p.keys.rows);
    const auto each = static_cast<uint32_t>(p.query_heads);
    return {static_cast<int>(head / each), static_cast<int>(head % each), first_row, tiles.end - 1,
            tiles.end - tiles.begin};
  }
};

template <int kSize>
struct Shared {
  using Tile = char[kSize / 64][kPanelBytes];
  static constexpr int kJobs = 128 / kSize;  // Whose queries wait to be taken into registers.
  static constexpr int kStages = kForwardSharedBytes / sizeof(Tile) - kJobs - 1;
  using Jobs = Ring<kJobs, true>;
  using Stages = Ring<kStages, false>;

  Tile queries[kJobs];
  Tile tiles[kStages];  // Keys and values in turn.
  char results[kWarps][kSize / 64 * kSliceBytes];
  Job job[kJobs];
  Jobs jobs;
  Stages stages;
};

template <class T, int kSize>
__device__ void load_jobs(const ForwardWindows& windows, const AttentionParams& p, const ForwardParams& own,
                          Shared<kSize>& shared) {
  using S = Shared<kSize>;
  typename S::Jobs::Place job_place;
  typename S::Stages::Place place;
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < own.heads * own.query_tiles; job_place = job_place.next()) {
    const Job job = Job::at(p, own, index);
    Gate& announced = shared.jobs.claim(job_place);
    shared.job[job_place.slot] = job;
    announced.arrive_and_expect(sizeof(typename S::Tile));
    load_panels(box_of<T, kForwardQueries>(p.query, job.sequence, job.head, job.first_row, p.queries.rows),
                windows.query, shared.queries[job_place.slot], announced);
    const int key_head = job.head / static_cast<uint32_t>(p.group);
    int taken = 0;
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step) {
      // Late, since a job that is taken cannot go to a block that finishes sooner.
      if (step + 1 == job.steps) taken = atomicAdd(own.taken, 1);
      const auto load = [&](const HeadsRef& heads, const Window& window) {
        Gate& filled = shared.stages.claim(place);
        filled.arrive_and_expect(sizeof(typename S::Tile));
        load_panels(
            box_of<T, kKeys>(heads, job.sequence, key_head, (job.last_tile - step) * kKeys, p.keys.rows),
            window, shared.tiles[place.slot], filled);
        place = place.next();
      };
      load(p.key, windows.key);
      load(p.value, windows.value);
    }
    index = gridDim.x + taken;
  }
  Gate& announced = shared.jobs.claim(job_place);
  shared.job[job_place.slot].steps = 0;
  announced.arrive();
}

// One warp's 16 queries of each job.
template <class T, int kSize>
class Attender {
  using S = Shared<kSize>;
  using C = tiled::Tiling<T, none, 0, kWarps, 1, kKeys, S::kStages, kSize, kSize, 1>;
  using Softmax = tiled::Softmax<C>;
  using Scores = tiled::Scores<C>;
  // At starting products. With smaller heads the exponentials set the pace, and turns only delay them.
  static constexpr bool kTakeTurns = kSize == 128;

  // What the step before has left to do.
  enum class Owed : uint8_t { kNothing, kSums, kResults };

 public:
  __device__ Attender(const ForwardWindows& windows, const AttentionParams& p, const ForwardParams& own,
                      S& shared, int warp)
      : windows_(windows), p_(p), own_(own), shared_(shared), warp_(warp) {}

  // Every block has a first job.
  __device__ void run() {
    if (kTakeTurns && team() == 1) pass_turn(team());
    take_job();
    Softmax softmax(p_);
    take_step<Owed::kNothing>(softmax);
#pragma unroll 1
    for (;;) {
#pragma unroll 1
      while (job_.steps > 0) take_step<Owed::kSums>(softmax);
      concluded_ = job_;
      if (!take_job()) break;
      take_step<Owed::kResults>(softmax);
    }
    start_sums();
    conclude(softmax);
    wait_for_products();
    write_results();
    if (kTakeTurns && team() == 0) take_turn(team());
  }

 private:
  __device__ int team() const { return warp_ / 4; }

  __device__ bool take_job() {
    shared_.jobs.wait_for(job_place_);
    const Job& job = shared_.job[job_place_.slot];
    // Shuffles tell the compiler that these are uniform.
    const auto uniform = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
    job_ = {job.sequence, job.head, uniform(job.first_row) + warp_ * kWarpRows, uniform(job.last_tile),
            uniform(job.steps)};
    if (job_.steps == 0) return false;
#pragma unroll
    for (int j = 0; j < kSize / 16; ++j) {
      char* rows = shared_.queries[job_place_.slot][j / 4] + warp_ * kSliceBytes;
      queries_[j] = load_blocks(chunk_at(rows, lane() % 16, j % 4 * 2 + lane() / 16));
    }
    shared_.jobs.release(job_place_);
    job_place_ = job_place_.next();
    return true;
  }

  template <Owed kOwed>
  __device__ __forceinline__ void take_step(Softmax& softmax) {
    const auto keys = kOwed == Owed::kNothing ? values_ : values_.next();
    Scores scores;
    shared_.stages.wait_for(keys);
    if (kTakeTurns) take_turn(team());
    start_dots(scores, shared_.tiles[keys.slot]);
    if constexpr (kOwed != Owed::kNothing) start_sums();
    if (kTakeTurns) pass_turn(team());
    if constexpr (kOwed == Owed::kResults) conclude(softmax);
    wait_for_products<kOwed == Owed::kNothing ? 0 : 1>();
    pin_all(scores.blocks[0]);
    shared_.stages.release(keys);
    mask(scores);
    Floats<2> decay;
    const bool decays = softmax.follow(scores, [&](const Floats<2>& factors) { decay = factors; });
    softmax.weigh(scores);
    pin_all(scores.blocks[0]);
    // This loop also keeps the compiler from waiting for the sums before it has done the exponentials.
    shared_.stages.wait_for(keys.next());

    if constexpr (kOwed != Owed::kNothing) {
      wait_for_products();
      pin_all(sums_.blocks[0]);
      shared_.stages.release(values_);
    }
    if constexpr (kOwed == Owed::kResults) write_results();
    if constexpr (kOwed != Owed::kSums) {
      sums_ = {};
    } else if (decays) {
      sums_.for_each([&](float& x, int i, int) { x *= decay[i]; });
    }
    pin_all(sums_.blocks[0]);
#pragma unroll
    for (int j = 0; j < kKeys / 16; ++j) weights_[j] = round_sixteen<T>(scores.blocks[0] + 2 * j);
    values_ = keys.next();
    --job_.last_tile;
    --job_.steps;
  }

  __device__ void start_dots(Scores& scores, const void* keys) const {
    const Panels b(keys, kPanelBytes);
    open_products();
    wgmma_dots<T, kKeys, false>(scores.blocks[0], queries_[0], b.at(0));
#pragma unroll
    for (int j = 1; j < kSize / 16; ++j)
      wgmma_dots<T, kKeys, true>(scores.blocks[0], queries_[j], b.at(j / 4 * kPanelBytes + j % 4 * 32));
    commit_products();
  }

  __device__ void start_sums() {
    const Panels b(shared_.tiles[values_.slot], kPanelBytes);
    open_products();
#pragma unroll
    for (int j = 0; j < kKeys / 16; ++j) wgmma<T, kSize>(sums_.blocks[0], weights_[j], b.at(j * kSliceBytes));
    commit_products();
  }

  // A bit for each of a thread's columns that comes before `column`.
  __device__ static uint32_t columns_before(int column) {
    const int steps = min(max(column - tiled::own_column(0), 0), kKeys);
    return ~__funnelshift_lc(0, ~0U, steps / 8 * 2 + min(steps % 8, 2));
  }

  __device__ void mask(Scores& scores) const {
    const int first_key = job_.last_tile * kKeys;
    const int ahead = job_.first_row - first_key;
    const int real = static_cast<int>(p_.keys.rows) - first_key;
    const auto [least, most] = own_.reach;
    if (ahead + kWarpRows - 1 + least <= 0 && min(ahead + most + 1, real) >= kKeys) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int position = ahead + 8 * i + lane() / tiled::kQuad;
      const uint32_t seen =
          columns_before(min(position + most + 1, real)) & ~columns_before(position + least);
#pragma unroll
      for (int j = 0; j < Scores::kOwnColumns; ++j)
        scores(i, j) = (seen & 1U << j) != 0 ? scores(i, j) : -infinity();
    }
  }

  __device__ void conclude(Softmax& softmax) {
    const tiled::RowTotals totals[2] = {softmax.totals(0), softmax.totals(1)};
    softmax.restart();
    // A quad's even lanes conclude its upper row, and its odd lanes the lower.
    const int row = concluded_.first_row + lane() % 2 * 8 + lane() / tiled::kQuad;
    const float factor = tiled::conclude(p_, concluded_.sequence, concluded_.head, row,
                                         lane() % 2 == 0 ? totals[0] : totals[1],
                                         tiled::quad_lane() < 2 && row < p_.queries.rows);
#pragma unroll
    for (int i = 0; i < 2; ++i) factors_[i] = __shfl_sync(kWholeWarp, factor, i, 2);
  }

  __device__ void write_results() {
    pin_all(sums_.blocks[0]);
    if (lane() == 0) wait_for_stores();
    __syncwarp();
    write_rows<T>(
        sums_.blocks[0], factors_, shared_.results[warp_],
        {p_.out, windows_.out, concluded_.sequence, concluded_.head, concluded_.first_row, p_.queries.rows});
  }

  const ForwardWindows& windows_;
  const AttentionParams& p_;
  const ForwardParams& own_;
  S& shared_;
  int warp_;
  typename S::Jobs::Place job_place_;
  typename S::Stages::Place values_;  // Those that `weights_` are for.
  Job job_;                           // With this warp's first row, and the steps that remain.
  Job concluded_;
  Floats<2> factors_;  // They turn its sums into results.
  Words<4> queries_[kSize / 16];
  Words<4> weights_[kKeys / 16];
  tiled::Fragment<C, kSize> sums_;
};

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 1)
    attend(const __grid_constant__ ForwardWindows windows, const __grid_constant__ AttentionParams p,
           const __grid_constant__ ForwardParams own) {
  static_assert(sizeof(Shared<kSize>) <= kForwardSharedBytes);
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  if (threadIdx.x == 0) {
    shared.jobs.reset(kWarps);
    shared.stages.reset(kWarps);
    publish_to_products();
  }
  __syncthreads();
  wait_for_earlier_kernels();
  take_roles<232>([&](int warp) { Attender<T, kSize>(windows, p, own, shared, warp).run(); },
                  [&] { load_jobs<T, kSize>(windows, p, own, shared); });
}

}  // namespace ng::pipelined
