#include "layers/projected_heads.h"

#include <utility>

#include "ops/quantize/quantize.h"

namespace ng::layers {
namespace {

Dims with_heads(Dims shape, int64_t heads) {
  shape[2] = heads;
  return shape;
}

Tensor merged(const Tensor& heads) {
  return heads.view({heads.size(0) * heads.size(1), heads.size(2) * heads.cols()});
}

}  // namespace

void refuse_angle_gradients(const Pass& pass, const ops::Rope& rope) {
  if (pass.wants_gradient(rope.query_angles) || pass.wants_gradient(rope.key_angles)) {
    fail(Fault::kUnsupported,
         "{}: the rotary embedding requires a gradient, which RoPE does not compute. Detach it.", pass.op);
  }
}

ProjectedHeads::ProjectedHeads(int64_t query_heads, int64_t head_size, ops::Rope rope, ops::QkNorm norm)
    : query_heads_(query_heads), head_size_(head_size), rope_(std::move(rope)), norm_(std::move(norm)) {
  ops::QkNormParameters& parameters = norm_.parameters;
  if (query_heads_ == 0) parameters.query_gamma = parameters.query_beta = {};
  if (rope_.kv_heads == 0) parameters.key_gamma = parameters.key_beta = {};
}

bool ProjectedHeads::moves_heads() const {
  return rope_.query_angles || (rope_.grouped && rope_.kv_heads > 1 && query_heads_ > rope_.kv_heads);
}

Heads ProjectedHeads::split(const Tensor& packed, bool grouped) const {
  const int64_t kv_heads = rope_.kv_heads;
  if (kv_heads == 0) return {.query = packed};
  if (!grouped || kv_heads == 1) {
    return {query_heads_ > 0 ? packed.slice(-2, 0, query_heads_) : Tensor{},
            packed.slice(-2, query_heads_, kv_heads), packed.slice(-2, query_heads_ + kv_heads, kv_heads)};
  }
  const int64_t queries = query_heads_ / kv_heads;
  Dims shape = with_heads(packed.shape, kv_heads).with_last(queries + 2);
  shape.push_back(head_size_);
  const Tensor groups = packed.view(shape);
  return {queries == 1 ? groups.select(-2, 0) : Tensor{}, groups.select(-2, queries),
          groups.select(-2, queries + 1)};
}

Heads ProjectedHeads::beside_values(Program& program, const Tensor& packed) const {
  const auto room = [&](int64_t heads) {
    return heads > 0 ? program.temporary(x_.dtype, with_heads(x_.shape, heads)) : Tensor{};
  };
  return {room(query_heads_), room(rope_.kv_heads), split(packed, rope_.grouped).value};
}

ops::PendingProduct* ProjectedHeads::offer_to_multiply() {
  return only_rotates() ? &product_.emplace(ops::PendingProduct::of_heads(head_size_)) : nullptr;
}

ops::Producer ProjectedHeads::rotated(Pass& pass) const {
  const ops::Producer sorted = ops::rotate(pass.program, pass.op, rope_, x_);
  return product_ ? product_->feed(sorted, false) : sorted;
}

Heads ProjectedHeads::forward(Pass& pass, const Tensor& x, bool input_wants_gradient,
                              const std::optional<ops::Quantizer>& quantizer, const Context& context) {
  Program& program = pass.program;
  refuse_angle_gradients(pass, rope_);
  const int64_t heads = query_heads_ + 2 * rope_.kv_heads;
  require(
      x.cols() == heads * head_size_,
      "{}: a projection's weight has {} rows. For {} query heads and {} key heads of size {}, it needs {}.",
      pass.op, x.cols(), query_heads_, rope_.kv_heads, head_size_, heads * head_size_);
  Dims shape = x.shape.with_last(heads);
  shape.push_back(head_size_);
  if (x.rank() == 2) shape.insert(shape.begin(), 1);  // Packed sequences are a batch of one.
  x_ = x.view(shape);
  differentiates_ = input_wants_gradient || pass.wants_gradient(norm_.tensors());

  if (norm_) {
    const Heads result = beside_values(program, x_);
    ops::normalize_heads(program, pass.op, norm_, rope_, x_, {result.query, result.key});
    return result;
  }
  if (quantizer) {
    const Tensor codes = program.temporary(quantizer->format, shape);
    const Tensor scale_inv = program.temporary(DType::kFloat32, {1});
    ops::Producer values = moves_heads() ? rotated(pass) : ops::identity(program, merged(x_));
    const ops::Quantizer shared = context.sharing(program, values, *quantizer);
    ops::write(program, values, shared, {.rowwise = merged(codes), .scale_inv = scale_inv});
    Heads result = split(codes, rope_.grouped && !moves_heads());
    result.scales_inv.fill(scale_inv);
    result.dtype = x.dtype;
    return result;
  }
  if (!moves_heads()) return split(x_, rope_.grouped);
  return split(ops::materialize(program, rotated(pass)).view(shape), false);
}

void ProjectedHeads::keep(Program& program) const {
  if (norm_) program.keep(x_);
  for (const Tensor& tensor : norm_.tensors()) program.keep(tensor);
  for (const Tensor& tensor : rope_.tensors()) program.keep(tensor);
}

ProjectedHeads::Gradients ProjectedHeads::allocate_gradients(Program& program) const {
  const Tensor packed = program.temporary(x_.dtype, x_.shape);
  return {norm_ ? beside_values(program, packed) : split(packed, rope_.grouped && !moves_heads()), packed};
}

ops::Producer ProjectedHeads::backward(Pass& pass, const Gradients& gradients) const {
  Program& program = pass.program;
  const auto& [heads, packed, query_sums] = gradients;
  if (norm_) {
    const ops::QkNormParameters& parameters = norm_.parameters;
    ops::normalize_heads_backward(
        program, pass.op, norm_, rope_, x_, {heads.query, heads.key}, packed,
        {pass.new_gradient(parameters.query_gamma), pass.new_gradient(parameters.query_beta),
         pass.new_gradient(parameters.key_gamma), pass.new_gradient(parameters.key_beta)});
  } else if (moves_heads()) {
    return query_sums.feed(ops::rotate_backward(program, pass.op, rope_, packed), rope_.sequence_first);
  }
  return ops::identity(program, merged(packed));
}

}  // namespace ng::layers
