#include "ops/permute/permute.h"

#include "c_api/call.h"
#include "ops/permute/route_map.h"

using namespace ng;
using namespace ng::c_api;

ng_status ng_route_map_from_mask(const DLTensor* routing_map, int64_t capacity, const DLTensor* row_id_map,
                                 const DLTensor* counts, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor mask = call.input("routing_map", routing_map);
    const Tensor map = call.optional_output("row_id_map", row_id_map);
    ops::map_from_mask(call.program(), call.op(), mask, capacity, map,
                       call.optional_output("counts", counts));
  });
}

ng_status ng_route_map_from_ids(const DLTensor* routing_map, int64_t num_experts, int64_t capacity,
                                const DLTensor* row_id_map, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor ids = call.input("routing_map", routing_map);
    ops::map_from_ids(call.program(), call.op(), ids, num_experts == 0 ? ops::kMostExperts : num_experts,
                      capacity, call.output("row_id_map", row_id_map));
  });
}

ng_status ng_route_map_from_chunks(const DLTensor* split_sizes, const DLTensor* sorted_index,
                                   const DLTensor* row_id_map, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor sizes = call.input("split_sizes", split_sizes);
    const Tensor order = call.input("sorted_index", sorted_index);
    ops::map_from_chunks(call.program(), call.op(), sizes, order, call.output("row_id_map", row_id_map));
  });
}

ng_status ng_permute(const DLTensor* x, const DLTensor* probs, const DLTensor* row_id_map, const DLTensor* y,
                     const DLTensor* permuted_probs, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor tokens = call.input("x", x);
    const Tensor probabilities = call.optional_input("probs", probs);
    const Tensor map = call.input("row_id_map", row_id_map);
    const Tensor rows = call.output("y", y);
    ops::permute(call.program(), call.op(), map, tokens, probabilities, rows,
                 call.optional_output("permuted_probs", permuted_probs));
  });
}

ng_status ng_permute_backward(const DLTensor* grad_y, const DLTensor* grad_permuted_probs,
                              const DLTensor* row_id_map, const DLTensor* grad_x, const DLTensor* grad_probs,
                              ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor map = call.input("row_id_map", row_id_map);
    if (grad_x != nullptr) {
      const Tensor rows = call.input("grad_y", grad_y);
      ops::unpermute(call.program(), call.op(), map, rows, {}, call.output("grad_x", grad_x));
    }
    if (grad_probs != nullptr) {
      const Tensor of_rows = call.input("grad_permuted_probs", grad_permuted_probs);
      ops::unpermute_probs(call.program(), call.op(), map, of_rows, call.output("grad_probs", grad_probs));
    }
  });
}

ng_status ng_unpermute(const DLTensor* x, const DLTensor* merging_probs, const DLTensor* row_id_map,
                       const DLTensor* y, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor rows = call.input("x", x);
    const Tensor weights = call.optional_input("merging_probs", merging_probs);
    const Tensor map = call.input("row_id_map", row_id_map);
    ops::unpermute(call.program(), call.op(), map, rows, weights, call.output("y", y));
  });
}

ng_status ng_unpermute_backward(const DLTensor* grad_y, const DLTensor* x, const DLTensor* merging_probs,
                                const DLTensor* row_id_map, const DLTensor* grad_x,
                                const DLTensor* grad_merging_probs, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor gradient = call.input("grad_y", grad_y);
    const Tensor rows = call.optional_input("x", x);
    const Tensor weights = call.optional_input("merging_probs", merging_probs);
    const Tensor map = call.input("row_id_map", row_id_map);
    const Tensor of_rows = call.optional_output("grad_x", grad_x);
    ops::unpermute_backward(call.program(), call.op(), map, rows, weights, gradient, of_rows,
                            call.optional_output("grad_merging_probs", grad_merging_probs));
  });
}
