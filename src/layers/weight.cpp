#include "layers/weight.h"

#include <algorithm>
#include <utility>

#include "core/checks.h"
#include "ops/collective/shared_amax.h"
#include "ops/copy/copy.h"
#include "ops/grouped/grouped_quantize.h"

namespace ng::layers {
namespace {

ops::GroupedTensor oriented(ops::GroupedTensor codes, bool flipped) {
  if (flipped) std::swap(codes.forms.rowwise, codes.forms.columnwise);
  return codes;
}

}  // namespace

Weight::Weight(std::string_view op, const Precision& precision, WeightOptions options, bool of_experts,
               ops::Ranks ranks)
    : options_(std::move(options)), ranks_(std::move(ranks)), dtype_(precision.dtype) {
  auto& [parts, stored, transposed, fill_cache, cache] = options_;
  ensure(!parts.empty(), "a weight has parts");
  stored.resize(parts.size());
  const bool is_plain = std::ranges::none_of(stored, &std::optional<StoredMatrix>::has_value);
  ensure(!transposed || is_plain || (parts.size() == 1 && !of_experts),
         "only a whole's codes are transposed");
  Check(op, "weight", parts[0]).present().rank(2);
  if (of_experts) {
    ops::PerGroup{parts}.check(op, "weight", std::ssize(parts), parts[0].shape);
    groups_ = ops::even_groups(op, std::ssize(parts), parts[0].rows());
  }
  const int axis = part_axis();
  shape_ = parts[0].shape;
  shape_[axis] = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    Check(op, "weight", parts[i]).present().wide().rank(2).dtype(parts[0].dtype);
    Dims expected = shape_;
    expected[axis] = parts[i].size(axis);
    Check(op, "weight", parts[i]).shape(expected);
    if (auto& matrix = stored[i]) {
      Check(op, "weight", parts[i]).shape({matrix->rows(), matrix->cols()});
      if (transposed) matrix = matrix->transposed();
    }
    shape_[axis] += parts[i].size(axis);
  }
  require(precision.converts || parts[0].dtype == precision.dtype,
          "{}: the input has dtype {}, but weight has {}. Convert one of them, or run under the framework's "
          "autocast.",
          op, precision.dtype, parts[0].dtype);
  const auto& first = stored.front();
  flipped_ = transposed && !first && !precision.recipe.weight.custom;
  if (of_experts) stored_experts_ = StoredExperts::of(stored, groups_);
  const bool is_one_operand = of_experts ? stored_experts_.has_value() : parts.size() == 1;
  as_stored_ = is_one_operand && first && first->has_format_of(precision.recipe.weight);
  ensure(!as_stored_ || !(fill_cache || cache), "stored codes are not cached");
}

ops::Producer Weight::values(Program& program, const ops::Quantizer& quantizer) const {
  const auto& parts = options_.parts;
  const DType dtype = quantizer.quantizes() ? parts.front().dtype : dtype_;
  if (stored_experts_) return stored_experts_->values(program, dtype);
  const auto producer = [&](const Tensor& matrix) {
    return ops::identity(program, is_transposed() && !flipped_ ? matrix.transposed() : matrix, dtype_);
  };
  if (parts.size() == 1) {
    if (const auto& stored = options_.stored.front()) return stored->values(program, dtype);
    return producer(parts.front());
  }
  const Tensor whole = program.temporary(dtype, shape_);
  int64_t first = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const int64_t size = parts[i].size(part_axis());
    const Tensor place = whole.slice(part_axis(), std::exchange(first, first + size), size);
    if (const auto& stored = options_.stored[i]) {
      ops::write(program, stored->values(program, dtype), {}, {.plain = place});
    } else {
      ops::copy(program, parts[i], place);
    }
  }
  return producer(whole);
}

ops::GroupedTensor Weight::quantize(Program& program, const ops::Quantizer& quantizer,
                                    ops::Usage usage) const {
  if (flipped_) std::swap(usage.rowwise, usage.columnwise);
  if (experts() == 0) {
    ops::Producer shard = values(program, quantizer);
    const ops::Quantizer shared = ops::with_shared_amax(program, ranks_, shard, quantizer, usage);
    return oriented({.forms = ops::quantize(program, shard, shared, usage)}, flipped_);
  }
  if (std::ranges::none_of(options_.stored, &std::optional<StoredMatrix>::has_value))
    return oriented(ops::grouped_quantize(program, {options_.parts}, dtype_, quantizer, usage), flipped_);
  return ops::grouped_quantize(program, values(program, quantizer), groups_, quantizer, usage);
}

// A grouped product has to be told which way its codes run in the matrices that were quantized.
ops::GroupedOperand Weight::operand(ops::GroupedTensor codes, bool columnwise) const {
  codes = oriented(std::move(codes), flipped_);
  return columnwise != flipped_ ? codes.columnwise() : codes.rowwise();
}

int64_t Weight::cache_bytes(const ops::Quantizer& quantizer) const {
  const Dims shape = quantized_shape();
  return experts() > 0 ? ops::storage_bytes(quantizer, groups_, shape[1])
                       : ops::storage_bytes(quantizer, shape[0], shape[1]);
}

ops::GroupedTensor Weight::cached(const ops::Quantizer& quantizer) const {
  const Dims shape = quantized_shape();
  if (experts() > 0) return oriented(ops::stored(options_.cache, quantizer, groups_, shape[1]), flipped_);
  return oriented({.forms = ops::stored(options_.cache, quantizer, shape[0], shape[1])}, flipped_);
}

std::optional<ops::GroupedOperand> Weight::stored_rowwise(Program& program) const {
  if (stored_experts_ && as_stored_) return stored_experts_->rowwise(program);
  if (const auto& stored = options_.stored.front(); stored && as_stored_)
    return ops::GroupedOperand{stored->rowwise(program)};
  return std::nullopt;
}

ops::GroupedOperand Weight::rowwise(Pass& pass, const ops::Quantizer& quantizer, bool before_columnwise) {
  if (const auto stored = stored_rowwise(pass.program)) return *stored;
  if (options_.cache) {
    codes_ = cached(quantizer);
    return operand(codes_, false);
  }
  ops::Usage usage{.rowwise = true, .columnwise = before_columnwise};
  if (options_.fill_cache) {
    usage.storage = pass.program.temporary(DType::kUInt8, {cache_bytes(quantizer)});
    pass.add_weight_cache(usage.storage);
  }
  codes_ = quantize(pass.program, quantizer, usage);
  if (!options_.fill_cache && !before_columnwise) codes_.forms.columnwise = {};
  return operand(codes_, false);
}

void Weight::refill_cache(Program& program, const ops::Quantizer& quantizer) const {
  ensure(options_.cache && options_.cache.size(0) == cache_bytes(quantizer), "a cache fits its weight");
  quantize(program, quantizer, {.rowwise = true, .storage = options_.cache});
}

// Whether codes are kept depends on the input's rows, and which of its caller's tensors a pass keeps must
// not: a compiled graph serves many sizes, and a write to the weight has to be noticed at all of them.
void Weight::keep(Program& program) const {
  if (codes_.forms.columnwise) {
    operand(codes_, true).keep(program);
    if (options_.cache || options_.fill_cache) return;
  } else {
    codes_.forms.keep_scale(program);
  }
  keep_values(program);
}

Tensor Weight::matrix(Program& program) const {
  ensure(experts() == 0 || !is_transposed(), "experts' weights that are inspected are not transposed");
  const bool is_stored = std::ranges::any_of(options_.stored, &std::optional<StoredMatrix>::has_value);
  ops::Producer rows = experts() > 0 && !is_stored
                           ? ops::stacked_rows(program, {options_.parts}, parts().front().dtype)
                           : values(program, {.scaling = ops::Scaling::kCurrent});
  if (is_stored) rows.dtype = DType::kFloat32;
  const Tensor whole = rows.source ? rows.source : ops::materialize(program, rows);
  return flipped_ ? whole.transposed() : whole;
}

void Weight::keep_values(Program& program) const {
  for (size_t i = 0; i < options_.parts.size(); ++i) {
    if (const auto& stored = options_.stored[i]) {
      stored->keep(program);
    } else {
      program.keep(options_.parts[i]);
    }
  }
}

ops::GroupedOperand Weight::repeat(Program& program, const ops::Quantizer& quantizer,
                                   bool before_columnwise) {
  if (const auto stored = stored_rowwise(program)) return *stored;
  if (!codes_.forms.columnwise) {  // Otherwise both are in the cache.
    codes_ = quantize(program, ops::repeating(quantizer, codes_.forms),
                      {.rowwise = true, .columnwise = before_columnwise});
  }
  return operand(codes_, false);
}

ops::GroupedOperand Weight::columnwise(Program& program, const ops::Quantizer& quantizer) const {
  if (stored_experts_ && as_stored_) return stored_experts_->columnwise(program);
  if (const auto& stored = options_.stored.front(); stored && as_stored_)
    return {stored->columnwise(program)};
  if (codes_.forms.columnwise) return operand(codes_, true);
  return operand(quantize(program, ops::repeating(quantizer, codes_.forms), {.columnwise = true}), true);
}

}  // namespace ng::layers
