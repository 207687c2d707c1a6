#include "ops/attention/cudnn_rules.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

namespace ng::ops::cudnn {
namespace {

// cuDNN is not trusted with offsets that overflow 32 bits, nor with more than a grid's short axes hold.
constexpr int64_t kMostElements = std::numeric_limits<int32_t>::max();
constexpr int64_t kMostSequencesOrHeads = 32768;
constexpr int64_t kMostQuadraticWorkspace = int64_t{256} << 20;
constexpr int64_t kLeastLengthBucket = 128;
constexpr int64_t kLeastPackedSequences = 16;

int64_t bucket(int64_t size, int64_t least) {
  return std::max(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size))), least);
}

bool is_packed(const AttentionPass& pass) { return pass.query_extents.starts || pass.key_extents.starts; }

bool is_same(const Tensor& first, const Tensor& second) {
  return first.buffer == second.buffer && first.offset == second.offset && first.strides == second.strides;
}

// Whether every sequence is certain to have as many keys as queries. Forward and backward need not share
// their tensors, so with dropout, where they must agree, only the shapes count.
bool is_square(const AttentionPass& pass) {
  const Extents& queries = pass.query_extents;
  const Extents& keys = pass.key_extents;
  if (pass.dropout != 0 && (queries || keys)) return false;
  return pass.query.size(1) == pass.key.size(1) && is_same(queries.lengths, keys.lengths) &&
         is_same(queries.cumulative, keys.cumulative) && is_same(queries.padding, keys.padding) &&
         is_same(queries.starts, keys.starts);
}

// cuDNN combines fewer options with the bottom-right diagonal, and every bound costs it time.
Window simplest_window(const AttentionPass& pass, int64_t length) {
  const auto bound = [&](int64_t keys) { return keys >= length ? -1 : keys; };
  Window window{bound(pass.window.left), bound(pass.window.right)};
  window.bottom_right = pass.window.bottom_right && (window.is_bounded() || pass.alibi) && !is_square(pass);
  return window;
}

// Hopper's dense backward gives a score of 0 to the 64 keys that would fill its last tile, unless the mask
// hides them. Where log_sum_exp is below -88 their probabilities overflow, and the query's gradient is NaN.
bool meets_phantom_keys(const Setting& setting, const AttentionPass& pass) {
  const bool hides_them =
      pass.window.right == 0 && (pass.window.bottom_right || pass.query.size(1) <= pass.key.size(1));
  return setting.capability / 10 == 9 && pass.key.size(1) % 128 == 64 && !hides_them;
}

// On older GPUs cuDNN's ragged kernels lack too much, and ours are about as fast.
bool has_ragged_graphs(const Setting& setting) {
  const int generation = setting.capability / 10;
  return (generation == 9 || generation == 10) && setting.version >= 90700;
}

bool fits_ports(const Tensor& tensor) {
  if (tensor.rank() != 4) return is_dense(tensor);
  int64_t span = 1;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) < 0) return false;
    span += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  return tensor.has_aligned_rows() && !tensor.may_overlap() && span <= kMostElements;
}

bool nests(const Tensor& tensor, int outer, int inner) {
  return tensor.size(outer) == 1 || tensor.size(inner) == 1 || tensor.stride(outer) > tensor.stride(inner);
}

// A ragged graph is built for the strides of rows and heads. In these layouts those do not follow the length.
bool has_heads_within_rows(const Tensor& tensor) {
  return tensor.rank() != 4 || (fits_ports(tensor) && nests(tensor, 1, 2));
}

// In these they do not follow the batch size either, and the sequences follow each other.
bool has_rows_within_sequences(const Tensor& tensor) {
  return tensor.rank() != 4 || (has_heads_within_rows(tensor) && nests(tensor, 0, 1));
}

bool is_dense_if_heads(const Tensor& tensor) { return tensor.rank() != 4 || is_dense(tensor); }

// Whether so many rows have too many elements, with a head for each of the query's.
bool overflows(const AttentionPass& pass, int64_t rows) {
  return rows * pass.query.size(2) * std::max(pass.key.cols(), pass.value.cols()) > kMostElements;
}

const char* limit_of_options(const AttentionPass& pass) {
  if (pass.page_table) return "the cache is paged";
  if (pass.hidden) return "cuDNN takes an arbitrary mask only as a bias, which would be a wider copy of it";
  if (pass.wants_max_logit && !pass.is_backward()) return "the largest score is wanted";
  if (pass.scale <= 0) return "the scale is not positive";
  if (pass.dropout == 1) return "the dropout is 1";
  if (pass.alibi && (pass.window.right != 0 || pass.alibi_slopes.rank() == 2)) {
    return "cuDNN has ALiBi only under a causal mask, with one slope to a head";
  }
  if (pass.diagonal_shifts) return "cuDNN has no shifted diagonal";
  if (!pass.bias) return nullptr;
  const Tensor& bias = pass.bias;
  if (pass.bias_before_scale) return "cuDNN adds a bias only after the scale";
  if (is_packed(pass)) return "the sequences are packed and have a bias";
  if (bias.size(2) != pass.query.size(1) || bias.size(3) != pass.key.size(1) ||
      bias.select(0, 0).select(0, 0).may_overlap()) {
    return "the bias repeats along the queries or the keys";
  }
  if (!pass.gradients.bias) return nullptr;
  if (bias.dtype != pass.query.dtype) return "cuDNN gives a bias's gradient only in the type of the query";
  if (pass.query_extents.padding || pass.key_extents.padding)
    return "the bias has a gradient, and a padding mask may have holes";
  return nullptr;
}

const char* limit_of_sizes(const AttentionPass& pass) {
  const Tensor& query = pass.query;
  const int64_t head_size = std::max(query.cols(), pass.value.cols());
  if (query.numel() == 0 || pass.value.numel() == 0 || pass.sequences() == 0) return "a tensor is empty";
  if (query.cols() % 8 != 0 || pass.value.cols() % 8 != 0) return "a head size is not a multiple of 8";
  if (head_size > 256) return "a head size is over 256";
  if (std::max(pass.sequences(), query.size(2)) > kMostSequencesOrHeads) {
    return "there are over 32,768 sequences or heads";
  }
  if (overflows(pass, std::max(query.size(0) * query.size(1), pass.key.size(0) * pass.key.size(1)))) {
    return "a tensor, or cuDNN's copy of it for each query head, has 2^31 elements or more";
  }
  if (pass.bias && pass.bias.numel() > kMostElements) return "the bias has 2^31 elements or more";
  if (pass.key.size(1) == 1) return "there is one key";
  if (query.size(1) == 1) return "there is one query";
  if (pass.splits > 1) return "the keys are to be split, as only the decoding kernel does";
  return nullptr;
}

// What cuDNN lacks on this GPU, or in this form.
const char* gap(const Setting& setting, const AttentionPass& pass, const Form& form) {
  const int generation = setting.capability / 10;
  const bool has_extents = pass.query_extents || pass.key_extents;
  if (form.ragged && !has_ragged_graphs(setting)) {
    return has_extents || pass.bias || has_blind_queries(pass)
               ? "padding, biases and queries that see no key need Hopper or Blackwell, and cuDNN 9.7"
               : "the shape keeps changing, and cuDNN would build a plan for each";
  }
  const bool has_own_lengths = form.queries == pass.query.size(1) && form.keys == pass.key.size(1);
  if (pass.bias && (form.sequences != pass.sequences() || !has_own_lengths)) {
    return "the shape of the bias keeps changing, and cuDNN would build a plan for each";
  }
  if (form.window.bottom_right && (pass.bias || pass.alibi || pass.dropout != 0)) {
    return "cuDNN has no bias, ALiBi or dropout about the bottom-right diagonal";
  }
  if (pass.has_sink && !pass.is_backward() && setting.version < 91301) return "sinks need cuDNN 9.13.1";
  if (generation >= 10 && std::fmod(pass.dropout, 0.0625F) != 0) {
    return "cuDNN would round the dropout to a multiple of 1/16";
  }
  if (!pass.is_backward()) return nullptr;
  if (std::max(pass.query.cols(), pass.value.cols()) > 128 && generation < 9)
    return "a head size is over 128";
  if (pass.deterministic && generation != 9 && generation != 10) {
    return "cuDNN has no deterministic backward for this GPU";
  }
  return nullptr;
}

// A known fault of this version that the pass would meet.
const char* fault(const Setting& setting, const AttentionPass& pass, const Form& form) {
  const int64_t version = setting.version;
  const int generation = setting.capability / 10;
  if (version < 90501) return "cuDNN before 9.5.1 ignores the strides of grad_out";
  if (!pass.is_backward()) {
    const bool gives_nan = version >= 91300 && version < 91500 && form.window.right != 0;
    return gives_nan ? "cuDNN 9.13 and 9.14 give NaN without a causal mask" : nullptr;
  }
  if (version <= 91500 && !form.ragged && (form.queries % 128 != 0 || form.keys % 128 != 0)) {
    return "up to cuDNN 9.15.0, backward breaks CUDA graphs unless the lengths are multiples of 128";
  }
  const int64_t key_size = pass.key.cols();
  const int64_t value_size = pass.value.cols();
  if (version >= 91100 && generation == 9 && key_size != value_size &&
      std::min(key_size, value_size) >= 128 && (key_size != 192 || value_size != 128)) {
    return "from cuDNN 9.11, backward on Hopper is unreliable for unequal head sizes from 128, but for 192 "
           "and 128";
  }
  if (generation == 10 && pass.bias && (pass.dropout != 0 || pass.deterministic)) {
    return "on Blackwell, cuDNN's backward with a bias has neither dropout nor a fixed order";
  }
  return nullptr;
}

// Where cuDNN's workspace would not be linear in the length, or would overflow its offsets.
const char* excess(const Setting& setting, const AttentionPass& pass, const Form& form) {
  if (!pass.is_backward()) return nullptr;
  if (is_packed(pass) && (pass.key.cols() % 16 != 0 || pass.value.cols() % 16 != 0)) {
    return "unless head sizes are multiples of 16, cuDNN's workspace gives every packed sequence the full "
           "length";
  }
  if (!is_packed(pass) && overflows(pass, form.sequences * std::max(form.queries, form.keys))) {
    return "cuDNN's accumulators for the rounded shape would have 2^31 elements or more";
  }
  const double gradients_of_scores = 2.0 * static_cast<double>(form.sequences * pass.query.size(2)) *
                                     static_cast<double>(form.queries) * static_cast<double>(form.keys);
  if (gradients_of_scores <= kMostQuadraticWorkspace) return nullptr;
  if (pass.gradients.bias)
    return "cuDNN's workspace for a bias's gradient is quadratic, and over 256 MiB here";
  if (pass.deterministic && setting.capability / 10 == 9 && setting.version < 92500) {
    return "cuDNN's workspace for a deterministic backward is quadratic, and over 256 MiB here";
  }
  return nullptr;
}

}  // namespace

bool SteadySizes::admits(const std::string& place, const Dims& sizes) {
  const std::scoped_lock lock(mutex_);
  if (admitted_.size() == kMostPlaces && !admitted_.contains(place)) return false;
  std::vector<Dims>& admitted = admitted_[place];
  if (std::ranges::find(admitted, sizes) != admitted.end()) return true;
  if (admitted.size() == kMost) return false;
  admitted.push_back(sizes);
  return true;
}

const char* limit_of(const AttentionPass& pass) {
  if (pass.query.dtype == DType::kFloat32) return "cuDNN has no float32 attention";
  const char* limit = limit_of_sizes(pass);
  return limit != nullptr ? limit : limit_of_options(pass);
}

Form form_of(const Setting& setting, const AttentionPass& pass, SteadySizes& steady) {
  const Tensor& query = pass.query;
  const Tensor& key = pass.key;
  const Dims own_lengths{query.size(1), key.size(1)};
  Form form{.sequences = bucket(pass.sequences(), is_packed(pass) ? kLeastPackedSequences : 1),
            .queries = bucket(query.size(1), kLeastLengthBucket),
            .keys = bucket(key.size(1), kLeastLengthBucket)};

  // A size keeps its own graph if it is steady. Bits that must repeat may not depend on what came before.
  const bool can_round = has_ragged_graphs(setting) && !pass.bias;
  const std::string place =
      format("{} {} {} {} {} {} {} {}", query.dtype, query.size(2), key.size(2), key.cols(),
             pass.value.cols(), pass.window.left, pass.window.right, !pass.bias);
  const auto is_kept = [&](const char* what, const Dims& sizes) {
    if (!can_round && pass.backend == AttentionBackend::kCudnn) return true;
    return !pass.deterministic && steady.admits(place + what, sizes);
  };
  if (is_packed(pass)) {
    form.query_rows = bucket(query.size(0) * query.size(1), kLeastLengthBucket);
    form.key_rows = bucket(key.size(0) * key.size(1), kLeastLengthBucket);
  } else if (Dims{form.queries, form.keys} != own_lengths && is_kept(" lengths", own_lengths)) {
    form.queries = query.size(1);
    form.keys = key.size(1);
  }
  if (!is_packed(pass) && form.sequences != pass.sequences() && is_kept(" batch", {pass.sequences()})) {
    form.sequences = pass.sequences();
  }

  form.ragged = pass.query_extents || pass.key_extents || pass.bias || has_blind_queries(pass) ||
                form.sequences != pass.sequences() || Dims{form.queries, form.keys} != own_lengths ||
                ((pass.is_backward() || pass.dropout != 0) && meets_phantom_keys(setting, pass));
  form.window = simplest_window(pass, std::max(form.queries, form.keys));
  return form;
}

const char* objection_to(const Setting& setting, const AttentionPass& pass, const Form& form) {
  for (const auto rule : {gap, fault, excess}) {
    if (const char* objection = rule(setting, pass, form)) return objection;
  }
  return pass.backend == AttentionBackend::kCudnn ? nullptr : handicap(setting, pass, form);
}

bool is_dense(const Tensor& tensor) {
  return tensor.is_contiguous() && tensor.view({tensor.numel()}).has_aligned_rows();
}

Layouts layouts_of(const Setting& setting, const AttentionPass& pass, const Form& form) {
  if (!form.ragged) return {fits_ports, fits_ports};
  // cuDNN lays its accumulators out like the gradients, gaps included.
  if (is_packed(pass) && pass.is_backward()) return {has_rows_within_sequences, is_dense_if_heads};
  // Offsets that interleave the sequences are not documented, so they go only where they are known to work.
  const bool interleaves = setting.capability == 90 && setting.version / 100 == 919 && !is_packed(pass) &&
                           form.sequences == pass.sequences();
  const LayoutTest takes = interleaves ? has_heads_within_rows : has_rows_within_sequences;
  return {takes, takes};
}

AttentionPass as_taken(AttentionPass pass, const Layouts& layouts) {
  for (const auto& [tensors, takes] :
       {std::pair(pass.inputs(), layouts.reads), {pass.outputs(), layouts.writes}}) {
    for (Tensor* tensor : tensors) {
      if (!takes(*tensor)) tensor->strides = contiguous_strides(tensor->shape);
    }
  }
  return pass;
}

}  // namespace ng::ops::cudnn
