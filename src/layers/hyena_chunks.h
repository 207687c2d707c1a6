// Context parallelism for a Hyena mixer. Rank r of P holds chunks r and 2P - 1 - r of each sequence.
//
// The chunks become rows of the batch, and the mixer runs on them once, from the states that the chunks
// before them would have left. No rank needs another's result for that: a halo is samples of the input, and
// the modes are linear. Backward sends the states' gradients the other way.
#pragma once

#include <optional>
#include <vector>

#include "layers/pass.h"
#include "ops/collective/ranks.h"

namespace ng::layers {

class HyenaChunks {
 public:
  // Plans the check that the ranks' shares `x` are alike. It gives nothing if they have nothing to exchange.
  static std::optional<HyenaChunks> of(Pass& pass, const ops::Ranks& ranks, const Tensor& x);

  // [batch, channels, 2 * chunk] as [batch * 2, channels, chunk]. These make a temporary only where no view
  // will do, and pass an absent tensor through. The rest of the class takes folded tensors.
  Tensor folded_input(Program& program, const Tensor& signal) const;
  Tensor folded_output(Program& program, const Tensor& signal) const;
  static void unfold(Program& program, const Tensor& folded, const Tensor& signal);

  // The `history` samples before each chunk.
  Tensor fetch_halos(Program& program, const Tensor& x, int64_t history) const;
  // Adds their gradient to that of the chunks they came from.
  void return_halos(Program& program, const Tensor& grad_halos, const Tensor& grad_x) const;

  // From what each chunk adds to the modes, those at its start. Backward, their gradient at its end.
  Tensor join_modes(Program& program, const Tensor& log_poles, const Tensor& added, bool backward) const;

 private:
  // This rank's end of a message: which of its chunks it concerns, and the rank at the other end.
  struct End {
    int64_t half;
    int64_t peer;
  };
  // Samples that go from the end of some chunks to [first, first + count) of later ones' halos.
  struct Round {
    int64_t first;
    int64_t count;
    std::optional<End> tail;
    std::optional<End> halo;
  };

  HyenaChunks(ops::Ranks ranks, int64_t length) : ranks_(std::move(ranks)), length_(length) {}

  int64_t own_chunk(int64_t half) const {
    return half == 0 ? ranks_.rank : 2 * ranks_.size - 1 - ranks_.rank;
  }
  std::vector<Round> rounds(int64_t history) const;
  void exchange(Program& program, const Tensor& signal, const Tensor& halos, bool backward) const;

  ops::Ranks ranks_;
  int64_t length_;  // Of a chunk.
};

}  // namespace ng::layers
