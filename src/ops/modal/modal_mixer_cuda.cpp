#include <algorithm>

#include "ops/modal/modal_mixer_backends.h"

namespace ng::ops {
namespace {

using Args = Arguments<ModalMixerParams>;

constexpr int kMostModesOnTensorCores = 4 * kModalSet;

// The class that scans a tile.
std::string scanner(const ModalMixerParams& p) {
  if (size_of(p.dtype) == 2 && p.modes.count() <= kMostModesOnTensorCores)
    return format("ng::ChunkScanner<{}, {}>", kernel_type(p.dtype), ceil_div(p.modes.count(), kModalSet));
  return format("ng::LaneScanner<{}>", kernel_type(p.dtype));
}

// The class that moves tiles.
std::string tiles(const ModalMixerParams& p, const Team& team) {
  const int64_t taps = p.extent.history + 1;
  if (!team.alone()) return format("ng::TeamTiles<{}, {}, {}>", scanner(p), taps, team.kernel_class());
  return format("ng::RowTiles<{}, {}, {}>", scanner(p), taps,
                p.alignment == kVectorBytes ? "uint4" : "unsigned");
}

Team::Memory team_memory(int64_t modes, bool backward) {
  return [=](const Team& team) {
    return modal_team_bytes(team.warps, team.width, ceil_div(modes, kModalSet), backward);
  };
}

int64_t count_spans(const ModalMixerParams& p) { return p.rows() * p.extent.spans.value; }

Launch forward_sweep(const ModalMixerParams& p, const Team& team, const char* sweep) {
  return team.launch("ops/modal/modal_mixer.cu",
                     format("ng::modal_mixer<{}, ng::Sweep::{}>", tiles(p, team), sweep), p.extent, 1,
                     team_memory(p.modes.count(), false));
}

Launch backward_sweep(const ModalMixerParams& p, const Team& team, const std::string& kernel) {
  return team.launch("ops/modal/modal_mixer_backward.cu", kernel, p.extent, 1,
                     team_memory(p.modes.count(), true));
}

Tensor modes_of_spans(Program& program, const ModalMixerParams& p, int64_t copies) {
  return program.temporary(accumulator_of(p.dtype), {count_spans(p), copies, p.modes.count()});
}

// Has `summarise` find what each span adds to the modes, and chains these into what each starts from.
void plan_seams(Program& program, Args& args, const Launch& summarise, bool backward) {
  args.bind(args->seams, modes_of_spans(program, *args, 1));
  if (args->extent.spans.value == 1) return;
  program.launch(summarise, {args});
  program.launch({"ops/modal/seams.cu",
                  format("ng::chain_seams<{}, {}>", kernel_type(accumulator_of(args->dtype)), backward),
                  args->rows() * args->modes.count(), kWarpSize},
                 {args});
}

void plan_forward(Program& program, const Team& team, Args& args, const char* sweep) {
  plan_seams(program, args, forward_sweep(*args, team, "kSummary"), false);
  if (args->extent.length > kModalSteps) return program.launch(forward_sweep(*args, team, sweep), {args});
  program.launch(
      {"ops/modal/modal_mixer_steps.cu", format("ng::modal_mixer_steps<{}>", kernel_type(args->dtype)),
       ceil_div(args->rows(), kModalStepThreads / kModalStepTeam), kModalStepThreads},
      {args});
}

}  // namespace

// A team's size is limited by the registers that each warp needs.
Team choose_modal_team(const Target& target, const Tensor& x, int64_t modes, bool backward) {
  if (modes > kMostModesOnTensorCores || x.size(2) <= kModalSteps) return {};
  return Team::choose(target, x, x.size(1) / 3, backward || modes > kModalSet ? 8 : 16,
                      team_memory(modes, backward));
}

// Spans cost a second sweep over half of the inputs, so rows stay whole if they keep most of the GPU busy.
int64_t choose_modal_span(const Target& target, int64_t rows, int64_t length) {
  constexpr int64_t kEnoughWarps = 5;  // To a multiprocessor.
  constexpr int64_t kWantedWarps = 24;
  constexpr int64_t kLeastTiles = 4;
  const int64_t spans =
      rows >= kEnoughWarps * target.multiprocessors ? 1 : kWantedWarps * target.multiprocessors / rows;
  return kModalTile * std::max(kLeastTiles, ceil_div(length, kModalTile * spans));
}

void modal_mixer_cuda(Program& program, const Team& team, Args args, bool with_final) {
  plan_forward(program, team, args, with_final ? "kOutputAndState" : "kOutput");
}

void modal_checkpoints_cuda(Program& program, const Team& team, Args args) {
  plan_forward(program, team, args, "kStates");
}

Tensor modal_summary_cuda(Program& program, const Team& team, Args args, bool backward) {
  Tensor added = modes_of_spans(program, *args, 1);
  args.bind(args->seams, added);
  program.launch(team.launch("ops/modal/modal_summary.cu",
                             format("ng::modal_summary<{}, {}>", tiles(*args, team), backward), args->extent,
                             1, team_memory(args->modes.count(), backward)),
                 {args});
  return added;
}

void modal_mixer_backward_cuda(Program& program, const Team& team, Args args, bool with_final) {
  const std::string mover = tiles(*args, team);
  plan_seams(program, args,
             backward_sweep(*args, team, format("ng::modal_mixer_backward_summary<{}>", mover)), true);
  args.bind(args->scratch, modes_of_spans(program, *args, 2));
  program.launch(backward_sweep(*args, team, format("ng::modal_mixer_backward<{}, {}>", mover, with_final)),
                 {args});
}

}  // namespace ng::ops
