#pragma once

#include <initializer_list>

#include "ops/conv/conv_params.h"
#include "ops/conv/team.h"
#include "runtime/program.h"

namespace ng::ops {

void conv_cpu(const ConvParams& p);
void conv_backward_cpu(const ConvParams& p);
void b2b_cpu(const B2bParams& p);
void b2b_backward_cpu(const B2bParams& p);

enum class ConvKernel : uint8_t {
  kCpu,
  kColumns,  // column_conv.cu
  kShort,    // short_conv.cu
  kLong,     // long_conv.cu
};

// How one direction of a convolution runs.
struct ConvMethod {
  ConvKernel kernel;
  int64_t taps;
  DType dtype;
  bool packed;
  int width = 1;  // For kColumns: the channels that a thread takes.
  Team team;      // For kLong.

  static ConvMethod choose(const Target& target, const Tensor& x, int64_t taps, bool packed);
  // The axis of unit stride.
  int axis() const { return kernel == ConvKernel::kColumns ? 1 : team.axis(); }
  // Sets the width from the signals that the kernel will touch, and cuts their rows into spans.
  ConvExtent divide(const Target& target, std::initializer_list<Tensor> signals, bool backward,
                    bool has_state);

  void forward(Program& program, const Arguments<ConvParams>& args) const;
  void backward(Program& program, const Arguments<ConvParams>& args, bool wants_input,
                bool wants_parameters) const;
};

// The spans of a kernel over the rows of `y`.
ConvExtent divide_rows(const Target& target, const Team& team, const Tensor& y, int64_t history,
                       bool backward, bool has_state);

Team choose_b2b_team(const Target& target, const Tensor& x, int64_t projection_taps, int64_t mixer_taps,
                     bool backward);
void b2b_cuda(Program& program, const Team& team, const Arguments<B2bParams>& args, bool backward);

}  // namespace ng::ops
