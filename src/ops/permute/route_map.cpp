#include "ops/permute/route_map.h"

#include <algorithm>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/permute/route_map_backends.h"

namespace ng::ops {
namespace {

// Kernels count in 32 bits, to the end of their last block.
constexpr int64_t kMostEntries = (int64_t{1} << 31) - (1 << 16);

void check_entries(std::string_view op, std::string_view name, const Tensor& tensor) {
  require(!tensor || tensor.numel() <= kMostEntries,
          "{}: {} has shape {}, which is more than {} entries. Split the call.", op, name, tensor.shape,
          kMostEntries);
}

// As a matrix of one column.
Tensor integers(Program& program, std::string_view op, std::string_view name, const Tensor& tensor,
                int rank) {
  if (!tensor) return tensor;
  Check(op, name, tensor).rank(rank).integer();
  check_entries(op, name, tensor);
  return reshape(program, tensor, {tensor.numel(), 1});
}

int checked_capacity(std::string_view op, int64_t capacity) {
  require(capacity >= 0, "{}: the number of permuted rows is {}. Pass zero or more.", op, capacity);
  return static_cast<int>(std::min(capacity, kMostEntries));
}

Arguments<ChunkMapParams> chunk_arguments(Program& program, std::string_view op, const Tensor& sizes,
                                          const Tensor& order, int64_t rows) {
  Arguments<ChunkMapParams> args;
  args.bind(args->sizes, integers(program, op, "split_sizes", sizes, 1));
  args.bind(args->order, integers(program, op, "sorted_index", order, 1));
  if (sizes) Check(op, "sorted_index", order).shape(sizes.shape);
  require(rows <= kMostEntries, "{}: there are {} rows, which is more than {}. Split the call.", op, rows,
          kMostEntries);
  args->chunks = static_cast<int>((sizes ? sizes : order).numel());
  args->rows = static_cast<int>(rows);
  require(!sizes || args->chunks > 0 || rows == 0,
          "{}: split_sizes is empty, but there are {} rows. Pass counts that add up to {}.", op, rows, rows);
  return args;
}

void call_chunks_cpu(Program& program, std::string_view op, const Arguments<ChunkMapParams>& args) {
  program.call(args, [op = std::string(op)](const ChunkMapParams& p) { map_from_chunks_cpu(op, p); });
}

}  // namespace

Tensor map_from_mask(Program& program, std::string_view op, const Tensor& mask, int64_t capacity,
                     const Tensor& map, const Tensor& counts) {
  Check(op, "routing_map", mask).present().rank(2);
  require(mask.dtype == DType::kUInt8 || is_integer(mask.dtype),
          "{}: routing_map has dtype {}. Pass bool, uint8, int32 or int64.", op, mask.dtype);
  check_entries(op, "routing_map", mask);
  const int64_t experts = mask.size(1);
  require(experts >= 1 && experts <= kMostExperts,
          "{}: routing_map has shape {}. Pass from 1 to {} columns, one for each expert.", op, mask.shape,
          kMostExperts);
  Check(op, "row_id_map", map).dtype(DType::kInt32).shape({mask.size(0), 2 * experts + 1}).contiguous();
  Check(op, "counts", counts).dtype(DType::kInt32).shape({experts}).contiguous();

  Arguments<MaskMapParams> args;
  *args = {.token_stride = mask.stride(0),
           .expert_stride = mask.stride(1),
           .tokens = static_cast<int>(mask.size(0)),
           .experts = static_cast<int>(experts),
           .capacity = checked_capacity(op, capacity)};
  const Tensor totals = counts ? counts : program.temporary(DType::kInt32, {experts});
  args.bind(args->mask, mask);
  args.bind(args->map, map);
  args.bind(args->tally.totals, totals);
  if (program.target().cuda)
    return map_from_mask_cuda(program, args, mask.dtype, totals, static_cast<bool>(map));
  program.call(args, [dtype = mask.dtype](const MaskMapParams& p) { map_from_mask_cpu(p, dtype); });
  return {};
}

Tensor map_from_ids(Program& program, std::string_view op, const Tensor& ids, int64_t experts,
                    int64_t capacity, const Tensor& map) {
  Check(op, "routing_map", ids).present();
  Arguments<IdMapParams> args;
  args.bind(args->ids, integers(program, op, "routing_map", ids, 2));
  require(experts >= 1 && experts <= kMostExperts, "{}: num_experts is {}. Pass from 1 to {}.", op, experts,
          kMostExperts);
  Check(op, "row_id_map", map).present().dtype(DType::kInt32).shape({ids.numel()}).contiguous();
  args->capacity = checked_capacity(op, capacity);
  if (ids.numel() == 0) return {};
  args->tokens = static_cast<int>(ids.size(0));
  args->slots = static_cast<int>(ids.size(1));
  args->experts = static_cast<int>(experts);
  args.bind(args->map, map);
  if (program.target().cuda) return map_from_ids_cuda(program, args);
  program.call(args, [op = std::string(op)](const IdMapParams& p) { map_from_ids_cpu(op, p); });
  return {};
}

void map_from_chunks(Program& program, std::string_view op, const Tensor& sizes, const Tensor& order,
                     const Tensor& map) {
  Check(op, "split_sizes", sizes).present();
  Check(op, "sorted_index", order).present();
  Check(op, "row_id_map", map).present().dtype(DType::kInt32).rank(1).contiguous();
  Arguments<ChunkMapParams> args = chunk_arguments(program, op, sizes, order, map.numel());
  args.bind(args->map, map);
  if (program.target().cuda) return map_from_chunks_cuda(program, args);
  call_chunks_cpu(program, op, args);
}

void check_chunks(Program& program, std::string_view op, const Tensor& sizes, const Tensor& order,
                  int64_t rows) {
  ensure(!program.target().cuda && (sizes || order), "chunks are checked on the host");
  call_chunks_cpu(program, op, chunk_arguments(program, op, sizes, order, rows));
}

}  // namespace ng::ops
