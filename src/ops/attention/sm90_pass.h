// Hopper's pipelined kernels for dense attention, forward and backward.
#pragma once

#include "ops/attention/attention_pass.h"
#include "ops/attention/sm90_params.h"
#include "runtime/arguments.h"

namespace ng::ops::sm90 {

// Whether they can serve and are the fastest.
bool suits(const Target& target, const AttentionPass& pass);
// Whether they read or write it as it lies.
bool takes(const Tensor& tensor);
void plan(Program& program, const AttentionPass& pass, const Arguments<AttentionParams>& args);

// The parts of those for each direction.
bool suits_forward(const Target& target, const AttentionPass& pass);
bool suits_backward(const Target& target, const AttentionPass& pass);
void plan_forward(Program& program, const AttentionPass& pass, const Arguments<AttentionParams>& args);
void plan_backward(Program& program, const AttentionPass& pass, const Arguments<AttentionParams>& args);

pipelined::Reach reach_of(const AttentionPass& pass);
// For `rows` rows of one of these heads.
ng::Window window_on(const Target& target, const Tensor& heads, int rows);
// The instance of a kernel for these heads.
std::string instance(std::string_view kernel, const Tensor& heads);

}  // namespace ng::ops::sm90
