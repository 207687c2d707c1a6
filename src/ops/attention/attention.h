// Scaled dot-product attention, in memory that is linear in the length.
//
// Tensors are [batch, length, heads, head size] with any strides, so one form serves every layout and packed
// QKV. Query head i reads key and value head i / (query heads / key heads). The value's head size may differ
// from the key's.
#pragma once

#include <string>
#include <string_view>

#include "runtime/library.h"
#include "runtime/program.h"

namespace ng::ops {

enum class Mask : uint8_t {
  kNone,
  kCausal,  // Query i sees keys 0 to i, whatever the two lengths.
};

struct Attention {
  Tensor query;
  Tensor key;
  Tensor value;
  Mask mask = Mask::kCausal;
  float scale = 1;
  float dropout = 0;           // Of the probabilities.
  Tensor random_state;         // Needed for dropout; backward takes the same.
  bool deterministic = false;  // Gradients repeat bit for bit.
};

struct AttentionGradients {
  Tensor query;
  Tensor key;
  Tensor value;
};

// `out` is [batch, query length, query heads, value head size]. `log_sum_exp`, which backward needs and which
// may otherwise be absent, is contiguous FP32 [batch, query heads, query length]. `op` is the name for
// messages.
void attention(Program& program, std::string_view op, const Attention& attention, const Tensor& out,
               const Tensor& log_sum_exp);

// Writes all three gradients, which are shaped like the inputs. With dropout, `attention` must have the
// options that forward had, `deterministic` among them: they decide which generator draws the mask.
void attention_backward(Program& program, std::string_view op, const Attention& attention, const Tensor& out,
                        const Tensor& log_sum_exp, const Tensor& grad_out,
                        const AttentionGradients& gradients);

// The back end that forward or backward takes when the other tensors are contiguous, and why if it is not the
// fastest: "cuDNN", or "tiled CUDA kernel (cuDNN has no float32 attention)".
std::string attention_backend(const Target& target, const Attention& attention, bool backward);

LibraryInfo cudnn_info();

}  // namespace ng::ops
