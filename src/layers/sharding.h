// Tensor and sequence parallelism: how the ranks share a linear stage, and how its matrices travel.
//
//                    forward                              backward
//   kColumns   [gather x], multiply          multiply, sum the gradients of x [and scatter them]
//   kRows      multiply, sum y [and scatter it]          [gather the gradient of y], multiply
//
// The steps in brackets are those of sequence parallelism.
#pragma once

#include <functional>
#include <vector>

#include "ops/collective/collective.h"
#include "ops/quantize/operand.h"

namespace ng::layers {

// What each rank has a share of: the output features, or the input features.
enum class Split : uint8_t { kNone, kColumns, kRows };

// What a rank holds of a matrix.
enum class Share : uint8_t { kAll, kRows, kColumns };

struct Sharding {
  ops::Ranks ranks;
  Split split = Split::kNone;
  bool sequence = false;  // Where features are whole, each rank has a share of the first axis.
  // With `sequence`: cut the product and its collective into so many pieces for each rank, so that one piece
  // is multiplied while another travels. With 0 they run one after the other.
  int64_t forward_pieces = 0;
  int64_t backward_pieces = 0;

  // These also hold for the gradients.
  Share input() const { return share(Split::kRows); }
  Share output() const { return share(Split::kColumns); }

 private:
  Share share(Split by_features) const {
    if (split == by_features) return Share::kColumns;
    return split != Split::kNone && sequence ? Share::kRows : Share::kAll;
  }
};

// Whether the codes that the ranks give their `rows` rows are those that the whole matrix would get.
bool gathers_exactly(const ops::Quantizer& quantizer, int64_t rows);

// The all-gather of a matrix's rows, as codes or as values. It runs until finish().
class Gathering {
 public:
  using Consumer = std::function<void(const ops::Operand& rows, int64_t first)>;

  // `wanted` names the orientations. Unless its scales are those of blocks, only own.rowwise is read and
  // sent.
  Gathering(Program& program, ops::Ranks ranks, const ops::Quantized& own, const ops::Usage& wanted,
            int64_t pieces);

  int64_t rows() const { return whole_.rowwise.data.rows(); }
  bool has_pieces() const { return !pieces_.empty(); }
  // Hands on each piece of the rowwise form once it has arrived, the rank's own first.
  void for_each_piece(Program& program, const Consumer& consume);
  // The rowwise form, while the other may still travel.
  ops::Operand rowwise(Program& program);
  ops::Quantized finish(Program& program);

 private:
  using Step = std::function<void(Program&)>;
  struct Piece {
    int64_t first;
    int64_t count;
    bool is_own;
    ops::Transfer transfer;
  };

  void gather_rowwise(Program& program, const ops::Operand& own, int64_t pieces);
  void gather_columnwise(Program& program, const ops::Operand& own);
  void transpose_rowwise(Program& program);
  // Starts to fill `whole` with the ranks' parts, side by side along `axis`, and returns the rest of the
  // work.
  Step join(Program& program, const Tensor& part, const Tensor& whole, int axis) const;

  ops::Ranks ranks_;
  ops::Quantized whole_;
  std::vector<Piece> pieces_;
  std::vector<Step> before_pieces_;
  std::vector<Step> after_pieces_;
};

// The sum over the ranks of a matrix that each one computes. It runs until finish().
class Summation {
 public:
  // Writes this rank's terms for the rows from `first` on.
  using Writer = std::function<void(const Tensor& out, int64_t first)>;

  // With `scatters`, each rank gets only its share of the rows.
  Summation(Program& program, const ops::Ranks& ranks, DType dtype, const Dims& shape, bool scatters,
            int64_t pieces, const Writer& write);

  // A new matrix that holds the sum, plus the two terms that are to be added once, where they are present.
  Tensor finish(Program& program, std::string_view op, const Tensor& bias, const Tensor& addend);

 private:
  Tensor sum_;
  bool is_whole_temporary_ = true;
  bool adds_extras_ = true;  // Where the framework sums, only one rank's terms have them.
  std::vector<ops::Transfer> transfers_;
};

}  // namespace ng::layers
