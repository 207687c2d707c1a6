#include "ops/kv_cache/kv_cache.h"

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <string>

#include "core/checks.h"
#include "ops/kv_cache/kv_cache_backends.h"

namespace ng::ops {
namespace {

constexpr int64_t kMostIndex = std::numeric_limits<int32_t>::max();

// How the tokens of some tensors are cut into words, and those into a GPU's blocks.
class WordLayout {
 public:
  WordLayout(const KvCache& cache, std::initializer_list<Tensor> others) : bytes_(size_of(cache.keys.dtype)) {
    const auto fits = [](const Tensor& tensor) {
      return tensor.has_aligned_rows() && tensor.cols() * size_of(tensor.dtype) % kVectorBytes == 0;
    };
    if (fits(cache.keys) && fits(cache.values) && std::ranges::all_of(others, fits)) {
      elements_ = kVectorBytes / bytes_;
      bytes_ = kVectorBytes;
    }
    const int64_t heads = cache.keys.size(2);
    const int64_t key_words = cache.keys.cols() / elements_;
    const int64_t value_words = cache.values.cols() / elements_;
    const int64_t count = heads * (key_words + value_words);
    threads_ = static_cast<int>(std::clamp<int64_t>(round_up(count, 32), 32, kMostCacheThreads));
    words_ = {Divisor::of(key_words), Divisor::of(value_words), static_cast<int>(heads * key_words),
              static_cast<int>(count), Divisor::of(ceil_div(count, threads_))};
  }

  int64_t bytes() const { return bytes_; }
  const TokenWords& words() const { return words_; }

  template <class Params>
  void bind(Arguments<Params>& args, KeysAndValues& field, const Tensor& keys, const Tensor& values) const {
    for (const auto& [ref, tensor] : {std::pair(&field.keys, &keys), std::pair(&field.values, &values)}) {
      for (int axis = 0; axis < 3; ++axis) ref->strides[axis] = tensor->stride(axis) / elements_;
      ref->strides[3] = tensor->stride(3);
      args.bind(ref->data, *tensor);
    }
  }

  Launch launch(std::string_view kernel, int64_t tokens) const {
    const std::string word = bytes_ == kVectorBytes ? "ng::CacheVector" : format("uint{}_t", 8 * bytes_);
    return {"ops/kv_cache/kv_cache.cu", format("ng::{}<{}>", kernel, word), tokens * words_.blocks.value,
            threads_};
  }

 private:
  int64_t bytes_;
  int64_t elements_ = 1;
  int threads_ = 0;
  TokenWords words_{};
};

int64_t capacity_of(const KvCache& cache) {
  return cache.keys.size(1) * (cache.page_table ? cache.page_table.size(1) : 1);
}

void check_cache(std::string_view op, const KvCache& cache) {
  const Tensor& keys = cache.keys;
  Check(op, "key_cache", keys).present().rank(4).writable();
  if (!is_fp8(keys.dtype)) Check(op, "key_cache", keys).wide();
  Check(op, "value_cache", cache.values).present().rank(4).dtype(keys.dtype).writable();
  Check(op, "value_cache", cache.values).shape(keys.shape.with_last(cache.values.cols()));
  Check(op, "page_table", cache.page_table).dtype(DType::kInt32).rank(2);
  require(
      capacity_of(cache) <= kMostIndex && keys.size(2) * (keys.cols() + cache.values.cols()) <= kMostIndex,
      "{}: key_cache has shape {}. Keep a sequence's tokens, and a token's elements, below 2^31.", op,
      keys.shape);
}

// Returns the number of sequences.
int64_t check_tokens(std::string_view op, const NewTokens& tokens, const KvCache& cache) {
  const Tensor& keys = tokens.keys;
  Check(op, "key", keys).present().rank(4).dtype(cache.keys.dtype);
  const Dims shape{tokens.starts ? 1 : keys.size(0), keys.size(1), cache.keys.size(2), cache.keys.cols()};
  Check(op, "key", keys).shape(shape);
  Check(op, "value", tokens.values).present().dtype(keys.dtype).shape(shape.with_last(cache.values.cols()));
  require(shape[0] * shape[1] <= kMostIndex, "{}: key has shape {}. Append fewer than 2^31 tokens at once.",
          op, shape);

  Check(op, "cu_new_seqlens", tokens.cumulative_new).present().dtype(DType::kInt32).rank(1);
  const int64_t sequences =
      tokens.starts ? std::max<int64_t>(tokens.cumulative_new.numel() - 1, 0) : keys.size(0);
  Check(op, "cu_new_seqlens", tokens.cumulative_new).shape({sequences + 1});
  Check(op, "cu_seqlens", tokens.cumulative_total).present().like(tokens.cumulative_new);
  Check(op, "starts", tokens.starts).like(tokens.cumulative_new);
  const Tensor& rows = cache.page_table ? cache.page_table : cache.keys;
  require(sequences <= rows.size(0), "{}: {} has shape {}, but there are {} sequences. Give each a row.", op,
          cache.page_table ? "page_table" : "key_cache", rows.shape, sequences);
  return sequences;
}

void bind_counts(Arguments<CacheAppendParams>& args, CountsRef& field, const Tensor& counts) {
  if (!counts) return;
  field.stride = counts.stride(-1);
  args.bind(field.data, counts);
}

}  // namespace

void append_to_cache(Program& program, std::string_view op, const NewTokens& tokens, const KvCache& cache) {
  check_cache(op, cache);
  Arguments<CacheAppendParams> args;
  args->sequences = check_tokens(op, tokens, cache);
  if (args->sequences == 0) return;

  const WordLayout layout(cache, {tokens.keys, tokens.values});
  layout.bind(args, args->tokens, tokens.keys, tokens.values);
  layout.bind(args, args->cache, cache.keys, cache.values);
  args->words = layout.words();
  bind_counts(args, args->cumulative_new, tokens.cumulative_new);
  bind_counts(args, args->cumulative_total, tokens.cumulative_total);
  bind_counts(args, args->starts, tokens.starts);
  bind_counts(args, args->page_table, cache.page_table);
  args->page_table_stride = cache.page_table ? cache.page_table.stride(0) : 0;
  args->batch = tokens.keys.size(0);
  args->length = Divisor::of(tokens.keys.size(1));
  args->capacity = capacity_of(cache);
  args->pages = cache.keys.size(0);
  args->page_size = Divisor::of(cache.keys.size(1));

  if (program.target().cuda)
    return program.launch(layout.launch("append_to_cache", args->batch * args->length.value), {args});
  program.call(args, [op = std::string(op), bytes = layout.bytes()](const CacheAppendParams& p) {
    append_to_cache_cpu(op, p, bytes);
  });
}

void move_cache_rows(Program& program, std::string_view op, const Tensor& moves, const KvCache& cache) {
  check_cache(op, cache);
  ensure(!cache.page_table && moves.dtype == DType::kInt32 && moves.cols() == 3 && moves.is_contiguous(),
         "the rows of a cache without pages are moved by a list of triples");
  const WordLayout layout(cache, {});
  Arguments<CacheMoveParams> args;
  layout.bind(args, args->cache, cache.keys, cache.values);
  args->words = layout.words();
  args.bind(args->moves, moves);
  args->count = moves.rows();
  args->rows = cache.keys.size(0);
  args->capacity = cache.keys.size(1);

  if (program.target().cuda) return program.launch(layout.launch("move_cache_rows", args->capacity), {args});
  program.call(args, [bytes = layout.bytes()](const CacheMoveParams& p) { move_cache_rows_cpu(p, bytes); });
}

}  // namespace ng::ops
