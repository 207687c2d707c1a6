#include "ops/fused_gemm/fused_gemm.h"

#include <utility>

#include "ops/gemm/gemm_sm90.h"

namespace ng::ops {

class PendingProduct::Product {
 public:
  Product(GroupedProblem problem, Tensor out, bool pairs)
      : problem_(std::move(problem)), out_(std::move(out)), pairs_(pairs) {}

  void settle(Program& program) {
    if (!stored_) grouped_gemm_cuda(program, storing());
  }

  // As Producer::feed.
  bool fuse(Program& program, ArgumentBytes activation, const TileWork& work, bool stores) {
    if (!work.is_portable) settle(program);
    if (stored_) return false;
    stores = stores || work.only_measures || std::exchange(computed_, true);
    activation.bindings.clear();  // The kernel does not read x, so one that is not stored takes no memory.
    launch_on_hopper(
        program, stores ? storing() : problem_, "ops/fused_gemm/fused_gemm.cu",
        format("ng::grouped::multiply_and_write<{}, {}, {}, ng::{}, {}>", hopper_config(problem_, pairs_),
               work.producer, work.writer, work.in_blocks ? "BlockParams" : "WriterParams", stores),
        {activation, work.arguments});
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
  bool computed_ = false;
  bool stored_ = false;
};

bool PendingProduct::accept(Program& program, const Operand& a, const Operand& b, const Tensor& out,
                            const GemmOptions& options) {
  const bool in_whole_tiles = out.cols() % (pairs_ ? 2 * kGroupTile : kGroupTile) == 0;
  if (!in_whole_tiles || size_of(out.dtype) != 2 || b.blocks == Blocks::kFp8Runs) return false;
  constexpr double kLeastUse = 0.75;
  std::optional<GroupedProblem> problem = as_hopper_problem(program, a, b, out, options, kLeastUse);
  if (!problem) return false;
  product_ = std::make_shared<Product>(std::move(*problem), out, pairs_);
  return true;
}

void PendingProduct::settle(Program& program) const {
  if (product_) product_->settle(program);
}

Producer PendingProduct::feed(Producer activation, bool stores) const {
  if (!product_) return activation;
  activation.feed = [product = product_, arguments = activation.arguments, stores](Program& program,
                                                                                   const TileWork& work) {
    return product->fuse(program, arguments, work, stores);
  };
  return activation;
}

}  // namespace ng::ops
