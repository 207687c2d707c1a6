#include "ops/grouped/grouped_gemm.h"

#include <algorithm>
#include <bit>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/grouped/grouped_gemm_backends.h"
#include "ops/quantize/dequantize.h"

namespace ng::ops {
namespace {

constexpr int64_t kLargestSize = (int64_t{1} << 31) - 1024;  // Kernels count lines and sums in 32 bits.

// The elements in a row of the matrix that the operand was made of. Rowwise NVFP4's are whole blocks.
int64_t width_of(const GroupedOperand& x) {
  return x.columnwise ? x.operand.data.rows() : x.operand.length();
}

void check_operand(std::string_view op, std::string_view name, const GroupedOperand& x) {
  const auto& [data, scale_inv, padded, blocks, power_of_two, amax] = x.operand;
  const std::string scales_name = format("{}'s scale_inv", name);
  const std::string amax_name = format("{}'s amax", name);
  const Check codes(op, name, data);
  codes.present().rank(2);
  require(width_of(x) <= kLargestSize, "{}: {} has shape {}. Keep its sizes up to {}.", op, name, data.shape,
          kLargestSize);
  require(blocks == Blocks::kNvfp4 || !amax, "{}: {} is set, but only NVFP4 has one. Leave it out.", op,
          amax_name);
  if (!x.operand.is_quantized()) {
    codes.wide().shape(x.columnwise ? Dims{data.rows(), x.groups.rows} : Dims{x.groups.rows, data.cols()});
    require(!scale_inv, "{}: {} is {}, and only codes have scales. Leave scale_inv out.", op, name,
            data.dtype);
    return;
  }
  if (blocks == Blocks::kNvfp4) {
    codes.dtype(DType::kUInt8);
    Check(op, amax_name, amax).present().dtype(DType::kFloat32).shape({x.groups.count});
  } else {
    codes.fp8();
  }
  codes.shape(grouped_codes_shape(blocks, x.groups, width_of(x), x.columnwise));
  Check(op, scales_name, scale_inv)
      .present()
      .dtype(scale_dtype(blocks))
      .shape(blocks == Blocks::kNone ? Dims{x.groups.count}
                                     : grouped_scales_shape(blocks, x.groups, width_of(x), x.columnwise));
}

void check_operands(std::string_view op, const GroupedOperand& a, const GroupedOperand& b) {
  check_operand(op, "a", a);
  check_operand(op, "b", b);
  const Operand& left = a.operand;
  const Operand& right = b.operand;
  if (!left.is_quantized()) Check(op, "b", right.data).dtype(left.data.dtype);
  require(left.is_quantized() == right.is_quantized() &&
              (left.blocks == right.blocks || (left.has_fp32_blocks() && right.has_fp32_blocks())),
          "{}: a and b have different scalings. Quantize both in one way, or neither.", op);
  require(a.groups.count == b.groups.count, "{}: a has {} groups and b {}. Give them equally many.", op,
          a.groups.count, b.groups.count);
  ensure(a.parts.empty(), "only the second operand's matrices lie apart");
}

// Binds an operand. Formats that no back end multiplies are first widened to BF16, which is exact.
void bind_side(Program& program, GroupedProblem& problem, GroupedSide& side, const GroupedOperand& x) {
  Operand operand = x.operand;
  side.divisor = operand.amax ? kNvfp4Range : 1.0F;
  if (const Tensor& factors = operand.blocks == Blocks::kNone ? operand.scale_inv : operand.amax) {
    problem.args.bind(side.factors, factors);
    side.factor_stride = factors.stride(0);
  }
  if (operand.has_fp32_blocks()) {
    problem.bind_scales(side, operand);
    side.scale_steps = steps_of_scales(operand, x.columnwise);
  } else if (operand.blocks != Blocks::kNone) {
    const Tensor rows =
        program.temporary(DType::kBFloat16, {operand.data.rows(), round_up(operand.length(), 8)});
    const Tensor wide = rows.slice(1, 0, operand.length());
    write(program, apply_block_scales(program, operand, DType::kBFloat16), {}, {.plain = wide});
    operand = {.data = wide, .padded = operand.padded};
  }

  side.dtype = operand.data.dtype;
  side.listed = !x.parts.empty();
  if (side.listed) {
    side.transposed = x.columnwise;
    side.stride = x.parts.front().stride(0) * size_of(side.dtype);
    for (size_t i = 0; i < x.parts.size(); ++i) problem.list.bind(problem.list->data[i], x.parts[i]);
    problem.aligned = problem.aligned && side.stride % kVectorBytes == 0 &&
                      std::ranges::all_of(x.parts, &Tensor::has_aligned_rows);
    return;
  }
  Tensor& data = operand.data;
  // Runs across the groups' axis start alike in every group, so they are preferred.
  const bool across = x.columnwise && !operand.padded;
  if (!data.has_contiguous_rows() && !data.transposed().has_contiguous_rows())
    data = across ? dense(program, data.transposed()).transposed() : dense(program, data);
  side.transposed = across ? data.transposed().has_contiguous_rows() : !data.has_contiguous_rows();
  const Tensor runs = side.transposed ? data.transposed() : data;
  side.stride = runs.stride(0) * size_of(side.dtype);
  side.steps = steps_of_codes(operand, x.columnwise);
  problem.args.bind(side.data, data);
  problem.aligned = problem.aligned && runs.has_aligned_rows() && side.stride % kVectorBytes == 0 &&
                    side.steps.row % kVectorBytes == 0;
}

GroupedProblem problem_of(Program& program, const GroupedOperand& a, const GroupedOperand& b,
                          const GroupedGemmOptions& options) {
  GroupedProblem problem{.aligned = true, .fast_accumulation = options.fast_accumulation};
  a.groups.bind(problem.args, problem.args->groups);
  bind_side(program, problem, problem.args->a, a);
  bind_side(program, problem, problem.args->b, b);
  return problem;
}

void plan(Program& program, const GroupedProblem& problem) {
  if (program.target().cuda) return grouped_gemm_cuda(program, problem);
  grouped_gemm_cpu(program, problem);
}

// [groups, n], dense.
Tensor stacked_bias(Program& program, const PerGroup& bias, DType dtype) {
  if (bias.parts.empty()) return dense(program, bias.stacked, dtype);
  return materialize(program, stacked_rows(program, bias, dtype));
}

// Lets `write` fill matrices with contiguous rows and one stride, and sees that the values end up in `out`.
template <class Write>
void write_per_group(Program& program, const PerGroup& out, bool reads, Write write) {
  PerGroup staged = out;
  std::vector<Tensor*> tensors{&staged.stacked};
  for (Tensor& part : staged.parts) tensors.push_back(&part);
  std::erase_if(tensors, [](const Tensor* tensor) { return !*tensor; });
  if (tensors.empty()) return;
  const bool alike = std::ranges::all_of(tensors, [&](const Tensor* tensor) {
    return tensor->has_contiguous_rows() && tensor->strides == tensors.front()->strides;
  });
  if (alike) return write(out, *tensors.front());
  std::vector<std::pair<Tensor, Tensor>> copies;
  for (Tensor* tensor : tensors) {
    if (tensor->strides == contiguous_strides(tensor->shape)) continue;
    copies.emplace_back(program.temporary(tensor->dtype, tensor->shape), *tensor);
    if (reads) copy(program, *tensor, copies.back().first);
    *tensor = copies.back().first;
  }
  write(staged, *tensors.front());
  for (const auto& [from, to] : copies) copy(program, from, to);
}

}  // namespace

void GroupedProblem::bind_scales(GroupedSide& side, const Operand& operand) {
  scaled = true;
  args.bind(side.scales, operand.scale_inv);
  side.line_stride = operand.scale_inv.stride(0);
  side.block_stride = operand.scale_inv.stride(1);
  side.height_bits = std::countr_zero(static_cast<unsigned>(block_height(operand.blocks)));
}

void GroupedProblem::describe_out(const Tensor& out) {
  GroupedGemmParams& p = *args;
  p.n = static_cast<int>(out.cols());
  p.out_dtype = out.dtype;
  p.out_stride = out.stride(-2) * size_of(out.dtype);
  aligned_out = out.has_aligned_rows() && p.out_stride % kVectorBytes == 0 &&
                out.cols() * size_of(out.dtype) % kVectorBytes == 0;
}

void grouped_gemm(Program& program, std::string_view op, const GroupedOperand& a, const GroupedOperand& b,
                  const Tensor& out, const GroupedGemmOptions& options) {
  ensure(!a.columnwise && b.groups.is_even() && !options.accumulate, "a product by rows has their operands");
  check_operands(op, a, b);
  const int64_t rows_of_b = b.groups.rows / b.groups.count;
  const int64_t n = b.columnwise ? width_of(b) : rows_of_b;
  const int64_t k = b.columnwise ? round_up(rows_of_b, b.operand.amax ? kStrip : 1) : width_of(b);
  require(width_of(a) == k, "{}: a's rows have {} elements, but b's matrices sum over {}. Make them agree.",
          op, width_of(a), k);
  Check(op, "out", out).present().wide().min_rank(1).writable();
  require(out.rows() == a.groups.rows && out.cols() == n, "{}: out has shape {}. Pass a tensor of shape {}.",
          op, out.shape, Dims{a.groups.rows, n});
  if (options.bias) options.bias.check(op, "bias", a.groups.count, {n});
  if (out.numel() == 0) return;

  GroupedProblem problem = problem_of(program, a, b, options);
  GroupedGemmParams& p = *problem.args;
  // b's groups are even, so its steps need only the index, which is all that a's groups share with them.
  const Group second{1, static_cast<int>(rows_of_b), 0, static_cast<int>(ceil_div(rows_of_b, kGroupTile))};
  for (GroupSteps* steps : {&p.b.steps, &p.b.scale_steps}) *steps = {.group = steps->bytes_to(second)};
  p.k = static_cast<int>(k);
  problem.length = k;
  problem.row_tiles = a.groups.tiles() + (a.groups.is_even() ? 0 : 1);  // One more for what is left over.
  problem.has_bias = static_cast<bool>(options.bias);
  problem.args.bind(p.bias, stacked_bias(program, options.bias, out.dtype));
  write_matrix(program, out, [&](const Tensor& matrix) {
    problem.describe_out(matrix);
    p.out_steps = {.row = p.out_stride};
    problem.args.bind(p.out, matrix);
    plan(program, problem);
  });
}

void grouped_gemm_over_rows(Program& program, std::string_view op, const GroupedOperand& a,
                            const GroupedOperand& b, const PerGroup& out, const GroupedGemmOptions& options) {
  ensure(a.columnwise && b.columnwise && b.parts.empty() && !options.bias,
         "a product over rows has their operands");
  check_operands(op, a, b);
  require(a.groups.rows == b.groups.rows && a.groups.is_even() == b.groups.is_even(),
          "{}: a has {} rows and b {}. Give them the same groups.", op, a.groups.rows, b.groups.rows);
  const Dims shape{width_of(a), width_of(b)};
  out.check(op, "out", a.groups.count, shape, true);
  if (shape.product() == 0) return;

  write_per_group(program, out, options.accumulate, [&](const PerGroup& matrices, const Tensor& first) {
    GroupedProblem problem = problem_of(program, a, b, options);
    GroupedGemmParams& p = *problem.args;
    p.over_rows = true;
    p.accumulate = options.accumulate;
    p.m = static_cast<int>(shape[0]);
    p.k = a.operand.padded ? kGroupTile : 1;  // A Hadamard transform spreads values into the padding.
    problem.length = a.operand.padded ? a.groups.padded_rows() : a.groups.rows;
    problem.row_tiles = a.groups.count * ceil_div(p.m, kGroupTile);
    problem.describe_out(first);
    p.out_listed = !matrices.stacked;
    if (matrices.stacked) p.out_steps = {.group = first.stride(0) * size_of(first.dtype)};
    problem.args.bind(p.out, matrices.stacked);
    for (size_t i = 0; i < matrices.parts.size(); ++i)
      problem.list.bind(problem.list->data[i], matrices.parts[i]);
    problem.aligned_out =
        problem.aligned_out && std::ranges::all_of(matrices.parts, &Tensor::has_aligned_rows);
    plan(program, problem);
  });
}

}  // namespace ng::ops
