#include "ops/permute/route_map_backends.h"

namespace ng::ops {
namespace {

using enum DType;

constexpr const char* kFile = "ops/permute/route_map.cu";
constexpr int64_t kWarps = kMapThreads / 32;

// Gives `args` a tally, appends the kernel that counts into it, and then the scan.
template <class Params>
void tally(Program& program, Arguments<Params>& args, const Launch& counter, int64_t tiles,
           const Tensor& totals, const Tensor& needed) {
  const Tensor counts = program.temporary(kInt32, {tiles, totals.numel()});
  const auto bind = [&](auto& holder, Tally& field) {
    field = {.tiles = static_cast<int>(tiles), .bins = static_cast<int>(totals.numel())};
    holder.bind(field.counts, counts);
    holder.bind(field.totals, totals);
    holder.bind(field.needed, needed);
  };
  Arguments<Tally> scan;
  bind(args, args->tally);
  bind(scan, *scan);
  program.launch(counter, {args});
  program.launch({kFile, "ng::scan_tiles", ceil_div(totals.numel(), kScanBins), kScanThreads}, {scan});
}

}  // namespace

Tensor map_from_mask_cuda(Program& program, Arguments<MaskMapParams> args, DType dtype, const Tensor& totals,
                          bool writes_map) {
  const int64_t tiles = ceil_div(args->tokens, kMaskTile);
  args.bind(args->bits, program.temporary(kInt32, {tiles, args->experts}));
  const Launch counter{kFile, format("ng::count_mask<uint{}_t>", 8 * size_of(dtype)),
                       ceil_div(tiles * args->experts, kMapThreads), kMapThreads};
  tally(program, args, counter, tiles, totals, {});
  if (!writes_map || args->tokens == 0) return {};
  Tensor routes = program.temporary(kInt32, {1});
  args.bind(args->routes, routes);
  program.launch({kFile, "ng::list_routes", ceil_div(args->tokens, kWarps), kMapThreads}, {args});
  return routes;
}

Tensor map_from_ids_cuda(Program& program, const Arguments<IdMapParams>& given) {
  static_assert(kMostExperts == int64_t{kDigits} * kDigits);
  const int64_t count = int64_t{given->tokens} * given->slots;
  const int64_t tiles = ceil_div(count, kIdTile);
  const int rounds = given->experts > kDigits ? 2 : 1;
  const Tensor order = program.temporary(kInt32, {rounds > 1 ? count : 0});
  Tensor routes = program.temporary(kInt32, {1});
  Tensor needed;
  for (int round = 0; round < rounds; ++round) {
    const Tensor totals = program.temporary(kInt32, {kIdBins});
    Arguments<IdMapParams> args = given;
    args->shift = round * kDigitBits;
    args.bind(args->ranks, program.temporary(kUInt8, {count}));
    args.bind(args->order, order);
    args.bind(args->routes, routes);
    tally(program, args, {kFile, "ng::rank_ids", ceil_div(tiles, kWarps), kMapThreads}, tiles, totals,
          needed);
    program.launch({kFile, "ng::place_ids", ceil_div(count, kScanThreads), kScanThreads}, {args});
    needed = totals.slice(0, kDigits, 1);
  }
  return routes;
}

void map_from_chunks_cuda(Program& program, Arguments<ChunkMapParams> args) {
  if (args->rows == 0) return;
  args.bind(args->sources, program.temporary(kInt32, {args->chunks + 1}));
  args.bind(args->destinations, program.temporary(kInt32, {args->chunks}));
  program.launch({kFile, "ng::place_chunks", 1, kScanThreads}, {args});
  program.launch({kFile, "ng::map_chunk_rows", ceil_div(args->rows, kMapThreads), kMapThreads}, {args});
}

}  // namespace ng::ops
