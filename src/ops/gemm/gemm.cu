// One thread multiplies two scales, so that the host never reads them.
#include "ops/gemm/gemm_params.h"

namespace ng {

__global__ void gemm_factors(const __grid_constant__ GemmFactorParams p) {
  *p.alpha_out = p.a.value() * p.b.value();
  *p.beta_out = p.beta;
}

}  // namespace ng
