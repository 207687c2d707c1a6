#include <algorithm>
#include <array>
#include <cstddef>

#include "core/error.h"
#include "ops/kv_cache/kv_cache_backends.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

template <class Function>
void dispatch_word(int64_t bytes, Function function) {
  switch (bytes) {
    case 1:
      return function(std::array<std::byte, 1>{});
    case 2:
      return function(std::array<std::byte, 2>{});
    case 4:
      return function(std::array<std::byte, 4>{});
    default:
      return function(std::array<std::byte, sizeof(CacheVector)>{});
  }
}

void check_sequence(std::string_view op, const CacheAppendParams& p, int64_t sequence) {
  const int64_t count = p.cumulative_new.term(sequence);
  const int64_t total = p.cumulative_total.term(sequence);
  int64_t rows = p.length.value;
  if (p.starts.data != nullptr) {
    rows = p.starts.term(sequence);
    require(p.starts[sequence] >= 0 && rows >= 0 && p.starts[sequence] + count <= p.length.value,
            "{}: packed sequence {} starts at row {} with {} new tokens, and the next at row {}. Pass rising "
            "offsets that lie within the {} rows.",
            op, sequence, p.starts[sequence], count, p.starts[sequence + 1], p.length.value);
  }
  require(
      count >= 0 && count <= rows && count <= total,
      "{}: sequence {} has {} new tokens, in {} rows and of {} tokens in all. Pass running sums, and count "
      "the new tokens in the total too.",
      op, sequence, count, rows, total);
  require(total <= p.capacity,
          "{}: sequence {} would have {} tokens, but the cache holds {} of each. Pass a larger cache.", op,
          sequence, total, p.capacity);
  for (int64_t position = total - count; position < total; ++position) {
    require(p.place_of(sequence, position).row >= 0,
            "{}: page_table[{}, {}] is not one of the cache's {} pages. Give each new token a page.", op,
            sequence, p.page_size.quotient(static_cast<int>(position)), p.pages);
  }
}

}  // namespace

void append_to_cache_cpu(std::string_view op, const CacheAppendParams& p, int64_t word_bytes) {
  for (int64_t sequence = 0; sequence < p.sequences; ++sequence) check_sequence(op, p, sequence);
  dispatch_word(word_bytes, [&]<class Word>(Word) {
    cpu::parallel_rows(p.batch * p.length.value, p.words.count, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const CachePlace from = p.source(static_cast<int>(token));
        const CachePlace to = p.destination(from);
        for (int word = 0; to.row >= 0 && word < p.words.count; ++word)
          p.words.at<Word>(p.cache, to, word) = p.words.at<Word>(p.tokens, from, word);
      }
    });
  });
}

void move_cache_rows_cpu(const CacheMoveParams& p, int64_t word_bytes) {
  int64_t longest = 0;
  for (int64_t i = 0; i < p.count; ++i) longest = std::max<int64_t>(longest, p.moves[i].length);
  dispatch_word(word_bytes, [&]<class Word>(Word) {
    cpu::parallel_rows(std::min(longest, p.capacity), p.words.count, [&](int64_t begin, int64_t end) {
      for (int64_t position = begin; position < end; ++position) {
        for (int word = 0; word < p.words.count; ++word) p.move<Word>(position, word);
      }
    });
  });
}

}  // namespace ng::ops
