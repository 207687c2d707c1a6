#pragma once

#include "c_api/call.h"
#include "narrowgauge/filter.h"
#include "ops/conv/filter.h"

namespace ng::c_api {

inline ops::TapOrder read_tap_order(const Call& call, ng_tap_order order) {
  require(order == NG_TAP_ORDER_FIR || order == NG_TAP_ORDER_CORRELATION,
          "{}: tap_order is {}. Pass NG_TAP_ORDER_FIR or NG_TAP_ORDER_CORRELATION.", call.op(), order);
  return order == NG_TAP_ORDER_FIR ? ops::TapOrder::kFir : ops::TapOrder::kCorrelation;
}

}  // namespace ng::c_api
