#include <atomic>

#include "ops/quantize/blocks.h"
#include "ops/shard/shard_backends.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

void raise(float* amax, uint32_t bits) {
  const std::atomic_ref shared(*amax);
  float seen = shared.load(std::memory_order_relaxed);
  while (bits > bits_of(seen) && !shared.compare_exchange_weak(seen, float_of(bits))) {
  }
}

template <class Function>
void for_each(int64_t count, Function function) {
  cpu::parallel_rows(count, kStrip, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) function(index);
  });
}

template <class T, Blocks kBlocks>
void measure(const ShardParams& p) {
  for_each(p.strips, [&](int64_t index) { Strip<T>(p, index).template measure<kBlocks>(raise); });
}

template <class T, Blocks kBlocks>
void cast(const ShardParams& p) {
  for_each(p.strips, [&](int64_t index) { Strip<T>(p, index).template cast<kBlocks>(); });
  for_each(p.scale_lines * p.scales_in_line, [&](int64_t index) { write_shard_scale<kBlocks>(p, index); });
}

// Calls a lambda that has the values' type and `blocks` as its template arguments.
template <class Function>
void dispatch_both(DType dtype, Blocks blocks, Function function) {
  dispatch(blocks, [&]<Blocks kBlocks> {
    dispatch_float(dtype, [&]<class T>(T) {
      if constexpr (sizeof(T) > 1) function.template operator()<T, kBlocks>();
    });
  });
}

}  // namespace

void partial_amax_cpu(Program& program, const Arguments<ShardParams>& args, DType dtype, Blocks blocks) {
  dispatch_both(dtype, blocks, [&]<class T, Blocks kBlocks> { program.call(args, measure<T, kBlocks>); });
}

void partial_cast_cpu(Program& program, const Arguments<ShardParams>& args, DType dtype, Blocks blocks) {
  dispatch_both(dtype, blocks, [&]<class T, Blocks kBlocks> { program.call(args, cast<T, kBlocks>); });
}

}  // namespace ng::ops
