// Which back end runs a pass: cuDNN wherever it is known to be right, and the tiled kernels elsewhere.
//
// All back ends store the same log_sum_exp, so backward need not follow forward. Dropout is the exception,
// because cuDNN draws its own mask.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/attention/attention_backends.h"

namespace ng::ops {
namespace {

// cuDNN is not trusted with offsets that overflow 32 bits, nor with more than a grid's short axes hold.
constexpr int64_t kMostElements = std::numeric_limits<int32_t>::max();
constexpr int64_t kMostSequencesOrHeads = 65535;
constexpr int64_t kMostDeterministicWorkspace = int64_t{256} << 20;

bool tiled_kernels_take(const Tensor& tensor) { return tensor.has_contiguous_rows(); }

bool is_dense(const Tensor& tensor) {
  return tensor.is_contiguous() && tensor.view({tensor.numel()}).has_aligned_rows();
}

bool cudnn_takes(const Tensor& tensor) {
  if (tensor.rank() != 4) return is_dense(tensor);
  int64_t span = 1;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) < 0) return false;
    span += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  return tensor.has_aligned_rows() && !tensor.may_overlap() && span <= kMostElements;
}

// What rules cuDNN out on this GPU, whatever its version, or null.
const char* cudnn_limit(const Target& target, const AttentionPass& pass) {
  const Tensor& query = pass.query;
  const int64_t head_size = std::max(query.cols(), pass.value.cols());
  const int generation = target.capability / 10;
  const bool drops = pass.dropout != 0;
  if (query.dtype == DType::kFloat32) return "cuDNN has no float32 attention";
  if (!pass.is_plain()) return "only a causal mask is passed to cuDNN";
  if (!target.has_device()) return "cuDNN needs the device in order to plan";
  if (query.numel() == 0 || pass.value.numel() == 0) return "a tensor is empty";
  if (query.cols() % 8 != 0 || pass.value.cols() % 8 != 0) return "a head size is not a multiple of 8";
  if (head_size > 256) return "a head size is over 256";
  if (pass.is_backward() && head_size > 128 && generation < 9) return "a head size is over 128";
  if (std::max(query.size(0), query.size(2)) > kMostSequencesOrHeads) {
    return "there are over 65,535 sequences or heads";
  }
  if (std::max(query.size(1), pass.key.size(1)) * query.size(0) * query.size(2) * head_size > kMostElements) {
    return "a tensor, or cuDNN's copy of it for each query head, has 2^31 elements or more";
  }
  if (pass.key.size(1) == 1) return "there is one key";
  if (query.size(1) == 1 && (pass.window.is_bounded() || drops || pass.log_sum_exp)) {
    return "cuDNN serves a single query only in unmasked inference";
  }
  if (pass.scale <= 0) return "the scale is not positive";
  if (pass.dropout == 1) return "the dropout is 1";
  if (generation >= 10 && std::fmod(pass.dropout, 0.0625F) != 0) {
    return "cuDNN would round the dropout to a multiple of 1/16";
  }
  if (pass.is_backward() && pass.deterministic && generation != 9 && generation != 10) {
    return "cuDNN has no deterministic backward for this GPU";
  }
  return nullptr;
}

// A known fault of this version that the pass would meet, or null.
const char* cudnn_fault(int64_t version, const AttentionPass& pass) {
  if (version < 90501) return "cuDNN before 9.5.1 ignores the strides of grad_out";
  if (version >= 91300 && version < 91500 && !pass.is_backward() && !pass.window.is_bounded()) {
    return "cuDNN 9.13 and 9.14 give NaN without a causal mask";
  }
  if (version <= 91500 && pass.is_backward() &&
      (pass.query.size(1) % 128 != 0 || pass.key.size(1) % 128 != 0)) {
    return "up to cuDNN 9.15.0, backward breaks CUDA graphs unless the lengths are multiples of 128";
  }
  return nullptr;
}

AttentionChoice tiled(std::string reason) { return {tiled_kernels_take, nullptr, std::move(reason)}; }

// cuDNN, on the layouts that pass `takes` and contiguous copies of the rest, if it will have the pass.
AttentionChoice try_cudnn(const Target& target, AttentionPass pass, LayoutTest takes) {
  if (const char* limit = cudnn_limit(target, pass)) return tiled(limit);
  for (const auto& tensors : {pass.inputs(), pass.outputs()}) {
    for (Tensor* tensor : tensors) {
      if (!takes(*tensor)) tensor->strides = contiguous_strides(tensor->shape);
    }
  }
  try {
    if (const char* fault = cudnn_fault(cudnn::version(), pass)) return tiled(fault);
    std::shared_ptr<const cudnn::Graph> graph = cudnn::build(target.device, pass);
    if (pass.is_backward() && pass.deterministic && cudnn::version() < 92500 &&
        cudnn::workspace_bytes(*graph) > kMostDeterministicWorkspace) {
      return tiled("cuDNN's deterministic backward, whose workspace is quadratic, would take over 256 MiB");
    }
    return {takes, std::move(graph)};
  } catch (const Error& error) {
    if (error.fault() != Fault::kUnsupported && error.fault() != Fault::kMissingLibrary) throw;
    return tiled(error.what());
  }
}

AttentionChoice fastest(const Target& target, const AttentionPass& pass) {
  if (!target.cuda) return tiled("cuDNN needs a GPU");
  if (pass.dropout == 0) return try_cudnn(target, pass, cudnn_takes);

  // Forward, its recomputation and backward all ask the same question, in which no layout has a part.
  for (const bool backward : {true, false}) {
    AttentionChoice choice = try_cudnn(target, AttentionPass::model(pass, backward), is_dense);
    if (!choice.graph) return choice;
  }
  AttentionChoice choice = try_cudnn(target, pass, cudnn_takes);
  if (!choice.graph) choice = try_cudnn(target, pass, is_dense);
  if (!choice.graph) {
    fail(Fault::kUnsupported,
         "attention: cuDNN serves this dropout only in training ({}). Set the dropout to 0, or compute "
         "gradients.",
         choice.reason);
  }
  return choice;
}

}  // namespace

AttentionChoice choose_attention(const Target& target, const AttentionPass& pass) {
  if (pass.backend == AttentionBackend::kTiled) return tiled("it was asked for");
  AttentionChoice choice = fastest(target, pass);
  if (pass.backend == AttentionBackend::kCudnn && !choice.graph) {
    fail(Fault::kUnsupported, "attention: cuDNN was asked for, but {}. Let the library choose.",
         choice.reason);
  }
  return choice;
}

}  // namespace ng::ops
