#include "layers/sharding.h"

#include <utility>

#include "ops/copy/copy.h"
#include "ops/dropout/dropout.h"

namespace ng::layers {
namespace {

using ops::Collective;
using ops::kFp8Padding;

// Calls visit(owner, first, count) for each piece of each rank's `rows` rows. Pieces start on the multiples
// that keep codes and scales aligned.
void cut(const ops::Ranks& ranks, int64_t rows, int64_t pieces,
         const std::function<void(int64_t, int64_t, int64_t)>& visit) {
  const int64_t most = round_up(ceil_div(rows, pieces), kFp8Padding);
  for (int64_t owner = 0; owner < ranks.size; ++owner) {
    for (int64_t done = 0; done < rows; done += most)
      visit(owner, owner * rows + done, std::min(most, rows - done));
  }
}

// Codes, with the zeros that follow each row.
Tensor with_padding(Tensor codes) {
  codes.shape[1] = round_up(codes.cols(), kFp8Padding);
  return codes;
}

// Room for codes like those of `like`, with their scales if those are the blocks'.
ops::Operand room(Program& program, ops::Operand like, int64_t rows, int64_t bytes, bool columnwise) {
  const auto temporary = [&](DType dtype, const Dims& shape) { return program.temporary(dtype, shape); };
  like.data = temporary(like.data.dtype, {round_up(rows, kFp8Padding), round_up(bytes, kFp8Padding)})
                  .slice(0, 0, rows)
                  .slice(1, 0, bytes);
  if (like.blocks != Blocks::kNone)
    like.scale_inv = ops::lay_out_scales(temporary, like.blocks, rows, like.length(), columnwise);
  return like;
}

void zero_padding(Program& program, const Tensor& codes) {
  const Tensor padded = with_padding(codes);
  ops::fill_zero(program, padded.slice(1, codes.cols(), padded.cols() - codes.cols()));
}

void run(Program& program, std::vector<std::function<void(Program&)>>& steps) {
  for (const auto& step : std::exchange(steps, {})) step(program);
}

}  // namespace

bool gathers_exactly(const ops::Quantizer& quantizer, int64_t rows) {
  const Blocks blocks = quantizer.blocks();
  return !quantizer.custom && (blocks == Blocks::kNone || rows % block_length(blocks) == 0);
}

Gathering::Gathering(Program& program, ops::Ranks ranks, const ops::Quantized& own, const ops::Usage& wanted,
                     int64_t pieces)
    : ranks_(std::move(ranks)), whole_{.scale = own.scale, .amax = own.amax} {
  const bool transposes = wanted.columnwise && own.columnwise.blocks == Blocks::kNone;
  if (wanted.rowwise || transposes) gather_rowwise(program, own.rowwise, wanted.rowwise ? pieces : 0);
  if (transposes) {
    transpose_rowwise(program);
  } else if (wanted.columnwise) {
    gather_columnwise(program, own.columnwise);
  }
}

void Gathering::gather_rowwise(Program& program, const ops::Operand& own, int64_t pieces) {
  const int64_t rows = own.data.rows();
  const Dims shape{rows * ranks_.size, own.data.cols()};
  ops::Operand& whole = whole_.rowwise;
  const bool coded = own.is_quantized();
  whole = coded ? room(program, own, shape[0], shape[1], false)
                : ops::Operand{program.temporary(own.data.dtype, shape)};
  if (own.blocks != Blocks::kNone) before_pieces_.push_back(join(program, own.scale_inv, whole.scale_inv, 0));
  const Tensor part = coded ? with_padding(own.data) : own.data;
  const Tensor all = coded ? with_padding(whole.data) : whole.data;
  if (pieces == 0 || rows == 0) return before_pieces_.push_back(join(program, part, all, 0));
  ops::copy(program, part, all.slice(0, ranks_.rank * rows, rows));
  cut(ranks_, rows, pieces, [&](int64_t owner, int64_t first, int64_t count) {
    const Tensor piece = all.slice(0, first, count);
    pieces_.push_back(
        {first, count, owner == ranks_.rank, {program, ranks_, Collective::kBroadcast, piece, piece, owner}});
  });
}

void Gathering::gather_columnwise(Program& program, const ops::Operand& own) {
  const ops::Operand whole = room(program, own, own.data.rows(), own.data.cols() * ranks_.size, true);
  after_pieces_.push_back(join(program, own.scale_inv, whole.scale_inv, 1));
  after_pieces_.push_back(join(program, own.data, whole.data, 1));
  zero_padding(program, whole.data);
  whole_.columnwise = whole;
}

// With one scale, the two orientations have the same codes.
void Gathering::transpose_rowwise(Program& program) {
  const Tensor codes = whole_.rowwise.data;
  if (!whole_.rowwise.is_quantized()) {
    whole_.columnwise = {codes.transposed()};
    return;
  }
  whole_.columnwise = room(program, whole_.rowwise, codes.cols(), codes.rows(), true);
  after_pieces_.emplace_back([codes, transposed = whole_.columnwise.data](Program& later) {
    ops::copy(later, codes.transposed(), transposed);
    zero_padding(later, transposed);
  });
}

Gathering::Step Gathering::join(Program& program, const Tensor& part, const Tensor& whole, int axis) const {
  if (whole.stride(1) != 1 && whole.stride(0) == 1)
    return join(program, part.transposed(), whole.transposed(), 1 - axis);
  const bool in_place = axis == 0 && whole.is_contiguous();
  const Tensor staged =
      in_place ? whole : program.temporary(part.dtype, {ranks_.size, part.rows(), part.cols()});
  Tensor places = whole;
  places.shape = {ranks_.size, part.rows(), part.cols()};
  places.strides = {part.size(axis) * whole.stride(axis), whole.stride(0), whole.stride(1)};
  ops::Transfer transfer(program, ranks_, Collective::kAllGather, ops::dense(program, part), staged);
  return [=](Program& later) mutable {
    transfer.finish(later);
    if (!in_place) ops::copy(later, staged, places);
  };
}

void Gathering::for_each_piece(Program& program, const Consumer& consume) {
  run(program, before_pieces_);
  for (const bool own : {true, false}) {
    for (Piece& piece : pieces_) {
      if (piece.is_own != own) continue;
      if (!own) piece.transfer.finish(program);
      consume(whole_.rowwise.rows(program, piece.first, piece.count), piece.first);
    }
  }
}

ops::Operand Gathering::rowwise(Program& program) {
  run(program, before_pieces_);
  for (Piece& piece : pieces_) piece.transfer.finish(program);
  return whole_.rowwise;
}

ops::Quantized Gathering::finish(Program& program) {
  rowwise(program);
  run(program, after_pieces_);
  return whole_;
}

Summation::Summation(Program& program, const ops::Ranks& ranks, DType dtype, const Dims& shape, bool scatters,
                     int64_t pieces, const Writer& write)
    : sum_(program.temporary(dtype, shape)) {
  const Tensor terms = sum_;
  const int64_t rows = shape[0] / ranks.size;
  if (scatters && pieces > 0) {
    cut(ranks, rows, pieces, [&](int64_t owner, int64_t first, int64_t count) {
      const Tensor piece = terms.slice(0, first, count);
      write(piece, first);
      transfers_.emplace_back(program, ranks, Collective::kReduce, piece, piece, owner);
    });
    sum_ = terms.slice(0, ranks.rank * rows, rows);
    is_whole_temporary_ = false;
    return;
  }
  write(terms, 0);
  if (!ranks.sums_products) {
    ensure(!scatters, "terms are not scattered");
    adds_extras_ = ranks.rank == 0;
    return;
  }
  if (scatters) sum_ = program.temporary(dtype, {rows, shape[1]});
  transfers_.emplace_back(program, ranks, scatters ? Collective::kReduceScatter : Collective::kSum, terms,
                          sum_);
}

Tensor Summation::finish(Program& program, std::string_view op, const Tensor& bias, const Tensor& addend) {
  for (ops::Transfer& transfer : transfers_) transfer.finish(program);
  if (!adds_extras_ || (is_whole_temporary_ && !bias && !addend)) return sum_;
  const Tensor rounded_bias = ops::cast(program, bias, sum_.dtype);  // As in a product.
  return ops::materialize(program, ops::bias_dropout_add(program, op, sum_, rounded_bias, {}, addend));
}

}  // namespace ng::layers
