// Scaled dot-product attention, in memory that is linear in the length.
//
// Tensors are [batch, length, heads, head size] with any strides, so one form serves every layout and packed
// QKV. Packed sequences are a batch of one, with offsets. Query head i reads key and value head
// i / (query heads / key heads). The value's head size may differ from the key's.
//
// Positions count from a sequence's first real row, and its length runs to its last. Padding, and a query
// that sees no key, give zeros and zero gradients. What padding holds, NaN included, reaches no result.
#pragma once

#include <string>
#include <string_view>

#include "ops/attention/query_sums.h"
#include "runtime/library.h"
#include "runtime/program.h"

namespace ng::ops {

// Query i sees keys i + d - left to i + d + right, and -1 is no bound. The diagonal d is 0, or with
// `bottom_right` the length of the sequence's keys less that of its queries. ALiBi measures from it too.
struct Window {
  int64_t left = -1;
  int64_t right = -1;
  bool bottom_right = false;

  static constexpr Window causal(bool bottom_right = false) { return {-1, 0, bottom_right}; }
  bool is_bounded() const { return left >= 0 || right >= 0; }
};

// Which rows of the queries, or of the keys, are real: all, or as one of the first three says. The host never
// reads these. Values that would leave the tensors are clamped.
struct Extents {
  Tensor lengths;     // INT32 [sequences].
  Tensor cumulative;  // INT32 [sequences + 1]: the running sum of the lengths.
  Tensor padding;     // Bool or bytes [batch, length], set where a row is not real.
  // INT32 [sequences + 1], for packed sequences: the row at which each starts. It may be `cumulative`.
  Tensor starts;
  int64_t longest = 0;  // A hint that shapes the launch, and changes no result. 0 if it is not known.

  explicit operator bool() const { return lengths || cumulative || padding; }
};

enum class AttentionBackend : uint8_t { kFastest, kCudnn, kTiled };

struct Attention {
  Tensor query;
  Tensor key;  // With a page table, key and value are [pages, page size, heads, head size].
  Tensor value;
  Window window = Window::causal();
  Extents query_extents;
  Extents key_extents;
  Tensor page_table;  // INT32 [sequences, pages of each]. Forward only.
  // These two are [sequences or 1, heads or 1, queries or 1, keys or 1]. They are indexed by row, or by
  // position if sequences are packed or paged. Such a sequence is cut to the length that they have.
  Tensor hidden;  // Bool or bytes, set where a query does not see a key.
  Tensor bias;    // Any wide dtype. It is added to the scaled scores, and may hold -inf.
  bool bias_before_scale = false;
  bool alibi = false;
  Tensor alibi_slopes;    // FP32 [heads] or [sequences, heads]. Absent, they are the ALiBi paper's.
  bool has_sink = false;  // Softmax's denominator gains exp(sink_logits[head]).
  Tensor sink_logits;     // Any wide dtype, [heads]. Absent, they are 0.
  float scale = 1;
  float dropout = 0;           // Of the probabilities.
  Tensor random_state;         // Needed for dropout; backward takes the same.
  bool deterministic = false;  // Gradients repeat bit for bit.
  // Forward reports the largest score. Backward is told too, as this has a part in the choice of back end.
  bool wants_max_logit = false;
  int64_t splits = 0;  // Into how many parts decoding splits the keys. 0 lets it choose.
  AttentionBackend backend = AttentionBackend::kFastest;  // One that cannot serve raises, with its reason.
  // INT32 [sequences], added to each one's diagonal. With it, queries and keys can be any parts of a longer
  // one.
  Tensor diagonal_shifts;
  // The results are to be merged with others. A query whose keys the bias hides has a log_sum_exp of -inf.
  bool is_part = false;

  int64_t sequences() const {
    return query_extents.starts ? query_extents.starts.numel() - 1 : query.size(0);
  }
  // Of a sequence with its padding, of all packed ones, or of a sequence's pages.
  int64_t key_rows() const { return key.size(1) * (page_table ? page_table.cols() : 1); }
};

struct AttentionResults {
  Tensor out;  // [batch, query length, query heads, value head size].
  // Contiguous FP32 [batch, query heads, query length], with the sink's share. Backward needs it, and it may
  // otherwise be absent. Of padding and of queries that see no key, it is unspecified.
  Tensor log_sum_exp;
  Tensor max_logit;  // Any wide dtype, [query heads]: the largest score that a query sees, or -inf.
};

// Shaped and typed like the inputs. Those of the bias and the sinks are computed if they are present.
struct AttentionGradients {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor bias;
  Tensor sink_logits;
  QuerySums* query_sums = nullptr;  // If it is given, a back end may fill it in and leave `query` unwritten.
};

// `op` is the name for messages.
void attention(Program& program, std::string_view op, const Attention& attention,
               const AttentionResults& results);

// With dropout, `attention` must have the options that forward had, `deterministic` among them: they decide
// which generator draws the mask.
void attention_backward(Program& program, std::string_view op, const Attention& attention,
                        const AttentionResults& results, const Tensor& grad_out,
                        const AttentionGradients& gradients);

// The back end that forward or backward takes when the other tensors are contiguous, and why if it is not the
// fastest: "cuDNN", "pipelined CUDA kernel", or "tiled CUDA kernel (cuDNN has no float32 attention)".
std::string attention_backend(const Target& target, std::string_view op, const Attention& attention,
                              bool backward, bool bias_gradient = false);

LibraryInfo cudnn_info();

}  // namespace ng::ops
