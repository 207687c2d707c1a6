// Copies through a Window. They need sm_90.
#pragma once

#include "runtime/cuda/reduce.cuh"
#include "runtime/cuda/ring.cuh"
#include "runtime/cuda/window_params.h"

namespace ng {

// Every thread of the cluster must call. Gates that were reset before can be used after.
__device__ inline void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::
                   : "memory");
}

// The coordinates that lay a window of kRows rows over the first `rows` rows of a matrix.
//
// A box must hold at least one element: loading one that lies wholly outside its window faults.
template <int kRows>
struct Box {
  int skipped;
  int low;
  int high;

  __device__ Box(const void* matrix, int64_t stride, int rows) : skipped(kRows - min(rows, kRows)) {
    const uint64_t place = reinterpret_cast<uint64_t>(matrix) - skipped * stride - kWindowOrigin;
    low = static_cast<uint32_t>(place) / 16;
    high = static_cast<int>(place >> 32);
  }

#define NG_BOX "l"(&window), "r"(col), "r"(skipped), "r"(low), "r"(high), "r"(shared_address(panel))
#define NG_LOAD "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
  // Starts to fill a panel from column `col` on. The gate counts the whole box's bytes.
  __device__ void load(const Window& window, int col, void* panel, Gate& gate) const {
    asm volatile(NG_LOAD " [%5], [%0, {%1, %2, %3, %4}], [%6];" ::NG_BOX, "r"(gate.address()) : "memory");
  }

  // The same for that panel and gate in both blocks of a cluster.
  __device__ void load_for_both(const Window& window, int col, void* panel, Gate& gate) const {
    asm volatile(NG_LOAD ".multicast::cluster [%5], [%0, {%1, %2, %3, %4}], [%6], %7;" ::NG_BOX,
                 "r"(gate.address()), "h"(uint16_t{0b11})
                 : "memory");
  }

  // Starts to write a panel out, or to add it to what is there.
  __device__ void store(const Window& window, int col, const void* panel, bool adds) const {
    if (adds) {
      asm volatile(
          "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::
              NG_BOX
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::NG_BOX
          : "memory");
    }
  }
#undef NG_LOAD
#undef NG_BOX
};

// Ends a group of this thread's stores.
__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last kPending groups have read their panels.
template <int kPending = 0>
__device__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The inverse of load_blocks().
__device__ inline void store_blocks(void* row, const Words<4>& b) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3])
               : "memory");
}

__device__ inline char* chunk_at(char* panel, int row, int chunk) {
  return panel + row * kWindowBytes + (chunk ^ row % 8) * 16;
}

// Fills a warp's 16 rows of a panel of 16-bit values. sixteen(j) gives columns 16 * j on, as mma()'s `a`.
template <class Sixteen>
__device__ void store_panel(char* rows, Sixteen sixteen) {
#pragma unroll
  for (int j = 0; j < 4; ++j) store_blocks(chunk_at(rows, lane() % 16, 2 * j + lane() / 16), sixteen(j));
}

}  // namespace ng
