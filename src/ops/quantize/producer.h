// A matrix that has not been written yet: the recipe for its values, to be joined to a writer (quantize.h).
//
// Norms, activations, RoPE, dropout and their gradients are all producers. So each of them can write plain
// values, FP8 in both orientations, amax and column sums from one kernel, with no code of its own for that.
#pragma once

#include <array>
#include <functional>
#include <string>

#include "runtime/program.h"

namespace ng::ops {

// Part of one row, which a CPU producer fills in.
struct Run {
  int64_t row;
  int64_t col;
  int64_t count;
  std::array<float*, 2> values;  // One for each half.
};

// One pass of a writer over a producer's tiles, in the terms of tile.cuh and blocks.cuh.
struct TileWork {
  std::string producer;
  std::string writer;
  ArgumentBytes arguments;  // The writer's.
  bool in_blocks = false;
  bool only_measures = false;  // Another pass will follow.
  bool only_stores = false;    // The values, in the producer's type.
  // Its runs are wide, and any crew can do it.
  bool is_portable = false;
};

struct Producer {
  int64_t rows = 0;
  int64_t cols = 0;
  DType dtype = DType::kFloat32;  // The type that the values have when they are not quantized.
  // Two for a gated activation's gradient, which yields columns j and cols / 2 + j together.
  int halves = 1;
  ArgumentBytes arguments;

  std::function<void(const void* params, const Run& run)> cpu;

  // A class template in `file`, as producer.cuh describes it. The writer appends the run width to
  // `template_prefix`.
  std::string file;
  std::string template_prefix;
  // Whether runs of eight columns can be loaded as vectors.
  bool aligned = false;

  // Set if the values lie in memory already.
  Tensor source;
  // Set if they lie there column by column. `cpu` and the class template then yield the transpose, whose two
  // quantized orientations only have to trade places.
  bool transposed = false;
  // Set if the values depend on whole rows. It runs first, and since it then holds each row, it also writes
  // the plain values and raises amax, where those tensors are present.
  std::function<void(Program& program, const Tensor& plain, const Tensor& amax)> row_pass;
  // Set if one of its inputs may be yet to come from a product: see ops/fused_gemm. It is called before each
  // pass. It returns true if it has planned that pass too, in the product's kernel.
  std::function<bool(Program& program, const TileWork& work)> feed;

  // The shape that a writer cuts into tiles: that of one half, as it is yielded.
  int64_t yielded_rows() const { return transposed ? cols : rows; }
  int64_t yielded_cols() const { return transposed ? rows : cols / halves; }

  template <class Params>
  void bind(const Arguments<Params>& args, void (*function)(const Params&, const Run&)) {
    arguments = args;
    cpu = [function](const void* params, const Run& run) {
      function(*static_cast<const Params*>(params), run);
    };
  }
};

// The elements of `x`, with its last axis as the columns. Unquantized, they are converted to `dtype`.
Producer identity(Program& program, const Tensor& x, DType dtype);
inline Producer identity(Program& program, const Tensor& x) { return identity(program, x, x.dtype); }

}  // namespace ng::ops
