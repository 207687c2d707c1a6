// Brings tensors to the direct convolutions' kernels.
#pragma once

#include <string_view>

#include "ops/conv/conv_params.h"
#include "runtime/program.h"

namespace ng::ops {

// A signal that is present and real, with a number of channels that kernels can count.
void check_signal(std::string_view op, const Tensor& x);

// The gradient of the argument `name` is like it, and is wanted only if that is present.
void check_gradient(std::string_view op, std::string_view name, const Tensor& gradient,
                    const Tensor& argument);

// Zeroes those that are present: the gradients of a convolution with no results.
void fill_each_with_zero(Program& program, std::initializer_list<Tensor> gradients);

// A filter's rows and taps. A vector has one tap.
Tensor as_filter(const Tensor& parameter);

template <class Params>
void bind(Arguments<Params>& args, SignalRef& field, const Tensor& signal) {
  if (!signal) return;
  field = {nullptr, signal.stride(0), signal.stride(1), signal.stride(2)};
  args.bind(field.data, signal);
}

template <class Params>
void bind(Arguments<Params>& args, StatefulRef& field, const Tensor& signal, const Tensor& state) {
  bind(args, field.now, signal);
  bind(args, field.before, state && state.numel() > 0 ? state : Tensor{});
}

template <class Params>
void bind(Arguments<Params>& args, FilterRef& field, const Tensor& parameter, int64_t channels) {
  field.group = Divisor::of(1);
  if (!parameter) return;
  const Tensor filter = as_filter(parameter);
  field = {
      nullptr,     filter.stride(0), filter.stride(1), filter.size(1), Divisor::of(channels / filter.size(0)),
      filter.dtype};
  args.bind(field.data, filter);
}

// Spans of `span` samples from `begin` on cover each row of `y`.
ConvExtent extent_of(const Tensor& y, int64_t history, int64_t begin, int64_t span);

// The shares of a parameter's gradient, which may be absent.
class PartialSums {
 public:
  PartialSums(Program& program, const Tensor& gradient, int64_t channels, const ConvExtent& extent);

  template <class Params>
  void bind(Arguments<Params>& args, PartialsRef& field) const {
    field = layout_;
    if (partials_)
      args.bind(field.data, partials_.slice(1, layout_.tap_stride < 0 ? layout_.taps - 1 : 0, 1));
  }

  // Adds them up, after the kernel that leaves them.
  void finish(Program& program) const;

 private:
  Tensor gradient_;  // With its taps in memory order.
  Tensor partials_;
  PartialsRef layout_{.group = Divisor::of(1)};
};

// Kernels want unit stride along one axis of a signal: time, or the channels.
class UnitStride {
 public:
  UnitStride(Program& program, int axis) : program_(program), axis_(axis) {}

  // These give the tensor itself if it will do, and pass an absent one through.
  Tensor input(const Tensor& signal) const;
  Tensor output(const Tensor& signal);
  // Sees that the outputs end up where they belong.
  void finish() const;

 private:
  Tensor stand_in(const Tensor& signal) const;

  Program& program_;
  int axis_;
  std::vector<std::pair<Tensor, Tensor>> copies_;
};

}  // namespace ng::ops
