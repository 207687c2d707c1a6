#include "ops/permute/permute.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/permute/permute_backends.h"

namespace ng::ops {
namespace {

constexpr const char* kFile = "ops/permute/permute.cu";
constexpr int64_t kMostCount = std::numeric_limits<int>::max() - kPermuteThreads;

// The widest access, in bytes, that fits every row of these matrices.
int64_t common_alignment(std::initializer_list<Tensor> matrices) {
  int64_t bytes = kVectorBytes;
  for (const Tensor& matrix : matrices) {
    if (matrix)
      bytes = std::gcd(bytes, std::gcd(matrix.row_alignment(), matrix.cols() * size_of(matrix.dtype)));
  }
  return bytes;
}

Tensor as_column(const Tensor& vector) { return vector ? vector.view({vector.numel(), 1}) : vector; }

// The map's checks, and the steps that every direction is made of.
class Mover {
 public:
  Mover(Program& program, std::string_view op, const Tensor& map, int64_t tokens, int64_t rows)
      : program_(program), op_(op) {
    Check(op, "row_id_map", map).present().dtype(DType::kInt32);
    const bool listed = map.rank() == 2;
    require(listed ? map.size(0) == tokens && map.size(1) % 2 == 1
                   : map.rank() == 1 && (tokens == 0 ? map.numel() : map.numel() % tokens) == 0,
            "{}: row_id_map has shape {}, but there are {} tokens. Pass the map that permuted them: "
            "[{}, 2 * experts + 1] from a mask, or [topk * {}] from indices.",
            op, map.shape, tokens, tokens, tokens);
    const int64_t columns = listed ? map.size(1) / 2 : map.numel() / std::max<int64_t>(tokens, 1);
    require(std::max({tokens, rows, 2 * columns}) <= kMostCount,
            "{}: {} tokens with {} choices go to {} rows. Split the call, so that each is below {}.", op,
            tokens, columns, rows, kMostCount);
    const Tensor entries = dense(program, map);
    const auto bind = [&](auto& holder, RouteMap& field) {
      field = {nullptr, static_cast<int>(tokens), static_cast<int>(columns), static_cast<int>(rows), listed};
      holder.bind(field.entries, entries);
    };
    bind(base_, base_->map);
    if (program.target().cuda) return;
    Arguments<RouteMap> checked;
    bind(checked, *checked);
    program.call(checked, [op = std::string(op)](const RouteMap& given) { check_map_cpu(op, given); });
  }

  // Checks a tensor that has a value for each token and column, and returns its shape as a matrix.
  Dims per_column(std::string_view name, const Tensor& tensor) const {
    const RouteMap& map = base_->map;
    Dims shape{map.tokens, map.columns};
    if (!tensor) return shape;
    Check(op_, name, tensor).real().min_rank(1);
    // A slotted map of no tokens does not show its number of slots.
    if (map.tokens == 0 && !map.listed && tensor.numel() == 0) return shape;
    const bool fits =
        tensor.rank() == 1 ? Dims{tensor.numel(), 1} == shape : Dims{tensor.rows(), tensor.cols()} == shape;
    if (!fits) Check(op_, name, tensor).shape(shape);
    return shape;
  }

  Tensor read_per_column(std::string_view name, const Tensor& tensor) const {
    return as_matrix(program_, reshape(program_, tensor, per_column(name, tensor)));
  }

  void scatter(const Tensor& tokens, const Tensor& probs, const Tensor& rows, const Tensor& row_probs,
               const Tensor& routes) const {
    // A run is whole words, or one element.
    const int64_t alignment = common_alignment({tokens, rows});
    const int64_t bytes = alignment >= 4 ? alignment : size_of(tokens.dtype);
    Arguments<PermuteParams> args = over(tokens, rows, probs, bytes);
    const Tensor reached = routes ? Tensor{} : program_.zeros(DType::kUInt8, {rows.rows()});
    args.bind(args->routes, routes);
    args.bind(args->row_probs, row_probs);
    args.bind(args->reached, reached);
    over_pieces(args, scatter_rows_cpu, format("ng::scatter_rows<{}>", as_bits(tokens, bytes)));
    if (reached) clear_unreached(rows, row_probs, reached);
  }

  // Returns the parts of each row's dot product with its token, if there are `inputs` to take it of.
  Tensor scatter_weighted(const Tensor& tokens, const Tensor& weights, const Tensor& inputs,
                          const Tensor& rows) const {
    const int64_t bytes = arithmetic_bytes({tokens, inputs, rows});
    Arguments<PermuteParams> args = over(tokens, rows, weights, bytes);
    const int64_t count = base_->map.rows;
    const Tensor reached = rows ? program_.zeros(DType::kUInt8, {count}) : Tensor{};
    Tensor dots = inputs ? program_.temporary(DType::kFloat32, {count, args->pieces.value}) : Tensor{};
    args.bind(args->inputs, inputs);
    args.bind(args->row_probs, dots);
    args.bind(args->reached, reached);
    over_pieces(args, scatter_weighted_rows_cpu,
                format("ng::scatter_weighted_rows<{}>", as_numbers(tokens, bytes)));
    if (rows) clear_unreached(rows, {}, reached);
    return dots;
  }

  void combine(const Tensor& rows, const Tensor& weights, const Tensor& tokens) const {
    const int64_t bytes = arithmetic_bytes({tokens, rows});
    over_pieces(over(tokens, rows, weights, bytes), combine_rows_cpu,
                format("ng::combine_rows<{}>", as_numbers(tokens, bytes)));
  }

  void gather_probs(const Tensor& parts, std::string_view name, const Tensor& probs) const {
    per_column(name, probs);
    Check(op_, name, probs).writable();
    if (probs.numel() == 0) return;
    write_matrix(program_, probs.rank() == 1 ? as_column(probs) : probs, [&](const Tensor& matrix) {
      Arguments<PermuteParams> args = base_;
      args->pieces = Divisor::of(1);
      args->row_prob_parts = static_cast<int>(parts.cols());
      args.bind(args->row_probs, parts);
      args.bind(args->probs, matrix);
      over_pieces(args, gather_probs_cpu, "ng::gather_probs");
    });
  }

 private:
  using Twin = void (*)(const PermuteParams&);

  // A kernel's element type, and how many make a run of `bytes`.
  static std::string as_bits(const Tensor& matrix, int64_t bytes) {
    return format("uint{}_t, {}", 8 * size_of(matrix.dtype), bytes / size_of(matrix.dtype));
  }
  static std::string as_numbers(const Tensor& matrix, int64_t bytes) {
    return format("{}, {}", kernel_type(matrix), bytes / size_of(matrix.dtype));
  }
  static int64_t arithmetic_bytes(std::initializer_list<Tensor> matrices) {
    return common_alignment(matrices) == kVectorBytes ? kVectorBytes : size_of(matrices.begin()->dtype);
  }

  Arguments<PermuteParams> over(const Tensor& tokens, const Tensor& rows, const Tensor& probs,
                                int64_t run_bytes) const {
    Arguments<PermuteParams> args = base_;
    const int64_t pieces =
        ceil_div(tokens.cols() * size_of(tokens.dtype), run_bytes * kPieceRuns * kWarpSize);
    require(pieces * tokens.rows() <= kMostCount,
            "{}: the tokens have shape {}, which is too large. Split the call.", op_, tokens.shape);
    args->width = tokens.cols();
    args->pieces = Divisor::of(program_.target().cuda ? std::max<int64_t>(pieces, 1) : 1);
    args.bind(args->tokens, tokens);
    args.bind(args->rows, rows);
    args.bind(args->probs, probs);
    return args;
  }

  void append(const Arguments<PermuteParams>& args, Twin twin, const std::string& kernel,
              int64_t threads) const {
    if (!program_.target().cuda) return program_.call(args, twin);
    program_.launch({kFile, kernel, ceil_div(threads, kPermuteThreads), kPermuteThreads}, {args});
  }

  void over_pieces(const Arguments<PermuteParams>& args, Twin twin, const std::string& kernel) const {
    append(args, twin, kernel, int64_t{kWarpSize} * args->map.tokens * args->pieces.value);
  }

  void clear_unreached(const Tensor& rows, const Tensor& row_probs, const Tensor& reached) const {
    Arguments<PermuteParams> args = base_;
    args->width = rows.cols();
    args.bind(args->rows, rows);
    args.bind(args->row_probs, row_probs);
    args.bind(args->reached, reached);
    append(args, clear_unreached_rows_cpu,
           format("ng::clear_unreached_rows<{}>", as_bits(rows, arithmetic_bytes({rows}))), rows.rows());
  }

  Program& program_;
  std::string_view op_;
  Arguments<PermuteParams> base_;
};

void check_rows(std::string_view op, std::string_view name, const Tensor& rows, const Tensor& tokens) {
  Check(op, name, rows).rank(2).dtype(tokens.dtype);
  if (rows) Check(op, name, rows).shape({rows.size(0), tokens.cols()});
}

}  // namespace

void permute(Program& program, std::string_view op, const Tensor& map, const Tensor& x, const Tensor& probs,
             const Tensor& y, const Tensor& permuted_probs, const Tensor& routes) {
  Check(op, "the input", x).present().min_rank(2);
  Check(op, "the output", y).present().writable();
  check_rows(op, "the output", y, x);
  if (probs) Check(op, "permuted_probs", permuted_probs).present();
  if (permuted_probs) Check(op, "probs", probs).present().real();
  Check(op, "permuted_probs", permuted_probs).dtype(probs.dtype).shape({y.rows()}).writable();
  const Mover mover(program, op, map, x.rows(), y.rows());
  write_matrix(program, y, [&](const Tensor& rows) {
    mover.scatter(as_matrix(program, x), mover.read_per_column("probs", probs), rows,
                  as_column(permuted_probs), routes);
  });
}

void unpermute_probs(Program& program, std::string_view op, const Tensor& map, const Tensor& permuted_probs,
                     const Tensor& probs) {
  Check(op, "grad_permuted_probs", permuted_probs).present().real().rank(1);
  Check(op, "grad_probs", probs).present().min_rank(1);
  const Mover mover(program, op, map, tokens_of(probs), permuted_probs.numel());
  mover.gather_probs(as_column(permuted_probs), "grad_probs", probs);
}

void unpermute(Program& program, std::string_view op, const Tensor& map, const Tensor& x,
               const Tensor& weights, const Tensor& y) {
  Check(op, "the input", x).present().wide();
  Check(op, "the output", y).present().min_rank(2).writable();
  check_rows(op, "the input", x, y);
  const Mover mover(program, op, map, y.rows(), x.rows());
  write_matrix(program, y, [&](const Tensor& tokens) {
    mover.combine(as_matrix(program, x), mover.read_per_column("merging_probs", weights), tokens);
  });
}

void unpermute_backward(Program& program, std::string_view op, const Tensor& map, const Tensor& x,
                        const Tensor& weights, const Tensor& grad_y, const Tensor& grad_x,
                        const Tensor& grad_weights) {
  Check(op, "grad_y", grad_y).present().wide().min_rank(2);
  check_rows(op, "grad_x", grad_x, grad_y);
  Check(op, "grad_x", grad_x).writable();
  if (!grad_weights && !grad_x) return;
  if (!grad_weights && !weights) return permute(program, op, map, grad_y, {}, grad_x, {});
  const Tensor inputs = grad_weights ? x : Tensor{};
  if (grad_weights) Check(op, "x", x).present();
  check_rows(op, "x", inputs, grad_y);
  if (inputs) Check(op, "grad_x", grad_x).like(inputs);
  const Mover mover(program, op, map, grad_y.rows(), (inputs ? inputs : grad_x).rows());
  write_matrix(program, grad_x, [&](const Tensor& rows) {
    const Tensor dots =
        mover.scatter_weighted(as_matrix(program, grad_y), mover.read_per_column("merging_probs", weights),
                               as_matrix(program, inputs), rows);
    if (grad_weights) mover.gather_probs(dots, "grad_merging_probs", grad_weights);
  });
}

}  // namespace ng::ops
