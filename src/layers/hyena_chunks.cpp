#include "layers/hyena_chunks.h"

#include <algorithm>
#include <string>
#include <utility>

#include "ops/collective/collective.h"
#include "ops/conv/combine.h"
#include "ops/copy/copy.h"
#include "ops/modal/carry.h"

namespace ng::layers {
namespace {

// [batch, 2, channels, chunk], of a signal and of a folded tensor.
Tensor halves_of_signal(const Tensor& signal) {
  return signal.view({signal.size(0), signal.size(1), 2, signal.size(2) / 2}).transposed(1, 2);
}
Tensor halves_of(const Tensor& folded) {
  return folded.view({folded.size(0) / 2, 2, folded.size(1), folded.size(2)});
}

}  // namespace

std::optional<HyenaChunks> HyenaChunks::of(Pass& pass, const ops::Ranks& ranks, const Tensor& x) {
  if (!ranks) return std::nullopt;
  pass.calls_back = true;
  const int64_t length = x.size(2);
  ops::compare_shapes(pass.program, pass.op, "the mixer's input, as [sequence, batch, channels],", ranks,
                      {length, x.size(0), x.size(1)});
  if (length % 2 != 0) {
    // Only after the comparison, in which ranks that have an even length would otherwise be left waiting.
    pass.program.add({}, [op = pass.op, length, size = ranks.size](void** /*arguments*/, Stream /*stream*/) {
      fail(Fault::kInvalidArgument,
           "{}: the input has {} tokens in a sequence, but each rank of cp_group holds two equal chunks. Pad "
           "the whole sequence to a multiple of {}.",
           op, length, 2 * size);
    });
  }
  if (length % 2 != 0 || x.numel() == 0) return std::nullopt;
  return HyenaChunks(ranks, length / 2);
}

Tensor HyenaChunks::folded_input(Program& program, const Tensor& signal) const {
  if (!signal) return {};
  return ops::reshape(program, halves_of_signal(signal), {2 * signal.size(0), signal.size(1), length_});
}

Tensor HyenaChunks::folded_output(Program& program, const Tensor& signal) const {
  if (!signal) return {};
  const Dims shape{2 * signal.size(0), signal.size(1), length_};
  const std::optional<Tensor> view = halves_of_signal(signal).try_view(shape);
  return view ? *view : program.temporary(signal.dtype, shape);
}

void HyenaChunks::unfold(Program& program, const Tensor& folded, const Tensor& signal) {
  if (folded.buffer != signal.buffer) ops::copy(program, halves_of(folded), halves_of_signal(signal));
}

// A halo that is longer than a chunk has parts from several, each straight from its owner. A round joins the
// chunks of one half to those of one half that lie `hop` later, so it gives a rank one message each way at
// most, and ranks that go through the rounds in order cannot block each other.
std::vector<HyenaChunks::Round> HyenaChunks::rounds(int64_t history) const {
  const int64_t size = ranks_.size;
  const auto end = [&](int64_t own_half, int64_t step, int64_t other_half) -> std::optional<End> {
    const int64_t other = own_chunk(own_half) + step;
    if (other < other_half * size || other >= (other_half + 1) * size) return std::nullopt;
    return End{own_half, std::min(other, 2 * size - 1 - other)};
  };
  std::vector<Round> all;
  for (int64_t hop = 1, missing = history; hop < 2 * size && missing > 0; ++hop, missing -= length_) {
    const int64_t count = std::min(missing, length_);
    for (const auto& [from, to] : {std::pair{0, 0}, {0, 1}, {1, 1}})
      all.push_back({missing - count, count, end(from, hop, to), end(to, -hop, from)});
  }
  return all;
}

void HyenaChunks::exchange(Program& program, const Tensor& signal, const Tensor& halos, bool backward) const {
  struct Delivery {
    ops::Transfer transfer;
    Tensor message;
    Tensor destination;
  };
  std::vector<Delivery> deliveries;
  for (const auto& [first, count, tail, halo] : rounds(halos.size(2))) {
    Tensor source =
        tail ? halves_of(signal).select(1, tail->half).slice(2, length_ - count, count) : Tensor{};
    Tensor destination = halo ? halves_of(halos).select(1, halo->half).slice(2, first, count) : Tensor{};
    int64_t to = tail ? tail->peer : -1;
    int64_t from = halo ? halo->peer : -1;
    if (backward) {
      std::swap(source, destination);
      std::swap(to, from);
    }
    if (to == ranks_.rank) {
      deliveries.push_back({{}, source, destination});
    } else if (source || destination) {
      const Tensor message = destination ? program.temporary(signal.dtype, destination.shape) : Tensor{};
      deliveries.push_back(
          {ops::Transfer::send_receive(program, ranks_, ops::dense(program, source), to, message, from),
           message, destination});
    }
  }
  for (auto& [transfer, message, destination] : deliveries) {
    transfer.finish(program);
    if (!destination) continue;
    backward ? ops::combine(program, message, {}, destination, destination)
             : ops::copy(program, message, destination);
  }
}

Tensor HyenaChunks::fetch_halos(Program& program, const Tensor& x, int64_t history) const {
  if (history == 0) return {};
  Tensor halos = program.temporary(x.dtype, x.shape.with_last(history));
  if (own_chunk(0) * length_ < history) ops::fill_zero(program, halos);
  exchange(program, x, halos, false);
  return halos;
}

void HyenaChunks::return_halos(Program& program, const Tensor& grad_halos, const Tensor& grad_x) const {
  if (grad_halos) exchange(program, grad_x, grad_halos, true);
}

// The sequence goes out through the ranks' first chunks and comes back through their second ones. In reverse
// it does the same with the halves exchanged.
Tensor HyenaChunks::join_modes(Program& program, const Tensor& log_poles, const Tensor& added,
                               bool backward) const {
  const int64_t size = ranks_.size;
  const int64_t rank = ranks_.rank;
  const int64_t out = backward ? 1 : 0;
  const Tensor everyones = ops::all_gather(program, ranks_, added)
                               .view({size, added.size(0) / 2, 2, added.size(1), added.size(2)});
  const Tensor outward = everyones.select(2, out);
  const Tensor homeward = everyones.select(2, 1 - out).flipped(0);
  Tensor joined = program.temporary(added.dtype, added.shape);
  const Tensor earlier = halves_of(joined).select(1, out);
  const Tensor later = halves_of(joined).select(1, 1 - out);
  ops::carry_modes(program, log_poles, {}, {outward.slice(0, 0, rank), length_}, earlier);
  ops::carry_modes(program, log_poles, earlier, {outward.slice(0, rank, size - rank), length_}, later);
  ops::carry_modes(program, log_poles, later, {homeward.slice(0, 0, size - 1 - rank), length_}, later);
  return joined;
}

}  // namespace ng::layers
