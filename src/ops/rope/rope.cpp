#include "ops/rope/rope.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/quantize/quantize_params.h"
#include "ops/rope/rope_backends.h"

namespace ng::ops {
namespace {

Tensor angle_matrix(Program& program, std::string_view op, const Tensor& angles, int64_t length,
                    int64_t head_size) {
  if (!angles) return angles;
  Check(op, "the rotary embedding", angles).wide().min_rank(2);
  require(angles.rows() == angles.size(0),
          "{}: the rotary embedding has shape {}. Pass angles of shape [positions, 1, 1, channels].", op,
          angles.shape);
  require(angles.size(0) >= length,
          "{}: the rotary embedding has {} positions, but the sequence has {}. Make angles for a longer one.",
          op, angles.size(0), length);
  require(angles.cols() % 2 == 0 && angles.cols() <= head_size,
          "{}: the rotary embedding has {} channels. Pass an even number, at most the head size of {}.", op,
          angles.cols(), head_size);
  return as_matrix(program, cast(program, angles.slice(0, 0, length), DType::kFloat32));
}

void check_heads(std::string_view op, const Rope& rope, int64_t heads) {
  require(rope.kv_heads == 0 || (rope.kv_heads > 0 && 2 * rope.kv_heads < heads),
          "{}: kv_heads is {}, and the input has {} heads. Pass 0, or a count that leaves heads for queries.",
          op, rope.kv_heads, heads);
  require(!rope.grouped || (rope.kv_heads > 0 && heads % rope.kv_heads == 0),
          "{}: the input's {} heads are grouped, but kv_heads is {}. Pass a count that divides them.", op,
          heads, rope.kv_heads);
}

Producer plan(Program& program, std::string_view op, const Rope& rope, const Tensor& x, bool backward) {
  Check(op, backward ? "grad_y" : "x", x).present().wide().rank(4);
  check_heads(op, rope, x.size(2));
  const int64_t rows = x.size(0) * x.size(1);
  const int64_t cols = x.size(2) * x.size(3);
  if (std::max(rows, cols) > std::numeric_limits<int32_t>::max()) {
    fail(Fault::kUnsupported,
         "{}: the input has shape {}. Split it into fewer than 2^31 tokens and channels.", op, x.shape);
  }
  const int64_t length = x.size(rope.sequence_first ? 0 : 1);
  const Tensor query_angles = angle_matrix(program, op, rope.query_angles, length, x.cols());
  const Tensor key_angles = angle_matrix(program, op, rope.key_angles, length, x.cols());
  const int64_t rotated = query_angles ? query_angles.cols() : 0;
  require(rope.kv_heads == 0 || (key_angles ? key_angles.cols() : 0) == rotated,
          "{}: the rotary embeddings of queries and keys have shapes {} and {}. Give both the same channels.",
          op, rope.query_angles.shape, rope.key_angles.shape);

  const Dims tokens{x.size(0), x.size(1), cols};
  const Tensor matrix = as_matrix(program, (x.try_view(tokens) ? x : dense(program, x)).view(tokens));
  Arguments<RopeParams> args;
  args.bind(args->x, matrix);
  args.bind(args->angles[0], query_angles);
  args.bind(args->angles[1], key_angles);
  args->rows_per_position = Divisor::of(rope.sequence_first ? x.size(1) : 1);
  args->length = Divisor::of(length);
  args->head_size = Divisor::of(x.cols());
  args->rotated = static_cast<int>(rotated);
  args->query_heads = static_cast<int>(x.size(2) - 2 * rope.kv_heads);
  args->kv_heads = Divisor::of(rope.kv_heads);
  args->group_queries = Divisor::of(args->kv_heads.quotient(args->query_heads));
  args->group_heads = Divisor::of(args->group_queries.value + 2);
  args->interleaved = rope.interleaved;
  args->grouped = rope.grouped;
  args->backward = backward;
  Producer producer{.rows = rows,
                    .cols = cols,
                    .dtype = x.dtype,
                    .file = "ops/rope/rope.cu",
                    .template_prefix = format("ng::Rope<{}, {}, {}, {}", kernel_type(x), rope.interleaved,
                                              std::gcd(x.cols(), kTileSize) == x.cols(), backward),
                    .aligned = matrix.has_aligned_rows() && query_angles.has_aligned_rows() &&
                               key_angles.has_aligned_rows() && x.cols() % 8 == 0 &&
                               rotated % (rope.interleaved ? 8 : 16) == 0};
  producer.bind(args, rotate_cpu);
  return producer;
}

}  // namespace

Producer rotate(Program& program, std::string_view op, const Rope& rope, const Tensor& x) {
  return plan(program, op, rope, x, false);
}

Producer rotate_backward(Program& program, std::string_view op, const Rope& rope, const Tensor& grad_y) {
  return plan(program, op, rope, grad_y, true);
}

}  // namespace ng::ops
