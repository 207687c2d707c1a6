// Brings a tensor of [batch, length, heads, head size] to a kernel.
#pragma once

#include "ops/attention/attention_params.h"
#include "runtime/arguments.h"

namespace ng::ops {

// `field` is a member of `args`. The tensor's last axis is contiguous, and an absent one leaves it null.
template <class Params>
void bind_heads(Arguments<Params>& args, HeadsRef& field, const Tensor& heads) {
  if (!heads) return;
  field = {{nullptr, heads.stride(1), heads.dtype}, heads.stride(0), heads.stride(2)};
  args.bind(field.first.data, heads);
}

}  // namespace ng::ops
