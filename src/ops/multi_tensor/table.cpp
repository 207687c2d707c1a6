#include "ops/multi_tensor/table.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/checks.h"
#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

constexpr int kCpuChunk = 1 << 15;

// The axes in the order of the written tensor's memory. Blocks and bits always follow the axes' own order.
std::vector<int> memory_order(const ListRow& row) {
  const auto written =
      std::ranges::find_if(row, [](const ListEntry& e) { return e.written && e.tensor.values; });
  const Tensor& leader = (written == row.end() ? row.front() : *written).tensor.values;
  std::vector<int> axes(leader.rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (std::ranges::none_of(row, [](const ListEntry& e) { return e.holds_bits || e.tensor.scales; })) {
    std::ranges::stable_sort(axes, std::greater<>(), [&](int axis) { return leader.stride(axis); });
  }
  return axes;
}

Tensor permuted(const Tensor& tensor, const std::vector<int>& axes) {
  Tensor result = tensor;
  for (size_t i = 0; i < axes.size(); ++i) {
    result.shape[i] = tensor.size(axes[i]);
    result.strides[i] = tensor.stride(axes[i]);
  }
  return result;
}

}  // namespace

Scaled checked_scaled(std::string_view op, const std::string& name, Scaled tensor, const Dims& shape) {
  auto& [values, scales] = tensor;
  if (scales && values.dtype == DType::kUInt8) values.dtype = DType::kE4M3;
  Check(op, name, values).shape(shape);
  if (!scales) {
    Check(op, name, values).wide();
    return tensor;
  }
  Check(op, name, values).present();
  require(values.dtype == DType::kFloat16 || values.dtype == DType::kE4M3,
          "{}: {} has dtype {}, and scales. Leave those out, or pass float16 or float8_e4m3fn.", op, name,
          values.dtype);
  Check(op, name + "'s scales", scales)
      .dtype(DType::kFloat32)
      .shape({ceil_div(values.numel(), kScaledBlock)})
      .contiguous();
  return tensor;
}

TablePlanner::TablePlanner(Program& program, std::vector<ListRow> rows, int runs)
    : program_(program),
      rows_(std::move(rows)),
      chunk_size_(program.target().cuda ? runs * kTableSweep : kCpuChunk) {
  for (ListRow& row : rows_) flatten(row);
}

void TablePlanner::flatten(ListRow& row) {
  const std::vector<int> axes = memory_order(row);
  for (ListEntry& entry : row) {
    Tensor& values = entry.tensor.values;
    if (!values || values.numel() == 0) continue;
    const Tensor given = permuted(values, axes);
    values = given.is_contiguous() ? given : dense(program_, given);
    if (entry.written && !given.is_contiguous()) staged_.emplace_back(values, given);
  }
}

std::vector<TablePlanner::Batch> TablePlanner::tables() const {
  std::vector<Batch> batches;
  std::map<std::string, size_t> open;
  for (size_t number = 0; number < rows_.size(); ++number) {
    if (rows_[number].front().tensor.values.numel() == 0) continue;
    std::string types;
    for (const ListEntry& entry : rows_[number]) {
      types += types.empty() ? "" : ", ";
      types += entry.holds_bits ? "ng::low_bits" : kernel_type(entry.tensor.values);
    }
    if (!open.contains(types) || batches[open[types]].numbers.size() == kTableRows) {
      open[types] = batches.size();
      batches.push_back({types, {}});
    }
    batches[open[types]].numbers.push_back(number);
  }
  return batches;
}

void TablePlanner::copy_back() {
  for (const auto& [temporary, given] : staged_) copy(program_, temporary, given);
}

}  // namespace ng::ops
