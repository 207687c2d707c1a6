#include "ops/grouped/groups.h"

#include <algorithm>
#include <vector>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

// Kernels count rows, padding included, in 32 bits.
constexpr int64_t kMostGroups = 1 << 20;
constexpr int64_t kMostRows = (int64_t{1} << 31) - int64_t{2} * kGroupTile;

int64_t most_tiles(int64_t count, int64_t rows) {
  return (rows + std::min(count, rows) * (kGroupTile - 1)) / kGroupTile;
}

void check_size(std::string_view op, int64_t count, int64_t rows) {
  require(count >= 1 && count <= kMostGroups, "{}: there are {} groups. Pass from 1 to {}.", op, count,
          kMostGroups);
  require(most_tiles(count, rows) * kGroupTile <= kMostRows,
          "{}: {} rows in {} groups can take more than {} when each is padded to a multiple of {}. Split the "
          "call.",
          op, rows, count, kMostRows, kGroupTile);
}

template <class Count>
void tabulate_cpu(std::string_view op, std::string_view name, const GroupTableParams& p) {
  std::vector<int64_t> counts(p.count);
  for (int i = 0; i < p.count; ++i) counts[i] = static_cast<const Count*>(p.counts)[i * p.stride];
  check_counts(op, name, counts, p.rows);
  Group* owners = p.table + p.count + 1;
  Group next{};
  for (const int64_t rows : counts) {
    next.rows = static_cast<int>(rows);
    p.table[next.index] = next;
    std::fill_n(owners + next.first_tile, next.tiles(), next);
    next = {next.index + 1, next.first_row + next.rows, 0, next.first_tile + next.tiles()};
  }
  p.table[p.count] = next;
  std::fill(owners + next.first_tile, owners + p.most_tiles, next);
}

void sum_tiles_cpu(const GroupSumParams& p) {
  cpu::parallel_for(p.groups.count, [&](int64_t index) {
    std::vector<float> sums(p.cols);
    for (int64_t col = 0; col < p.cols; ++col) sums[col] = p.sum(static_cast<int>(index), col);
    cpu::store(p.sums, index, 0, p.cols, sums.data());
  });
}

}  // namespace

int64_t Groups::tiles() const {
  return is_even() ? count * ceil_div(rows / count, kGroupTile) : most_tiles(count, rows);
}

void check_counts(std::string_view op, std::string_view name, std::span<const int64_t> counts, int64_t rows) {
  int64_t sum = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    require(counts[i] >= 0 && counts[i] <= rows,
            "{}: {}[{}] is {}, but there are {} rows. Pass a count from 0 to {}.", op, name, i, counts[i],
            rows, rows);
    sum += counts[i];
  }
  require(sum == rows, "{}: {} adds up to {}, but there are {} rows. Pass counts that add up to {}.", op,
          name, sum, rows, rows);
}

Groups ragged_groups(Program& program, std::string_view op, std::string_view name, const Tensor& counts,
                     int64_t rows) {
  Check(op, name, counts).present().rank(1).integer();
  const bool narrow = counts.dtype == DType::kInt32;
  const int64_t count = counts.numel();
  check_size(op, count, rows);
  const int64_t tiles = most_tiles(count, rows);
  Groups groups{count, rows,
                program.temporary(DType::kInt32, {count + 1 + tiles, sizeof(Group) / sizeof(int)})};

  Arguments<GroupTableParams> args;
  *args = {.stride = counts.stride(0),
           .count = static_cast<int>(count),
           .rows = static_cast<int>(rows),
           .most_tiles = static_cast<int>(tiles)};
  args.bind(args->counts, counts);
  args.bind(args->table, groups.table);
  if (program.target().cuda) {
    program.launch({"ops/grouped/groups.cu",
                    format("ng::tabulate_groups<{}>", narrow ? "int32_t" : "int64_t"), 1, kGroupTableThreads},
                   {args});
  } else {
    program.call(args, [narrow, op = std::string(op), name = std::string(name)](const GroupTableParams& p) {
      (narrow ? tabulate_cpu<int32_t> : tabulate_cpu<int64_t>)(op, name, p);
    });
  }
  return groups;
}

Groups ragged_groups(Program& program, std::string_view op, std::string_view name,
                     std::span<const int64_t> counts, int64_t rows) {
  check_size(op, std::ssize(counts), rows);
  check_counts(op, name, counts, rows);
  const Tensor held = program.temporary(DType::kInt32, {std::ssize(counts)});
  for (int64_t first = 0; first < held.numel(); first += kMostListed) {
    Arguments<CountUploadParams> args;
    args->count = static_cast<int>(std::min<int64_t>(kMostListed, held.numel() - first));
    args.bind(args->counts, held.slice(0, first, args->count));
    Arguments<HostCounts> given;
    std::ranges::copy(counts.subspan(first, args->count), given->values);
    if (program.target().cuda) {
      program.launch({"ops/grouped/groups.cu", "ng::upload_counts", 1, kMostListed}, {args, given});
    } else {
      program.call(args,
                   [given](const CountUploadParams& p) { std::copy_n(given->values, p.count, p.counts); });
    }
  }
  return ragged_groups(program, op, name, held, rows);
}

void sum_tiles(Program& program, const Groups& groups, const Tensor& partials, const Tensor& sums) {
  write_matrix(program, sums, [&](const Tensor& matrix) {
    Arguments<GroupSumParams> args;
    groups.bind(args, args->groups);
    args.bind(args->partials, partials);
    args->cols = partials.cols();
    args.bind(args->sums, matrix);
    if (!program.target().cuda) return program.call(args, sum_tiles_cpu);
    program.launch({"ops/grouped/groups.cu", format("ng::sum_tiles<{}>", kernel_type(matrix)),
                    groups.count * ceil_div(args->cols, kGroupSumThreads), kGroupSumThreads},
                   {args});
  });
}

Groups even_groups(std::string_view op, int64_t count, int64_t rows_each) {
  check_size(op, count, count * rows_each);
  return {count, count * rows_each};
}

}  // namespace ng::ops
