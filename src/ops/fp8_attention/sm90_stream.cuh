// How a block of FP8 attention works through its jobs. There is one block on each multiprocessor.
//
// One thread takes jobs from a counter, longest first, and has the copy engine fill a ring with their tiles.
// The warpgroups share those tiles but never wait for each other, so one's softmax runs beside another's
// products. Which block takes a job changes no result.
#pragma once

#include "ops/fp8_attention/sm90_tiles.cuh"
#include "runtime/cuda/ring.cuh"

namespace ng::fp8 {

using tiled::Range;

// A warpgroup's rows.
struct Share {
  int head;
  int position;  // Of the first.
  int count;     // How many are real, or more than all.
  Range tiles;   // Those that any of them sees.
  Range clear;   // The columns that all of them see.
};

template <class C>
struct Job {
  int sequence;  // Negative after the last job.
  int first_row;
  int length;  // Of the columns.
  int low;     // As in tiled::Band.
  int high;
  Range tiles;
  float gain;  // In backward, a power of two that takes the scores' gradients into the range of E5M2.
  Share shares[C::kGroups];
};

template <class C>
struct Shared {
  static constexpr int kJobs = 4;
  using TileRing = Ring<C::kStages, C::kTransposed>;
  using JobRing = Ring<kJobs, true>;

  char tiles[C::kStages][C::kColumns * C::kTileWidth];
  char own[C::kGroups][C::kOwnBytes];
  Statistics statistics[C::kStages][C::kColumns / 16];
  Job<C> jobs[kJobs];
  TileRing tile_ring;
  JobRing job_ring;

  __device__ static Shared& get() {
    static_assert(sizeof(Shared) <= C::kSharedBytes);
    return *reinterpret_cast<Shared*>(tiled::shared_memory());
  }
};

// Calls visit(first column, head in the group) for each of a job's tiles. Under a causal mask all jobs begin
// with the same ones, which keeps those in the L2 cache.
template <class C, class Visit>
__device__ void for_tiles(const AttentionParams& p, Range tiles, Visit visit) {
  if constexpr (C::kTransposed) {
    int head = 0;
#pragma unroll 1
    for (int tile = tiles.end - 1; tile >= tiles.begin;) {
      visit(tile * C::kColumns, head);
      if (++head == static_cast<int>(p.group)) head = 0, --tile;
    }
  } else {
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) visit(tile * C::kColumns, 0);
  }
}

// The thread that feeds the others.
template <class C>
class Fetcher {
 public:
  __device__ Fetcher(const AttentionParams& p, const Params& f) : p_(p), f_(f) {}

  __device__ void run() {
    const uint32_t jobs = f_.lanes * f_.slots;
    for (uint32_t index = blockIdx.x; index < jobs; index = gridDim.x + atomicAdd(f_.jobs_taken, 1))
      take(index);
    Gate& gate = shared_.job_ring.claim(job_);
    shared_.jobs[job_.slot].sequence = -1;
    gate.arrive();
  }

 private:
  __device__ void take(uint32_t index) {
    const int first_lane = index / (f_.section * f_.slots) * f_.section;
    const uint32_t in_section = index - first_lane * f_.slots;
    const uint32_t width = min(f_.section, f_.lanes - first_lane);
    const uint32_t own_lane = first_lane + in_section % width;
    const int key_head = own_lane % static_cast<uint32_t>(p_.key_heads);
    int sequence = own_lane / static_cast<uint32_t>(p_.key_heads);
    int slot = in_section / width;
    if (const Side& side = C::kTransposed ? p_.keys : p_.queries; side.packed) {
      const auto first_slot = [&](int n) {
        return n * f_.spare_slots + side.span(n).first * f_.fold.value / (kOwnedRows * C::kGroups);
      };
      sequence = find_sequence(p_, slot, first_slot);
      slot -= first_slot(sequence);
    }
    const tiled::Band band(p_, sequence, C::kTransposed);
    const int shares = (band.rows.length + kOwnedRows - 1) / kOwnedRows * f_.fold.value;
    if (slot < 0 || slot * C::kGroups >= shares) return;

    Gate& gate = shared_.job_ring.claim(job_);
    Job<C>& job = shared_.jobs[job_.slot];
    job.sequence = sequence;
    job.first_row = band.rows.first;
    job.length = band.columns.length;
    job.low = band.low;
    job.high = band.high;
    if constexpr (C::kBackward) job.gain = gain(f_.norms[sequence * p_.key_heads + key_head]);
    Range tiles{band.columns.length, 0};
#pragma unroll 1
    for (int group = 0; group < C::kGroups; ++group) {
      Share& share = job.shares[group];
      share = {};
      // Under a causal mask, the last queries and the first keys have the most work.
      const int rank = slot * C::kGroups + group;
      if (rank >= shares) continue;
      const int unit = C::kTransposed ? rank : shares - 1 - rank;
      const int first = f_.fold.quotient(unit) * kOwnedRows;
      const int last = min(first + kOwnedRows, band.rows.length) - 1;
      const Range seen = band.seen_by(first, last);
      share = {key_head * f_.fold.value + f_.fold.remainder(unit),
               first,
               band.rows.length - first,
               {},
               band.seen_by(last, first)};
      if (seen.size() == 0) continue;
      share.tiles = {seen.begin / C::kColumns, (seen.end + C::kColumns - 1) / C::kColumns};
      tiles = {min(tiles.begin, share.tiles.begin), max(tiles.end, share.tiles.end)};
    }
    job.tiles = tiles;
    for (Share& share : job.shares) {
      if (share.tiles.size() == 0) share.tiles = {tiles.begin, tiles.begin};
    }
    gate.arrive();
    job_ = job_.next();
    fetch(sequence, key_head, tiles);
  }

  // A score's gradient is its weight, whose code is at most 2^8, times a difference of two dot products. The
  // product of the norms bounds each of those, so with this gain no code passes 2^15.
  __device__ static float gain(Norms norms) {
    const float most = 64 * rsqrtf(norms.value * norms.grad_out);
    return most > 0 && most <= kFloatMax ? float_of(bits_of(most) & kInfinityBits) : 1.0F;
  }

  __device__ void fetch(int sequence, int key_head, Range tiles) {
    constexpr uint32_t kBytes = sizeof(shared_.tiles[0]);
    constexpr uint32_t kStatisticsBytes = C::kTransposed ? sizeof(shared_.statistics[0]) : 0;
    const int64_t origin = key_head * (C::kTransposed ? p_.group : 1) * f_.padded_columns +
                           padded_origin(C::kTransposed ? p_.queries : p_.keys, sequence);
    for_tiles<C>(p_, tiles, [&](int first, int head) {
      const int64_t column = origin + head * f_.padded_columns + first;
      Gate& gate = shared_.tile_ring.claim(tile_);
      gate.arrive_and_expect(kBytes + kStatisticsBytes);
      gate.copy(shared_.tiles[tile_.slot], f_.tiles + column * C::kTileWidth, kBytes);
      if (C::kTransposed)
        gate.copy(shared_.statistics[tile_.slot], f_.statistics + column / 16, kStatisticsBytes);
      tile_ = tile_.next();
    });
  }

  const AttentionParams& p_;
  const Params& f_;
  Shared<C>& shared_ = Shared<C>::get();
  typename Shared<C>::JobRing::Place job_;
  typename Shared<C>::TileRing::Place tile_;
};

// Tells the compiler that a warp's lanes agree, so that it keeps the value and its uses off their registers.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// A streamed tile, for a warpgroup.
struct Step {
  char* tile;
  char* previous;  // For kLags, the tile before. For the first, it is that one.
  const Statistics* statistics;
  int first;  // Column.
  bool is_edge;
};

// A warpgroup that multiplies. For each job, all its threads call stream() once.
template <class C>
class Worker {
  using JobPlace = typename Shared<C>::JobRing::Place;

 public:
  __device__ Worker(const AttentionParams& p, int group) : p_(p), group_(group) {}

  template <class Body>
  __device__ void for_jobs(Body body) {
    prepare(job_);
#pragma unroll 1
    while (uniform(job().sequence) >= 0) {
      body();
      shared_.job_ring.release(job_);
      job_ = job_.next();
    }
  }

  __device__ const Job<C>& job() const { return shared_.jobs[job_.slot]; }
  __device__ const Share& share() const { return job().shares[group_]; }
  __device__ Matrix<C::kKeyWidth> firsts() const { return {shared_.own[group_]}; }
  __device__ Matrix<C::kValueWidth> seconds() const {
    return {shared_.own[group_] + kOwnedRows * C::kKeyWidth};
  }

  // Of the thread's row `i` of a Fragment.
  __device__ bool is_real(int i) const { return own_row(i) < share().count; }
  __device__ int row(int i) const { return job().first_row + share().position + own_row(i); }
  __device__ int64_t offset(const HeadsRef& tensor, int i) const {
    return tensor.offset(job().sequence, share().head, row(i));
  }

  // Calls use(step) for each tile that the rows see. With kLags it may read the previous one too,
  // and drain(tile) follows the last. The next job's rows then arrive while this one's results are written.
  template <class Use, class Drain = none>
  __device__ void stream(Use use, Drain drain = {}) {
    const auto read = [](const Range& range) { return Range{uniform(range.begin), uniform(range.end)}; };
    const Range own = read(share().tiles);
    const Range clear = read(share().clear);
    auto& ring = shared_.tile_ring;
    const auto skip = [&](bool lower) {
      const Range all = read(job().tiles);
      for_tiles<C>(p_, lower ? Range{all.begin, own.begin} : Range{own.end, all.end}, [&](int, int) {
        ring.wait_for(tile_);
        ring.release(tile_);
        tile_ = tile_.next();
      });
    };

    skip(!C::kTransposed);
    wait_for_copies();
    publish_to_products();
    meet();
    auto previous = tile_;
    for_tiles<C>(p_, own, [&](int first, int) {
      ring.wait_for(tile_);
      use(Step{shared_.tiles[tile_.slot], shared_.tiles[previous.slot], shared_.statistics[tile_.slot], first,
               first < clear.begin || first + C::kColumns > clear.end});
      // The loads of the statistics come before the copy engine's next write.
      if (C::kTransposed) publish_to_products();
      if (!C::kLags || previous.slot != tile_.slot) ring.release(C::kLags ? previous : tile_);
      previous = tile_;
      tile_ = tile_.next();
    });
    if constexpr (C::kLags) {
      if (own.size() > 0) {
        drain(shared_.tiles[previous.slot]);
        ring.release(previous);
      }
    }
    skip(C::kTransposed);
    meet();
    prepare(job_.next());
  }

  // Sets the scores of the columns that a row does not see to -inf.
  __device__ void mask(Fragment<C, C::kColumns>& scores, const Step& step) const {
    if (!step.is_edge) return;
    const int origin = step.first + tiled::own_column(0);
#pragma unroll
    for (int i = 0; i < C::kOwnRows; ++i) {
      const int position = share().position + own_row(i);
      const int low = position + job().low - origin;
      const int high = min(job().high, job().length - 1 - position) + position - origin;
#pragma unroll
      for (int j = 0; j < scores.kOwnColumns; ++j) {
        if (column_step(j) < low || column_step(j) > high) scores(i, j) = -infinity();
      }
    }
  }

 private:
  __device__ void meet() const {
    asm volatile("bar.sync %0, %1;" ::"r"(group_ + 1), "n"(kGroupThreads) : "memory");
  }

  __device__ void prepare(JobPlace place) {
    shared_.job_ring.wait_for(place);
    const Job<C>& next = shared_.jobs[place.slot];
    if (next.sequence < 0) return;
    const Share& own = next.shares[group_];
    const auto fill = [&](auto matrix, const HeadsRef& tensor, int64_t size) {
      matrix.template fill<kOwnedRows, kGroupThreads>(tensor, next.sequence, own.head,
                                                      next.first_row + own.position, own.count, size);
    };
    fill(firsts(), C::kTransposed ? p_.key : p_.query, p_.key_size);
    if constexpr (C::kBackward) fill(seconds(), C::kTransposed ? p_.value : p_.grad_out, p_.value_size);
    commit_copies();
  }

  const AttentionParams& p_;
  int group_;
  Shared<C>& shared_ = Shared<C>::get();
  JobPlace job_;
  typename Shared<C>::TileRing::Place tile_;
};

// A kernel's whole body. The warpgroups that multiply call work(worker), with the registers of the last.
template <class C, class Work>
__device__ void run_block(const AttentionParams& p, const Params& f, Work work) {
  static_assert(C::kGroups == 2 || C::kGroups == 3);
  if (threadIdx.x == 0) {
    Shared<C>::get().tile_ring.reset(4 * C::kGroups);
    Shared<C>::get().job_ring.reset(4 * C::kGroups);
    publish_to_products();
  }
  __syncthreads();
  const int group = uniform(threadIdx.x / kGroupThreads);
  if (group == C::kGroups) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(C::kGroups == 2 ? 40 : 32));
    if (threadIdx.x % kGroupThreads == 0) Fetcher<C>(p, f).run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(C::kGroups == 2 ? 232 : 160));
    Worker<C> worker(p, group);
    work(worker);
  }
}

}  // namespace ng::fp8
