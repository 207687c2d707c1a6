// The grouped product on Hopper, for FP8 with a scale for each group or for blocks of 128, BF16 and FP16.
//
// Algorithm: a block stays on its multiprocessor and takes 128x256 tiles of any group in turn. One warp finds
//   them, and another has the copy engine fill a ring of four stages with 128 bytes of the sum each, across
//   the ends of tiles. Two warpgroups multiply 64 rows each. A warp's results leave through panels of its
//   own, so warps never wait for each other. Where a cluster's two tiles have the same columns, each block
//   loads half of b for both: L2 could not feed the tensor cores otherwise.
// Traffic: operands come from memory about once for each band of the schedule, and out is written once.
// Limits: rows are aligned to 16 bytes, and only 16-bit operands may be transposed. Each element of out has
//   one writer and one order of summation.
#include "ops/grouped/grouped_gemm_multiplier.cuh"

namespace ng::grouped {

template <class C, class List>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    multiply(const __grid_constant__ HopperParams hopper, const __grid_constant__ GroupedGemmParams p,
             const __grid_constant__ List list) {
  Shared<C>& shared = Shared<C>::of_block();
  take_roles<C>(hopper, p, list, shared, StoredResults<C>{p, hopper.out, shared});
}

}  // namespace ng::grouped
