#include "layers/self_attention.h"

#include "core/checks.h"
#include "ops/quantize/quantize.h"

namespace ng::layers {

void refuse_angle_gradients(const Pass& pass, const ops::Rope& rope) {
  if (pass.wants_gradient(rope.query_angles) || pass.wants_gradient(rope.key_angles)) {
    fail(Fault::kUnsupported,
         "{}: the rotary embedding requires a gradient, which RoPE does not compute. Detach it.", pass.op);
  }
}

// Without RoPE, attention reads the heads where they are, unless groups of several queries space them
// unevenly.
bool SelfAttention::moves_heads() const {
  const ops::Rope& rope = options_.rope;
  return rope.query_angles || (rope.grouped && rope.kv_heads != 1 && rope.kv_heads != options_.heads);
}

Tensor SelfAttention::batch_first(const Tensor& heads) const {
  return options_.rope.sequence_first ? heads.transposed(0, 1) : heads;
}

ops::AttentionGradients SelfAttention::split(const Tensor& packed) const {
  const int64_t heads = options_.heads;
  const int64_t kv_heads = options_.rope.kv_heads;
  if (options_.rope.grouped && !moves_heads() && kv_heads == heads) {
    const Tensor triples =
        batch_first(packed.view({packed.size(0), packed.size(1), heads, 3, options_.head_size}));
    return {triples.select(3, 0), triples.select(3, 1), triples.select(3, 2)};
  }
  const Tensor all = batch_first(packed);
  return {all.slice(2, 0, heads), all.slice(2, heads, kv_heads), all.slice(2, heads + kv_heads, kv_heads)};
}

ops::Producer SelfAttention::forward(Pass& pass, const Tensor& qkv, bool differentiates) {
  Program& program = pass.program;
  auto& [heads, head_size, rope, attention] = options_;
  refuse_angle_gradients(pass, rope);
  packed_shape_ = {qkv.size(0), qkv.size(1), heads + 2 * rope.kv_heads, head_size};
  require(qkv.cols() == packed_shape_[2] * head_size,
          "{}: the QKV weight has {} rows. For {} query heads and {} key heads of size {}, it needs {}.",
          pass.op, qkv.cols(), heads, rope.kv_heads, head_size, packed_shape_[2] * head_size);

  Tensor packed = qkv.view(packed_shape_);
  if (moves_heads())
    packed = ops::materialize(program, ops::rotate(program, pass.op, rope, packed)).view(packed_shape_);
  const ops::AttentionGradients parts = split(packed);
  attention.query = parts.query;
  attention.key = parts.key;
  attention.value = parts.value;
  out_ = program.temporary(qkv.dtype, {qkv.size(0), qkv.size(1), heads, head_size});
  if (differentiates) {
    log_sum_exp_ = program.temporary(DType::kFloat32, {parts.query.size(0), heads, parts.query.size(1)});
    for (const Tensor& tensor :
         {packed, out_, log_sum_exp_, attention.random_state, rope.query_angles, rope.key_angles}) {
      program.keep(tensor);
    }
  }
  ops::attention(program, pass.op, attention, {batch_first(out_), log_sum_exp_});
  return ops::identity(program, out_.view(qkv.shape.with_last(heads * head_size)));
}

ops::Producer SelfAttention::backward(Pass& pass, const Tensor& grad_out) const {
  Program& program = pass.program;
  const Tensor packed = program.temporary(out_.dtype, packed_shape_);
  ops::attention_backward(program, pass.op, options_.attention, {batch_first(out_), log_sum_exp_},
                          batch_first(grad_out.view(out_.shape)), split(packed));
  if (moves_heads()) return ops::rotate_backward(program, pass.op, options_.rope, packed);
  return ops::identity(program, packed.view({grad_out.rows(), packed_shape_[2] * packed_shape_[3]}));
}

}  // namespace ng::layers
