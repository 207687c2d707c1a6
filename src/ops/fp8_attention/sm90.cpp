#include "ops/fp8_attention/sm90.h"

#include <algorithm>

#include "ops/attention/attention_backends.h"
#include "ops/fp8_attention/sm90_params.h"

namespace ng::ops {
namespace {

using fp8::Goal;
using fp8::Shape;

constexpr int64_t kSectionBytes = int64_t{16} << 20;
constexpr int64_t kLeastSharedBytes = int64_t{227} << 10;
constexpr int kMostStages = 6;
// Shorter sequences would be mostly padding in their tiles.
constexpr int64_t kShortLength = 16;
constexpr int64_t kMostHeadRows = int64_t{1} << 30;  // Kernels count them in 32 bits.

Shape shape_of(Goal goal, const AttentionParams& p) {
  const auto width = [](int64_t size) { return size <= 64 ? 64 : 128; };
  Shape shape{goal, 3, goal == Goal::kOut ? 128 : 64, kMostStages, width(p.key_size), width(p.value_size)};
  if (shape.is_backward() && shape.sums() > 128) shape.groups = 2;
  while (shape.shared_bytes() > kLeastSharedBytes) --shape.stages;
  return shape;
}

int64_t padded_rows(const AttentionParams& p, const Side& side) {
  if (side.packed) return (p.sequences + side.rows / fp8::kLaidRows) * fp8::kLaidRows;
  return p.sequences * round_up(side.rows, fp8::kLaidRows);
}

class Planner {
 public:
  Planner(Program& program, const Fp8Pass& pass, const Arguments<AttentionParams>& args)
      : program_(program), pass_(pass), args_(args) {
    shared_.bind(shared_->query_scale_inv, pass.query_scale_inv);
    shared_.bind(shared_->key_scale_inv, pass.key_scale_inv);
    shared_.bind(shared_->value_scale_inv, pass.value_scale_inv);
    shared_.bind(shared_->grad_out_scale_inv, pass.grad_out_scale_inv);
  }

  void forward() {
    WriterParams& writer = shared_->out_writer;
    writer.power_of_two = pass_.out_quantizer.power_of_two;
    shared_.bind(writer.given_scale, pass_.out_quantizer.scale);
    shared_.bind(writer.amax, pass_.out_quantizer.amax);
    shared_.bind(writer.scale, pass_.out_scale);
    shared_.bind(writer.scale_inv, pass_.out_scale_inv);
    multiply(lay_out(Goal::kOut), pass_.out.dtype);
  }

  // Both kernels read what both layings measure.
  void backward() {
    const AttentionParams& p = *args_;
    shared_.bind(shared_->out_scale_inv, pass_.out_scale_inv);
    shared_->padded_queries = padded_rows(p, p.queries);
    shared_.bind(shared_->statistics,
                 program_.temporary(DType::kFloat32, {p.query_heads, shared_->padded_queries, 2}));
    shared_.bind(shared_->norms, program_.zeros(DType::kFloat32, {p.sequences, p.key_heads, 2}));
    const Stream queries = lay_out(Goal::kKeysAndValues);
    multiply(lay_out(Goal::kQueries), pass_.gradients.query.dtype);
    multiply(queries, pass_.gradients.query.dtype);
  }

 private:
  struct Stream {
    Shape shape;
    Arguments<fp8::Params> params;
  };

  static std::string config(const Shape& shape, DType wide, DType grad) {
    return format("ng::fp8::Config<{}, {}, static_cast<ng::fp8::Goal>({}), {}, {}, {}, {}, {}>",
                  kernel_type(wide), kernel_type(grad), static_cast<int>(shape.goal), shape.groups,
                  shape.columns, shape.stages, shape.key_width, shape.value_width);
  }

  Stream lay_out(Goal goal) {
    const AttentionParams& p = *args_;
    const Shape shape = shape_of(goal, p);
    const bool of_queries = shape.is_transposed();
    const int64_t heads = of_queries ? p.query_heads : p.key_heads;
    Arguments<fp8::Params> f = shared_;
    f->padded_columns = padded_rows(p, of_queries ? p.queries : p.keys);
    f.bind(f->tiles, program_.temporary(DType::kUInt8, {heads, f->padded_columns, shape.tile_width()}));
    f.bind(f->jobs_taken, program_.temporary(DType::kInt32, {1}));
    const std::string name = of_queries ? config(shape, pass_.out.dtype, pass_.grad_out.dtype)
                                        : config(shape, DType::kE4M3, DType::kE4M3);
    program_.launch({"ops/fp8_attention/sm90_tiles.cu", format("ng::fp8::lay_out_tiles<{}>", name),
                     heads * f->padded_columns / fp8::kLaidRows, fp8::kLayingThreads},
                    {args_, f});
    return {shape, f};
  }

  void multiply(Stream stream, DType written) {
    const AttentionParams& p = *args_;
    auto& [shape, f] = stream;
    const Side& rows = shape.is_transposed() ? p.keys : p.queries;
    const Side& columns = shape.is_transposed() ? p.queries : p.keys;
    const int64_t fold = shape.is_transposed() ? 1 : p.group;
    const int64_t block_rows = int64_t{shape.groups} * fp8::kOwnedRows;
    const int64_t spare_slots = ceil_div(fold, shape.groups) + 1;
    const int64_t lanes = p.key_heads * (rows.packed ? 1 : p.sequences);
    const int64_t slots = rows.packed ? p.sequences * spare_slots + rows.rows * fold / block_rows
                                      : ceil_div(round_up(rows.rows, fp8::kOwnedRows) * fold, block_rows);
    const int64_t blocks = std::min<int64_t>(lanes * slots, program_.target().multiprocessors);

    // A section's tiles fit in the L2 cache, unless it would have too few jobs to end evenly.
    const int64_t most_streamed = round_up(columns.rows, shape.columns) * (p.group / fold);
    const int64_t streamed = most_streamed / (columns.packed ? p.sequences : 1) + 1;
    const int64_t least_section =
        std::max(kSectionBytes / (streamed * shape.tile_width()), ceil_div(2 * blocks, slots));
    f->fold = Divisor::of(fold);
    f->lanes = static_cast<int>(lanes);
    f->slots = static_cast<int>(slots);
    f->spare_slots = static_cast<int>(spare_slots);
    f->section = static_cast<int>(ceil_div(lanes, std::max<int64_t>(lanes / least_section, 1)));
    if (shape.is_backward() && most_streamed > fp8::kCarriedColumns) {
      f.bind(f->carried, program_.temporary(DType::kFloat32, {blocks, shape.sums(), block_rows}));
    }
    const char* kernel = shape.is_backward() ? "backward" : "forward";
    const DType grad = shape.is_backward() ? pass_.grad_out.dtype : DType::kE4M3;
    program_.launch({format("ops/fp8_attention/sm90_{}.cu", kernel),
                     format("ng::fp8::{}<{}>", kernel, config(shape, written, grad)), blocks, shape.threads(),
                     shape.shared_bytes()},
                    {args_, f});
  }

  Program& program_;
  const Fp8Pass& pass_;
  const Arguments<AttentionParams>& args_;
  Arguments<fp8::Params> shared_;
};

const char* objection_to_options(const Fp8Pass& pass) {
  if (pass.backend != AttentionBackend::kFastest) return "that back end was asked for";
  if (pass.dropout != 0) return "there is dropout";
  if (pass.bias || pass.alibi) return "there is a bias";
  if (pass.hidden) return "the mask is arbitrary";
  if (pass.query_extents.padding || pass.key_extents.padding) return "the padding is a mask, and not lengths";
  if (pass.page_table) return "the cache is paged";
  if (pass.splits > 1) return "the keys are to be split";
  if (pass.scale <= 0) return "the scale is not positive";
  if (pass.gradients.sink_logits) return "the sinks have a gradient";
  return nullptr;
}

const char* objection_to_tensors(const Fp8Pass& pass) {
  for (const Tensor* tensor : {&pass.query, &pass.key, &pass.value}) {
    if (tensor->dtype != DType::kE4M3) return "query, key or value is not E4M3";
    if (tensor->numel() == 0 || pass.sequences() == 0) return "a tensor is empty";
    if (tensor->cols() % 16 != 0) return "a head size is not a multiple of 16";
    if (tensor->cols() > 128) return "a head size is over 128";
    if (tensor->size(0) * tensor->size(1) <= kShortLength * pass.sequences())
      return "the sequences are short";
    if (tensor->rows() > kMostHeadRows) return "a tensor has over 2^30 heads in all";
  }
  return nullptr;
}

bool has_vectors(const Tensor& tensor) { return tensor.rank() != 4 || tensor.has_aligned_rows(); }

}  // namespace

const char* sm90_objection(const Target& target, const Fp8Pass& pass) {
  if (target.architecture != 90 || target.capability != 90 || target.shared_memory < kLeastSharedBytes) {
    return "the FP8 kernels need a Hopper GPU";
  }
  const char* objection = objection_to_options(pass);
  return objection != nullptr ? objection : objection_to_tensors(pass);
}

void fp8_attention_sm90(Program& program, const Fp8Pass& pass, const Tensor& max_logit) {
  plan_attention_pass(program, pass, max_logit, {has_vectors, has_vectors},
                      [&](AttentionPass&, const Arguments<AttentionParams>& args) {
                        Planner planner(program, pass, args);
                        pass.is_backward() ? planner.backward() : planner.forward();
                      });
}

}  // namespace ng::ops
