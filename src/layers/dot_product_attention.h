// Attention on tensors in a caller's layout, with the gradients of its bias and its sinks. It is a pass of
// its own, and the core of an attention block.
#pragma once

#include <optional>
#include <string>

#include "layers/cached_step.h"
#include "layers/context_attention.h"
#include "layers/fp8_attention.h"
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
  // For FP8 attention: those of the three that have a scale_inv are codes, which stand for values of `dtype`.
  std::array<Tensor, 3> scales_inv;
  DType dtype = DType::kFloat32;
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
  std::optional<Fp8AttentionOptions> fp8;
  Tensor running_max_logit;  // Optional, FP32 [heads]. It is raised to each head's largest score.
  bool recompute = false;    // Keep only the inputs, and attend again in the backward pass.
  // With one, the heads are a rank's share of the sequences. Extents still describe those of all ranks.
  Context context;
};

class DotProductAttention {
 public:
  explicit DotProductAttention(DotProductAttentionOptions options) : options_(std::move(options)) {}

  // Returns the output with its heads merged. The largest scores, if they are asked for, become a report.
  // FP8 attention can write it to `codes`, and the result then only has its shape and dtype.
  Tensor forward(Pass& pass, const Heads& inputs, bool inputs_want_gradient,
                 const std::optional<QuantizerTarget>& codes = {});
  // The output again: its values, or else its codes if forward() wrote those.
  struct Repeated {
    Tensor values;
    ops::Quantized codes;
  };
  // With `recompute`, this comes before backward(). `columnwise` asks for codes in that orientation too.
  Repeated repeat(Pass& pass, bool columnwise);
  // Writes `gradients`, and adds those of the bias and the sinks to the pass. `query_sums` is as in
  // ops::AttentionGradients.
  void backward(Pass& pass, const Tensor& grad_out, const Heads& gradients,
                std::span<const ops::ScaleState> states, ops::QuerySums* query_sums = nullptr) const;

  const DotProductAttentionOptions& options() const { return options_; }
  // Known after forward().
  bool differentiates() const { return differentiates_; }

 private:
  // [batch, length, heads, head size] from a tensor in the caller's layout.
  Tensor batch_first(const Tensor& heads) const;
  ops::Attention problem_for(Pass& pass, const Heads& inputs) const;
  // Makes room for the results, and says where they are.
  Fp8Attention::Output allocate(Program& program, DType dtype, const Dims& shape,
                                const std::optional<QuantizerTarget>& codes);
  Tensor merged_output() const;
  void keep(Program& program);

  DotProductAttentionOptions options_;
  ops::Attention problem_;
  std::optional<Fp8Attention> fp8_;          // If the pass quantizes.
  std::optional<ContextAttention> context_;  // In place of that, if ranks share the sequences.
  Tensor out_;
  std::optional<QuantizerTarget> codes_;  // Of `out_`, if they are written in its place.
  Tensor log_sum_exp_;
  bool differentiates_ = false;
};

// The quantized tensors of FP8 attention as a pass of its own.
struct AttentionCodes {
  // Of those inputs that the caller holds so. The inputs themselves then only give shapes and take gradients.
  std::array<ops::Operand, 3> inputs;
  // The result then only takes a gradient. The last reports are its codes as bytes, scale_inv and scale.
  bool quantizes_output = false;
};

// `conversion` is the type that the framework's autocast asks for, if it is on.
void plan_attention(Pass& pass, std::optional<DType> conversion, const DotProductAttentionOptions& options,
                    const Heads& inputs, const AttentionCodes& codes);

}  // namespace ng::layers
