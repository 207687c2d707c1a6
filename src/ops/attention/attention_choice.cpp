// Which back end runs a pass: Hopper's own kernels where they suit; otherwise cuDNN wherever cudnn_rules.cpp
// has no objection and cuDNN itself has none; and the tiled kernels elsewhere.
//
// All back ends store the same log_sum_exp, so backward need not follow forward. Dropout is the exception,
// because cuDNN draws its own mask.
#include <utility>

#include "ops/attention/attention_backends.h"
#include "ops/attention/sm90_pass.h"
#include "runtime/immortal.h"

namespace ng::ops {
namespace {

bool tiled_kernels_take(const Tensor& tensor) { return tensor.has_contiguous_rows(); }

AttentionChoice tiled(std::string reason) {
  return {.layouts = {tiled_kernels_take, tiled_kernels_take}, .reason = std::move(reason)};
}

enum class Trial : uint8_t {
  kAsk,       // Whether cuDNN would serve contiguous tensors. Nothing is compiled.
  kAsGiven,   // On the layouts that the graph takes, and contiguous copies of the rest.
  kOnCopies,  // On contiguous tensors.
};

// The choice has no reason if cuDNN will have the pass.
AttentionChoice try_cudnn(const Target& target, AttentionPass pass, Trial trial) {
  static auto& steady = immortal<cudnn::SteadySizes>();
  if (const char* limit = cudnn::limit_of(pass)) return tiled(limit);
  if (!target.has_device()) return tiled("cuDNN needs the device in order to plan");
  try {
    const cudnn::Setting setting{target.capability, cudnn::version()};
    const cudnn::Form form = cudnn::form_of(setting, pass, steady);
    if (const char* objection = cudnn::objection_to(setting, pass, form)) return tiled(objection);

    const cudnn::Layouts layouts = trial == Trial::kAsGiven
                                       ? cudnn::layouts_of(setting, pass, form)
                                       : cudnn::Layouts{cudnn::is_dense, cudnn::is_dense};
    const cudnn::Problem problem = cudnn::problem_of(cudnn::as_taken(std::move(pass), layouts), form);
    if (trial != Trial::kAsk) return {layouts, cudnn::build(target.device, problem), form};
    cudnn::check_support(target.device, problem);
    return {layouts};
  } catch (const Error& error) {
    if (error.fault() != Fault::kUnsupported && error.fault() != Fault::kMissingLibrary) throw;
    return tiled(error.what());
  }
}

AttentionChoice fastest(const Target& target, std::string_view op, const AttentionPass& pass) {
  if (!target.cuda) return tiled("cuDNN needs a GPU");
  if (pass.dropout == 0) return try_cudnn(target, pass, Trial::kAsGiven);

  // Forward, its recomputation and backward all ask the same question, in which no layout has a part. Forward
  // cannot know whether the bias will have a gradient.
  for (const bool backward : {true, false}) {
    AttentionPass model = AttentionPass::model(pass, backward);
    if (backward) model.gradients.bias = pass.bias;
    AttentionChoice choice = try_cudnn(target, std::move(model), Trial::kAsk);
    if (!choice.reason.empty()) return choice;
  }
  AttentionChoice choice = try_cudnn(target, pass, Trial::kAsGiven);
  if (!choice.graph) choice = try_cudnn(target, pass, Trial::kOnCopies);
  if (!choice.graph) {
    fail(Fault::kUnsupported,
         "{}: cuDNN serves this dropout in training, but not this pass ({}). Set the dropout to 0, or "
         "ask for the tiled back end.",
         op, choice.reason);
  }
  return choice;
}

}  // namespace

AttentionChoice choose_attention(const Target& target, std::string_view op, const AttentionPass& pass) {
  if (pass.backend == AttentionBackend::kTiled) return tiled("it was asked for");
  if (pass.backend == AttentionBackend::kFastest && sm90::suits(target, pass))
    return {.layouts = {sm90::takes, sm90::takes}, .pipelined = true};
  AttentionChoice choice = fastest(target, op, pass);
  if (pass.backend == AttentionBackend::kCudnn && !choice.graph) {
    fail(Fault::kUnsupported, "{}: cuDNN was asked for, but {}. Let the library choose.", op, choice.reason);
  }
  return choice;
}

}  // namespace ng::ops
