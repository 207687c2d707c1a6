// A window is a tensor map of Hopper's copy engine (TMA) that is bound to no buffer. It describes a box of
// 128-byte rows that lie a fixed stride apart, and a kernel lays it over any address with any number of rows.
//
// The map starts at kWindowOrigin and has four axes: the columns, the box's rows, and two whose strides are
// 16 and 2^32 bytes, which together spell an address. To move fewer rows, a copy starts part of the way down
// the second axis, whose end cuts off the rest. So one map, made while planning, serves ragged groups and
// separate tensors alike, and no kernel has to edit one.
#pragma once

#include "core/portable.h"

namespace ng {

inline constexpr uint64_t kWindowOrigin = 1 << 12;
inline constexpr int kWindowBytes = 128;  // Of a row, which shared memory holds swizzled as a panel's.

struct Window {
#ifdef __CUDACC_RTC__
  alignas(64)
#endif
      uint64_t opaque[16];  // NOLINT(*-c-arrays)
};

}  // namespace ng
