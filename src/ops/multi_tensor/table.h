// Plans an elementwise kernel over lists of tensors, in one launch for every 256 rows that agree in types.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ops/multi_tensor/multi_tensor.h"
#include "ops/multi_tensor/table_params.h"

namespace ng::ops {

struct ListEntry {
  Scaled tensor;  // May be absent.
  bool written = false;
  bool holds_bits = false;  // Its elements are not numbers, so no copy may take its place.
};
// One entry for each list, all of one shape.
using ListRow = std::vector<ListEntry>;

// Checks the tensor's type, its shape and its scales. Bytes come back as E4M3.
Scaled checked_scaled(std::string_view op, const std::string& name, Scaled tensor, const Dims& shape);

class TablePlanner {
 public:
  // A CUDA thread takes `runs` runs. Strided tensors are copied to temporaries, unless a row's all have their
  // elements in the same order.
  TablePlanner(Program& program, std::vector<ListRow> rows, int runs);

  int64_t chunks_of(int64_t size) const { return ceil_div(size, chunk_size_); }

  // Calls launch(args, types, numbers) for each table. `args` is `common` with its member `table` filled in,
  // `types` the lists' types as template arguments, and `numbers` the rows that it holds, in order.
  template <class Params, class Function>
  void plan(const Arguments<Params>& common, Function launch) {
    for (const auto& [types, numbers] : tables()) {
      Arguments<Params> args = common;
      auto& table = args->table;
      table.chunk_size = chunk_size_;
      for (const size_t number : numbers) {
        auto& row = table.rows[table.count];
        for (size_t list = 0; list < rows_[number].size(); ++list) {
          const auto& [values, scales] = rows_[number][list].tensor;
          if (!values) continue;
          args.bind(row.arrays[list].data, values);
          args.bind(row.arrays[list].scales, scales);
          table.dtypes[list] = values.dtype;
          row.size = values.numel();
        }
        table.first_chunks[table.count + 1] = table.chunks() + static_cast<int>(chunks_of(row.size));
        ++table.count;
      }
      launch(args, types, std::span(numbers));
    }
    copy_back();
  }

 private:
  struct Batch {
    std::string types;
    std::vector<size_t> numbers;
  };

  void flatten(ListRow& row);
  std::vector<Batch> tables() const;
  void copy_back();

  Program& program_;
  std::vector<ListRow> rows_;
  int chunk_size_;
  std::vector<std::pair<Tensor, Tensor>> staged_;  // Temporaries, and the tensors that they stand in for.
};

}  // namespace ng::ops
