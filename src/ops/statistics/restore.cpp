#include "ops/statistics/restore.h"

#include "core/checks.h"
#include "ops/statistics/restore_params.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

void restore_cpu(const RestoreParams& p) {
  cpu::parallel_for(p.out.tiles(), [&](int64_t index) {
    const StripTile tile = p.out.tile(index);
    for (int strip = 0; strip < kStripsInTile; ++strip) p.restore_strip(tile, strip);
  });
}

}  // namespace

void restore(Program& program, std::string_view op, const Codes& codes, const Groups& groups,
             const Tensor& out) {
  Check(op, "out", out).present().wide().rank(2).writable();
  Arguments<RestoreParams> args;
  bind_codes(args, args->codes, checked_codes(program, op, out, groups, codes));
  bind_matrix(args, args->out, op, out, groups);
  if (!program.target().cuda) return program.call(args, restore_cpu);
  program.launch({"ops/statistics/restore.cu", "ng::restore_tiles", args->out.tiles(), kTileThreads}, {args});
}

}  // namespace ng::ops
