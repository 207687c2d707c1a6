#include "bindings/tensor_specs.h"

#include "bindings/loan.h"
#include "bindings/parallel_specs.h"
#include "bindings/specs.h"
#include "core/checks.h"
#include "layers/gemm_pass.h"
#include "ops/collective/shared_amax.h"
#include "ops/conv/combine.h"
#include "ops/copy/copy.h"
#include "ops/shard/shard.h"

namespace ng::bindings {
namespace {

ffi::Any lend_matrix(const Target& target, const MatrixRef& matrix, int64_t rows, int64_t cols) {
  if (matrix.data == nullptr) return {};
  return lend(target, matrix.data, matrix.dtype, {rows, cols});
}

layers::StoredMatrix::Lines read_lines(const Spec& owner, const char* key) {
  if (!owner.has(key)) return {};
  const Spec spec = owner[key];
  return {spec.tensor("data"), spec.tensor("scale_inv"), spec.tensor("amax")};
}

layers::StoredMatrix read_stored(const Spec& spec) {
  return {spec.text("op"),      read_quantizer(spec["quantizer"]), spec.integer("rows"),
          spec.integer("cols"), read_lines(spec, "rowwise"),       read_lines(spec, "columnwise"),
          spec.tensor("scale")};
}

std::optional<layers::StoredMatrix> read_stored_part(const Spec& part) {
  return part.has("stored") ? std::optional(read_stored(part["stored"])) : std::nullopt;
}

ops::Usage read_usage(const Spec& spec) {
  return {.rowwise = spec.flag("rowwise"), .columnwise = spec.flag("columnwise")};
}

// x with each row times its entry of `signs`, which repeat.
Tensor with_row_signs(Program& program, const Tensor& x, const Tensor& signs) {
  const Tensor matrix = ops::dense(program, x).view({x.rows(), x.cols()});
  const Tensor result = program.temporary(x.dtype, matrix.shape);
  const auto multiply = [&](int64_t first, int64_t repeats, int64_t rows) {
    Tensor factors = signs;
    factors.shape = {repeats, rows, x.cols()};
    factors.strides = {0, signs.stride(0), 0};
    const auto part = [&](const Tensor& of) {
      return of.slice(0, first, repeats * rows).view(factors.shape);
    };
    if (factors.numel() > 0) ops::combine(program, part(matrix), factors, {}, part(result));
  };
  const int64_t rest = x.rows() % signs.numel();
  multiply(0, x.rows() / signs.numel(), signs.numel());
  multiply(x.rows() - rest, 1, rest);
  return result;
}

void plan_store(layers::Pass& pass, const Spec& spec) {
  const Tensor x = spec.tensor("x");
  ops::Quantizer quantizer = read_quantizer(spec["quantizer"]);
  quantizer.scale = spec.tensor("scale");
  quantizer.amax = spec.tensor("amax");
  quantizer.random_state = spec.tensor("random_state");
  Check(pass.op, "the input", x).wide().min_rank(1);
  Check(pass.op, "scale", quantizer.scale).scalar();
  Check(pass.op, "amax", quantizer.amax).scalar();
  const ops::Usage usage = read_usage(spec);
  const ops::Ranks ranks = optional_ranks(spec);
  pass.calls_back = static_cast<bool>(ranks);
  const auto store = [&](const Tensor& matrix, ops::Usage ways) {
    ops::Producer values = ops::identity(pass.program, matrix);
    const ops::Quantizer shared = ops::with_shared_amax(pass.program, ranks, values, quantizer, ways);
    layers::plan_store(pass, values, shared, ways);
    if (quantizer.amax && shared.knows_amax)
      ops::copy(pass.program, shared.amax.view(quantizer.amax.shape), quantizer.amax);
  };
  if (!spec.has("signs") || !usage.columnwise) return store(x, usage);
  if (usage.rowwise) store(x, {.rowwise = true});
  store(with_row_signs(pass.program, x, spec.tensor("signs")), {.columnwise = true});
}

void plan_store_again(layers::Pass& pass, const Spec& spec) {
  const layers::StoredMatrix matrix = read_stored(spec["matrix"]);
  layers::plan_store(pass, matrix.values(pass.program, DType::kFloat32), matrix.repeating(),
                     read_usage(spec));
}

void plan_dequantize(layers::Pass& pass, const Spec& spec) {
  const ops::Producer values = read_stored(spec["matrix"]).values(pass.program, spec.dtype("dtype"));
  pass.add_result(ops::materialize(pass.program, values));
}

layers::Factor read_factor(const Spec& spec) {
  return {spec.tensor("plain"), read_stored_part(spec), spec.flag("transposed")};
}

void plan_gemm(layers::Pass& pass, const Spec& spec) {
  layers::plan_gemm(pass, {.a = read_factor(spec["a"]),
                           .b = read_factor(spec["b"]),
                           .out = spec.tensor("out"),
                           .bias = spec.tensor("bias"),
                           .alpha = spec.number("alpha"),
                           .beta = spec.number("beta"),
                           .gelu_input = spec.tensor("gelu_input"),
                           .gradient = spec.flag("gradient"),
                           .column_sums = spec.tensor("column_sums"),
                           .fast_accumulation = spec.flag("fast_accumulation"),
                           .tf32 = spec.flag("tf32")});
}

struct ShardProblem {
  ops::Shard shard;
  ops::Quantizer quantizer;
  Tensor block_amax;
};

// `amax` is a vector: that of the tensor, and then those of the blocks.
ShardProblem read_shard(std::string_view op, const Spec& spec) {
  ShardProblem problem{{spec.tensor("values"), spec.integer("start"), spec.integer("rows"),
                        spec.integer("cols"), spec.dtype("dtype"), spec.flag("columnwise")},
                       read_quantizer(spec["quantizer"])};
  const Tensor amax = spec.tensor("amax");
  const Dims shape = ops::block_amax_shape(problem.quantizer, problem.shard);
  Check(op, "amax", amax).dtype(DType::kFloat32).shape({1 + shape.product()}).contiguous();
  problem.quantizer.scale = spec.tensor("scale");
  problem.quantizer.amax = amax.slice(0, 0, 1);
  if (problem.quantizer.blocks() != Blocks::kNone)
    problem.block_amax = amax.slice(0, 1, shape.product()).view(shape);
  return problem;
}

void plan_partial_amax(layers::Pass& pass, const Spec& spec) {
  const auto [shard, quantizer, block_amax] = read_shard(pass.op, spec["shard"]);
  ops::partial_amax(pass.program, pass.op, shard, quantizer, block_amax);
}

void plan_partial_cast(layers::Pass& pass, const Spec& spec) {
  const auto [shard, quantizer, block_amax] = read_shard(pass.op, spec["shard"]);
  const auto [lines, length] =
      shard.columnwise ? std::pair(shard.cols, shard.rows) : std::pair(shard.rows, shard.cols);
  const Tensor scale_inv = layers::stored_scales(pass.op, spec.tensor("scale_inv"), quantizer.blocks(), lines,
                                                 length, shard.columnwise);
  ops::partial_cast(pass.program, pass.op, shard, quantizer, block_amax,
                    layers::retyped(spec.tensor("codes"), quantizer.code_dtype()), scale_inv,
                    spec.tensor("scale"));
}

const PassKind kStore("StorePass", plan_store);
const PassKind kStoreAgain("StoreAgainPass", plan_store_again);
const PassKind kDequantize("DequantizePass", plan_dequantize);
const PassKind kGemm("GemmPass", plan_gemm);
const PassKind kPartialAmax("PartialAmaxPass", plan_partial_amax);
const PassKind kPartialCast("PartialCastPass", plan_partial_cast);

}  // namespace

layers::WeightOptions read_weight(const Spec& spec) {
  return {.parts = spec.each(
              "parts", +[](const Spec& part) { return part.tensor("tensor"); }),
          .stored = spec.each("parts", read_stored_part),
          .transposed = spec.flag("transposed"),
          .fill_cache = spec.flag("fill_cache"),
          .cache = spec.tensor("cache")};
}

ops::CustomQuantizer custom_quantizer(const ffi::Function& function) {
  return [function](const Target& target, const ops::CustomMatrices& m) {
    function(lend_matrix(target, m.values, m.rows, m.cols), lend_matrix(target, m.rowwise, m.rows, m.cols),
             lend_matrix(target, m.columnwise, m.rows, m.cols));
  };
}

}  // namespace ng::bindings
