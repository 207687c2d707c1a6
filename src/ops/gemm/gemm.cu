// One thread multiplies two scales, so that the host never reads them.
#include "ops/gemm/gemm_params.h"

namespace ng {

__global__ void gemm_factors(const __grid_constant__ GemmFactorParams p) {
  *p.alpha_out = *p.a_scale_inv * *p.b_scale_inv;
  *p.beta_out = p.beta;
}

}  // namespace ng
