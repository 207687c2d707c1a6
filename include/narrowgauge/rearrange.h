// Moves a signal between the order of the convolutions and that of the linear layers.
#ifndef NARROWGAUGE_REARRANGE_H_
#define NARROWGAUGE_REARRANGE_H_

#include "narrowgauge/core.h"

#ifdef __cplusplus
extern "C" {
#endif

// y[l, b, h] = x[b, h, l] if bhl_to_lbh is 1, and y[b, h, l] = x[l, b, h] if it is 0. The two have the same
// type, which may be any, and every bit is kept. Each direction is the other's backward pass.
ng_status ng_rearrange(const DLTensor* x, int32_t bhl_to_lbh, const DLTensor* y, ng_stream stream);

#ifdef __cplusplus
}
#endif

#endif  // NARROWGAUGE_REARRANGE_H_
