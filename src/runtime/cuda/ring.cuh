// A ring of buffers in shared memory, between one thread that fills them and warps that read them. Neither
// side waits for the other unless the ring is full or empty. It needs sm_90.
#pragma once

#include "runtime/cuda/mma.cuh"

namespace ng {

// An mbarrier. A phase ends when all arrivals have come, with the bytes that they announced.
class Gate {
 public:
  __device__ void reset(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  __device__ void arrive_and_expect(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  // Arrives when this thread's copy_async() calls have finished.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  // Arrives at the gate that has this one's place in the cluster's block `rank`.
  __device__ void arrive_in(int rank) {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }
  // Writes `value` to `place` in the cluster's block `rank`, whose gate counts it as bytes that were
  // announced.
  template <class T>
  __device__ void send(int rank, T& place, const T& value) {
    static_assert(alignof(T) == sizeof(uint4));
    uint4 vectors[sizeof(T) / sizeof(uint4)];
    memcpy(vectors, &value, sizeof(T));
#pragma unroll
    for (int i = 0; i < sizeof(T) / sizeof(uint4); ++i) {
      asm volatile(
          "{ .reg .b32 to, gate; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 gate, %1, %2;"
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [gate]; }" ::
              "r"(shared_address(&place) + i * 16),
          "r"(address()), "r"(rank), "r"(vectors[i].x), "r"(vectors[i].y), "r"(vectors[i].z),
          "r"(vectors[i].w)
          : "memory");
    }
  }
  // Has the copy engine bring bytes that were announced. Their count and both addresses are multiples of 16.
  __device__ void copy(void* shared, const void* global, uint32_t bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(shared)),
        "l"(global), "r"(bytes), "r"(address())
        : "memory");
  }
  // Waits for the end of the last phase of this parity. The one before the first is odd.
  __device__ void wait(uint32_t parity) {
    uint32_t ended;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(ended)
          : "r"(address()), "r"(parity)
          : "memory");
    } while (ended == 0);
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// With kLoaded, threads read the slots by loads of their own, and so each reports that it has finished. One
// lane speaks for a warp whose products alone read them.
template <int kSlots, bool kLoaded>
class Ring {
 public:
  // Each side keeps its own.
  struct Place {
    int slot = 0;
    uint32_t lap = 0;  // Its parity.

    __device__ Place next() const { return slot == kSlots - 1 ? Place{0, lap ^ 1} : Place{slot + 1, lap}; }
  };

  // One thread calls, and a barrier follows.
  __device__ void reset(int reading_warps) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      full_[slot].reset(1);
      free_[slot].reset(reading_warps * (kLoaded ? 32 : 1));
    }
  }

  // Waits until the slot can be filled. The writer then arrives at the result.
  __device__ Gate& claim(Place place) {
    free_[place.slot].wait(place.lap ^ 1);
    return full_[place.slot];
  }
  __device__ void wait_for(Place place) { full_[place.slot].wait(place.lap); }
  // The whole warp calls, after wait_for().
  __device__ void release(Place place) {
    if (kLoaded) return free_[place.slot].arrive();
    __syncwarp();
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    if (elected != 0) free_[place.slot].arrive();
  }

 private:
  Gate full_[kSlots];
  Gate free_[kSlots];
};

}  // namespace ng
