#include "ops/copy/rearrange.h"

#include "core/checks.h"
#include "ops/copy/copy.h"

namespace ng::ops {

Tensor rearranged(std::string_view op, const Tensor& x, bool bhl_to_lbh) {
  Check(op, "x", x).present().rank(3);
  return bhl_to_lbh ? x.transposed(1, 2).transposed(0, 1) : x.transposed(0, 1).transposed(1, 2);
}

void rearrange(Program& program, std::string_view op, const Tensor& x, bool bhl_to_lbh, const Tensor& y) {
  const Tensor view = rearranged(op, x, bhl_to_lbh);
  Check(op, "y", y).present().like(view).writable();
  copy(program, view, y);
}

}  // namespace ng::ops
