// Attention on tensors in a caller's layout, with the gradients of its bias and its sinks. It is a pass of
// its own, and the core of an attention block.
#pragma once

#include <optional>
#include <string>

#include "layers/cached_step.h"
#include "layers/pass.h"
#include "ops/attention/attention.h"

namespace ng::layers {

// The axes that come before the heads: [length, batch], [batch, length], or [tokens] of packed sequences.
enum class Layout : uint8_t { kSequenceFirst, kBatchFirst, kPacked };

// Each has its layout's axes, then heads and head size. Packed sequences may also be a batch of one.
struct Heads {
  Tensor query;
  Tensor key;
  Tensor value;
};

struct DotProductAttentionOptions {
  Layout layout = Layout::kSequenceFirst;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  // Without its query, key and value. Padding masks are [batch, 1, 1, length]. The other mask and the bias
  // may lack leading axes.
  ops::Attention attention;
  std::string mask_name;   // For messages.
  CachedStep cached_step;  // Optional. It gives the extents.
};

class DotProductAttention {
 public:
  explicit DotProductAttention(DotProductAttentionOptions options) : options_(std::move(options)) {}

  // Returns the output with its heads merged. The largest scores, if they are asked for, become a report.
  Tensor forward(Pass& pass, const Heads& inputs, bool inputs_want_gradient);
  // Writes `gradients`, and adds those of the bias and the sinks to the pass.
  void backward(Pass& pass, const Tensor& grad_out, const Heads& gradients) const;

  // Known after forward().
  bool differentiates() const { return differentiates_; }

 private:
  // [batch, length, heads, head size] from a tensor in the caller's layout.
  Tensor batch_first(const Tensor& heads) const;
  ops::Attention problem_for(Pass& pass, const Heads& inputs) const;

  DotProductAttentionOptions options_;
  ops::Attention problem_;
  Tensor out_;
  Tensor log_sum_exp_;
  bool differentiates_ = false;
};

// `conversion` is the type that the framework's autocast asks for, if it is on.
void plan_attention(Pass& pass, std::optional<DType> conversion, const DotProductAttentionOptions& options,
                    const Heads& inputs);

}  // namespace ng::layers
