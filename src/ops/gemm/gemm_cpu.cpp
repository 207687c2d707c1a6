#include <algorithm>
#include <vector>

#include "ops/gemm/gemm_backends.h"
#include "ops/quantize/dequantize.h"
#include "runtime/cpu/blas.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

struct Params {
  int64_t m;
  int64_t n;
  int64_t k;
  cpu::BlasOperand a;  // [m, k]
  cpu::BlasOperand b;  // [k, n]
  TensorFactor a_factor;
  TensorFactor b_factor;
  MatrixRef bias;
  MatrixRef addend;
  MatrixRef out;
};

struct TileShape {
  int64_t rows;
  int64_t cols;
};

// Large tiles waste the least on BLAS's packing, and several are needed to keep the threads busy.
TileShape choose_tile(int64_t m, int64_t n) {
  TileShape tile{std::min<int64_t>(m, 512), std::min<int64_t>(n, 512)};
  while (ceil_div(m, tile.rows) * ceil_div(n, tile.cols) < 4 && std::max(tile.rows, tile.cols) > 64) {
    int64_t& longer = tile.rows >= tile.cols ? tile.rows : tile.cols;
    longer = round_up(ceil_div(longer, 2), 16);
  }
  return tile;
}

void multiply(const Params& p) {
  const float alpha = p.a_factor.value() * p.b_factor.value();
  const TileShape tile = choose_tile(p.m, p.n);
  const int64_t col_tiles = ceil_div(p.n, tile.cols);
  cpu::parallel_for(ceil_div(p.m, tile.rows) * col_tiles, [&](int64_t index) {
    const int64_t row = index / col_tiles * tile.rows;
    const int64_t col = index % col_tiles * tile.cols;
    const int64_t rows = std::min(tile.rows, p.m - row);
    const int64_t cols = std::min(tile.cols, p.n - col);
    cpu::BlasOperand a = p.a;
    cpu::BlasOperand b = p.b;
    a.data += a.transposed ? row : row * a.stride;
    b.data += b.transposed ? col * b.stride : col;
    thread_local std::vector<float> product;
    product.resize(std::max<size_t>(product.size(), rows * cols));
    if (p.m == 1 && p.k > 0) {
      cpu::sgemv(cols, p.k, alpha, a, b, product.data());
    } else {
      cpu::sgemm(rows, cols, p.k, alpha, a, b, 0.0F, product.data(), cols);
    }
    for (int64_t i = 0; i < rows; ++i) {
      float* values = &product[i * cols];
      cpu::accumulate(p.bias, 0, col, cols, values);
      cpu::accumulate(p.addend, row + i, col, cols, values);
      cpu::store(p.out, row + i, col, cols, values);
    }
  });
}

}  // namespace

void gemm_cpu(Program& program, const GemmProblem& problem) {
  const auto& [a, b, out, options] = problem;
  Arguments<Params> args;
  args->m = out.rows();
  args->n = out.cols();
  args->k = a.data.cols();
  args->a = {nullptr, leading_dimension(a.data), !is_row_major(a.data)};
  args->b = {nullptr, leading_dimension(b.data), is_row_major(b.data)};
  args.bind(args->a.data, a.data);
  args.bind(args->b.data, b.data);
  bind_factor(args, args->a_factor, a);
  bind_factor(args, args->b_factor, b);
  args.bind(args->bias, options.bias);
  args.bind(args->addend, options.addend);
  args.bind(args->out, out);
  program.call(args, multiply);
}

}  // namespace ng::ops
