// A program together with what a framework needs to connect it: which outputs are results, which are
// gradients of which arguments, and how to plan the pass that follows.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ops/quantize/scale_update.h"
#include "runtime/program.h"

namespace ng::layers {

// What one linear stage takes in a backward pass. These may change after the forward pass, so it does not
// hold them.
struct LinearBackwardArguments {
  ops::ScaleState state;  // Delayed scaling's, for gradients.
  // If any, one for each weight: its gradient goes there, and is not an output.
  std::vector<Tensor> accumulators;
  bool overwrite = false;    // Replace the accumulators' contents, and do not add to them.
  Tensor random_state;       // If the gradient is rounded stochastically.
  std::vector<Tensor> logs;  // As in Inspection.
};

struct BackwardArguments {
  std::vector<Tensor> gradients;                  // One for each result.
  std::vector<LinearBackwardArguments> linears;   // One for each linear stage, in forward order.
  std::vector<ops::ScaleState> attention_states;  // Delayed scaling's, for FP8 attention.
};

class Pass {
 public:
  using Follower = std::function<void(Pass&, const BackwardArguments&)>;

  // Rows [first_row, first_row + rows) of an output, or all of it if `rows` is negative.
  struct Gradient {
    int argument;  // A slot of the forward pass.
    int output;
    int64_t first_row;
    int64_t rows;
  };

  // `differentiated` says which arguments want gradients.
  Pass(std::string name, const Target& target, std::vector<bool> differentiated)
      : op(std::move(name)), title(op), program(target), differentiated_(std::move(differentiated)) {}
  // The pass that `earlier.follower` is to plan.
  static Pass after(const Pass& earlier);

  // False for an absent tensor.
  bool wants_gradient(const Tensor& argument) const;
  bool wants_gradient(std::span<const Tensor> arguments) const;

  // Each takes a whole temporary, and makes it an output.
  void add_result(const Tensor& value) { results.push_back(program.publish(value)); }
  void add_report(const Tensor& value) { reports.push_back(program.publish(value)); }
  void add_weight_cache(const Tensor& storage) { weight_caches.push_back(program.publish(storage)); }
  // Does nothing unless the gradient is wanted; converts it to the argument's type and shape.
  void add_gradient(const Tensor& argument, const Tensor& value);
  // Room for the gradient of a tensor like `like`, if it is wanted.
  Tensor room_for_gradient(const Tensor& like, bool wanted);
  // Room for the gradient of `argument`, already connected to it, if that is wanted.
  Tensor new_gradient(const Tensor& argument);
  // For arguments that were stacked along their first axis.
  void add_gradient(std::span<const Tensor> parts, const Tensor& value);

  std::string op;     // The name for messages.
  std::string title;  // That in a profile.
  Program program;
  std::vector<int> results;
  std::vector<int> reports;        // Results that have no gradient.
  std::vector<int> weight_caches;  // In the order of the linear stages that fill one.
  std::vector<Gradient> gradients;
  // Plans the backward pass after a forward one, and delayed weight gradients after that. Empty if there is
  // none.
  Follower follower;
  // For each attention, names its back end in the forward or the backward pass. Empty if there is no such
  // pass.
  std::vector<std::function<std::string(bool backward)>> attention_backends;
  // Its steps may call the framework, and so other passes. No graph can replay that.
  bool calls_back = false;

 private:
  std::vector<bool> differentiated_;
};

}  // namespace ng::layers
