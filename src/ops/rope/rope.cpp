#include "ops/rope/rope.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/quantize/quantize_params.h"
#include "ops/rope/rope_backends.h"

namespace ng::ops {
namespace {

constexpr int64_t kLargestInt = std::numeric_limits<int32_t>::max();

void check_angles(std::string_view op, const Tensor& angles, int64_t head_size) {
  if (!angles) return;
  Check(op, "the rotary embedding", angles).wide().min_rank(2);
  require(angles.rows() == angles.size(0),
          "{}: the rotary embedding has shape {}. Pass angles of shape [positions, 1, 1, channels].", op,
          angles.shape);
  require(angles.cols() % 2 == 0 && angles.cols() <= head_size,
          "{}: the rotary embedding has {} channels. Pass an even number, at most the head size of {}.", op,
          angles.cols(), head_size);
}

// The angles of the queries and of the keys, or nothing for a kind of head that x lacks.
std::array<Tensor, 2> used_angles(std::string_view op, const Rope& rope, const Tensor& x) {
  check_angles(op, rope.query_angles, x.cols());
  check_angles(op, rope.key_angles, x.cols());
  if (rope.kv_heads == 0) return {rope.query_angles, {}};
  if (2 * rope.kv_heads == x.size(-2)) return {Tensor{}, rope.key_angles};
  const auto channels = [](const Tensor& angles) { return angles ? angles.cols() : 0; };
  require(channels(rope.query_angles) == channels(rope.key_angles),
          "{}: the rotary embeddings of queries and keys have shapes {} and {}. Give both the same channels.",
          op, rope.query_angles.shape, rope.key_angles.shape);
  return {rope.query_angles, rope.key_angles};
}

Producer plan(Program& program, std::string_view op, const Rope& rope, const Tensor& x, bool backward) {
  auto [args, aligned_angles] = plan_rope(program, op, rope, backward ? "grad_y" : "x", x);
  const Tensor matrix = as_tokens(program, x);
  args.bind(args->x, matrix);
  args->backward = backward;
  Producer producer{.rows = matrix.rows(),
                    .cols = matrix.cols(),
                    .dtype = x.dtype,
                    .file = "ops/rope/rope.cu",
                    .template_prefix = format("ng::Rope<{}, {}, {}, {}, {}", kernel_type(x), rope.interleaved,
                                              std::gcd(x.cols(), kTileSize) == x.cols(), backward,
                                              args->rotated > 0 && are_shifted(rope.positions)),
                    .aligned = matrix.has_aligned_rows() && aligned_angles && x.cols() % 8 == 0 &&
                               args->rotated % (rope.interleaved ? 8 : 16) == 0};
  producer.bind(args, rotate_cpu);
  return producer;
}

}  // namespace

void check_heads(std::string_view op, const Rope& rope, const char* name, const Tensor& x) {
  Check(op, name, x).present().wide().rank(rope.positions.offsets && x.rank() == 3 ? 3 : 4);
  const int64_t heads = x.size(-2);
  require(rope.kv_heads >= 0 && 2 * rope.kv_heads <= heads,
          "{}: kv_heads is {}, and the input has {} heads. Pass a count from 0 to half of them.", op,
          rope.kv_heads, heads);
  require(!rope.grouped || (rope.kv_heads > 0 && heads % rope.kv_heads == 0),
          "{}: the input's {} heads are grouped, but kv_heads is {}. Pass a count that divides them.", op,
          heads, rope.kv_heads);
}

RopePlan plan_rope(Program& program, std::string_view op, const Rope& rope, const char* name,
                   const Tensor& x) {
  check_heads(op, rope, name, x);
  const bool flat = x.rank() == 3;
  const bool sequence_first = rope.sequence_first && !flat;
  const Dims tokens = flat ? Dims{1, x.size(0)} : Dims{x.size(0), x.size(1)};
  if (std::max(tokens.product(), x.size(-2) * x.cols()) > kLargestInt) {
    fail(Fault::kUnsupported,
         "{}: the input has shape {}. Split it into fewer than 2^31 tokens and channels.", op, x.shape);
  }

  RopePlan plan{.aligned_angles = true};
  Arguments<RopeParams>& args = plan.args;
  const std::array<Tensor, 2> angles = used_angles(op, rope, x);
  int64_t limit = std::numeric_limits<int64_t>::max();
  for (const Tensor& table : angles) {
    if (table) limit = std::min(limit, table.size(0));
  }
  const bool rotates = angles[0] || angles[1];
  bind_positions(program, op, rotates ? rope.positions : Positions{}, tokens, sequence_first, limit, args);
  const int64_t reached = are_shifted(rope.positions) ? limit : tokens[sequence_first ? 0 : 1];
  Tensor table;
  for (const int kind : {0, 1}) {
    if (!angles[kind]) continue;
    if (!table || angles[0] != angles[1])
      table = as_matrix(program, cast(program, angles[kind].slice(0, 0, reached), DType::kFloat32));
    args.bind(args->angles[kind], table);
    args->rotated = static_cast<int>(table.cols());
    plan.aligned_angles &= table.has_aligned_rows();
  }
  args->head_size = Divisor::of(x.cols());
  args->query_heads = static_cast<int>(x.size(-2) - 2 * rope.kv_heads);
  args->kv_heads = Divisor::of(rope.kv_heads);
  args->group_queries = Divisor::of(args->kv_heads.quotient(args->query_heads));
  args->group_heads = Divisor::of(args->group_queries.value + 2);
  args->places[0] = {0, 1, rope.grouped ? args->group_queries : Divisor{}};
  for (const int i : {0, 1}) {
    args->places[1 + i] = rope.grouped ? HeadPlaces{args->group_queries.value + i, args->group_heads.value}
                                       : HeadPlaces{args->query_heads + i * args->kv_heads.value, 1};
  }
  args->interleaved = rope.interleaved;
  args->grouped = rope.grouped;
  return plan;
}

Tensor as_tokens(Program& program, const Tensor& x) {
  const Dims merged = Dims(x.shape.begin(), x.shape.end() - 1).with_last(x.size(-2) * x.cols());
  return as_matrix(program, (x.try_view(merged) ? x : dense(program, x)).view(merged));
}

Producer rotate(Program& program, std::string_view op, const Rope& rope, const Tensor& x) {
  return plan(program, op, rope, x, false);
}

Producer rotate_backward(Program& program, std::string_view op, const Rope& rope, const Tensor& grad_y) {
  return plan(program, op, rope, grad_y, true);
}

}  // namespace ng::ops
