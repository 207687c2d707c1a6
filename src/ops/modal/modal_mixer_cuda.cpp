#include <algorithm>

#include "ops/modal/modal_mixer_backends.h"

namespace ng::ops {
namespace {

constexpr int kWarp = 32;
constexpr int64_t kMostSteps = 8;
constexpr int64_t kMostModesOnTensorCores = 4 * kModalSet;

// The class that scans a tile.
std::string scanner(const ModalMixerParams& p) {
  if (size_of(p.dtype) == 2 && p.modes.count <= kMostModesOnTensorCores)
    return format("ng::ChunkScanner<{}, {}>", kernel_type(p.dtype), ceil_div(p.modes.count, kModalSet));
  return format("ng::LaneScanner<{}>", kernel_type(p.dtype));
}

Launch over_segments(const char* file, const char* kernel, const ModalMixerParams& p, const char* more = "") {
  return {file, format("ng::{}<{}, {}{}>", kernel, scanner(p), p.taps, more),
          p.batch * p.channels * p.segments, kWarp};
}

// Has `summarise` find what each segment adds to the modes, and chains these into what each starts from.
void plan_seams(Program& program, Arguments<ModalMixerParams>& args, const Launch& summarise, bool backward) {
  const DType real = accumulator_of(args->dtype);
  const int64_t scans = args->batch * args->channels * args->modes.count;
  args.bind(args->seams, program.temporary(real, {scans * args->segments}));
  if (args->segments == 1) return;
  program.launch(summarise, {args});
  program.launch(
      {"ops/modal/seams.cu",
       format("ng::chain_seams<{}, {}>", kernel_type(real), backward ? "true" : "false"), scans, kWarp},
      {args});
}

}  // namespace

// Segments cost a second sweep over half of the inputs, so rows that keep the memory busy stay whole.
void cut_into_segments(const Target& target, ModalMixerParams& p) {
  constexpr int64_t kWarpsToSaturate = 6;
  constexpr int64_t kWarpsToFill = 12;
  constexpr int64_t kLeastTiles = 4;
  const int64_t rows = p.batch * p.channels;
  const int64_t wanted =
      rows >= kWarpsToSaturate * target.multiprocessors ? 1 : kWarpsToFill * target.multiprocessors / rows;
  p.segment_tiles = std::max(kLeastTiles, ceil_div(p.tiles(), wanted));
  p.segments = ceil_div(p.tiles(), p.segment_tiles);
}

void modal_mixer_cuda(Program& program, Arguments<ModalMixerParams> args, bool output) {
  const auto sweep = [&](const char* kind) {
    return over_segments("ops/modal/modal_mixer.cu", "modal_mixer", *args, kind);
  };
  plan_seams(program, args, sweep(", ng::Sweep::kSummary"), false);
  if (args->length > kMostSteps)
    return program.launch(sweep(output ? ", ng::Sweep::kOutput" : ", ng::Sweep::kStates"), {args});
  program.launch(
      {"ops/modal/modal_mixer_steps.cu", format("ng::modal_mixer_steps<{}>", kernel_type(args->dtype)),
       ceil_div(args->batch * args->channels, kModalStepThreads / kModalStepTeam), kModalStepThreads},
      {args});
}

void modal_mixer_backward_cuda(Program& program, Arguments<ModalMixerParams> args) {
  constexpr const char* kFile = "ops/modal/modal_mixer_backward.cu";
  plan_seams(program, args, over_segments(kFile, "modal_mixer_backward_summary", *args), true);
  program.launch(over_segments(kFile, "modal_mixer_backward", *args), {args});
}

}  // namespace ng::ops
