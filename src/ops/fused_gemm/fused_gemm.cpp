#include "ops/fused_gemm/fused_gemm.h"

#include <algorithm>
#include <utility>

#include "ops/gemm/gemm_sm90.h"

namespace ng::ops {
namespace {

// The share of the kernel's work that has to be of use. RoPE's own kernel takes as long as some 800 more
// bytes of the sum would, and no more than that may be lost.
double least_use(const Operand& a, bool rotates) {
  const auto bytes = static_cast<double>(a.data.cols() * size_of(a.data.dtype));
  return std::max(0.75, rotates ? bytes / (bytes + 800) : 0);
}

}  // namespace

class PendingProduct::Product {
 public:
  Product(GroupedProblem problem, Tensor out, bool pairs, int64_t head_size)
      : problem_(std::move(problem)), out_(std::move(out)), pairs_(pairs), head_size_(head_size) {}

  void settle(Program& program) {
    if (!stored_) grouped_gemm_cuda(program, storing());
  }

  // As Producer::feed.
  bool fuse(Program& program, ArgumentBytes producer, const TileWork& work, bool stores) {
    stores = stores || work.only_measures || std::exchange(computed_, true);
    if (!work.is_portable || (head_size_ > 0 && (stores || !work.only_stores))) settle(program);
    if (stored_) return false;
    // The kernel does not read x, so one that is not stored takes no memory.
    std::erase_if(producer.bindings, [&](const auto& binding) { return binding.buffer == out_.buffer; });
    const GroupedProblem problem = stores ? storing() : problem_;
    const std::string config = hopper_config(problem, pairs_);
    if (head_size_ > 0) {
      launch_on_hopper(
          program, problem, "ops/fused_gemm/rotated.cu",
          format("ng::grouped::multiply_and_rotate<{}, {}, {}>", config, work.producer, head_size_),
          {producer, work.arguments});
    } else {
      launch_on_hopper(
          program, problem, "ops/fused_gemm/activated.cu",
          format("ng::grouped::multiply_and_write<{}, {}, {}, ng::{}, {}>", config, work.producer,
                 work.writer, work.in_blocks ? "BlockParams" : "WriterParams", stores),
          {producer, work.arguments});
    }
    return true;
  }

 private:
  GroupedProblem storing() {
    stored_ = true;
    GroupedProblem problem = problem_;
    problem.args.bind(problem.args->out, out_);
    return problem;
  }

  GroupedProblem problem_;  // Without its result.
  Tensor out_;
  bool pairs_;
  int64_t head_size_;
  bool computed_ = false;
  bool stored_ = false;
};

PendingProduct PendingProduct::of_heads(int64_t head_size) {
  PendingProduct product;
  product.head_size_ = head_size;
  return product;
}

bool PendingProduct::accept(Program& program, const Operand& a, const Operand& b, const Tensor& out,
                            const GemmOptions& options) {
  const bool rotates = head_size_ > 0;
  const bool fits = rotates ? head_size_ == 64 || head_size_ == 128
                            : out.cols() % (pairs_ ? 2 * kGroupTile : kGroupTile) == 0;
  if (!fits || size_of(out.dtype) != 2 || b.blocks == Blocks::kFp8Runs) return false;
  std::optional<GroupedProblem> problem =
      as_hopper_problem(program, a, b, out, options, least_use(a, rotates));
  if (!problem) return false;
  product_ = std::make_shared<Product>(std::move(*problem), out, pairs_, head_size_);
  return true;
}

void PendingProduct::settle(Program& program) const {
  if (product_) product_->settle(program);
}

Producer PendingProduct::feed(Producer producer, bool stores) const {
  if (!product_) return producer;
  producer.feed = [product = product_, arguments = producer.arguments, stores](Program& program,
                                                                               const TileWork& work) {
    return product->fuse(program, arguments, work, stores);
  };
  return producer;
}

}  // namespace ng::ops
