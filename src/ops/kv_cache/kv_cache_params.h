#pragma once

#include "core/divisor.h"
#include "ops/search_params.h"

namespace ng {

inline constexpr int kMostCacheThreads = 256;

// A word is what is moved at once: this vector, or one element where the layout rules vectors out.
struct alignas(16) CacheVector {
  uint32_t parts[4];
};

// [rows, positions, heads, words], with strides in words.
struct WordsRef {
  void* data;
  int64_t strides[4];
};

struct KeysAndValues {
  WordsRef keys;
  WordsRef values;
};

struct CachePlace {
  int64_t row;  // Negative if there is no such place.
  int64_t position;
};

// Numbers the words of a token: those of all its keys, then those of all its values.
struct TokenWords {
  Divisor of_key_head;
  Divisor of_value_head;
  int of_keys;
  int count;
  Divisor blocks;  // A token's, on a GPU.

  template <class Word>
  NG_PORTABLE Word& at(const KeysAndValues& tensors, CachePlace place, int word) const {
    const bool is_key = word < of_keys;
    const WordsRef& tensor = is_key ? tensors.keys : tensors.values;
    const Divisor& of_head = is_key ? of_key_head : of_value_head;
    const int index = is_key ? word : word - of_keys;
    const int64_t* strides = tensor.strides;
    return static_cast<Word*>(
        tensor.data)[place.row * strides[0] + place.position * strides[1] +
                     of_head.quotient(index) * strides[2] + of_head.remainder(index) * strides[3]];
  }
};

struct CountsRef {
  const int32_t* data;
  int64_t stride;

  NG_PORTABLE int64_t operator[](int64_t i) const { return data[i * stride]; }
  // Of a running sum.
  NG_PORTABLE int64_t term(int64_t i) const { return (*this)[i + 1] - (*this)[i]; }
};

struct CacheAppendParams {
  KeysAndValues tokens;
  KeysAndValues cache;
  TokenWords words;
  CountsRef cumulative_new;
  CountsRef cumulative_total;
  CountsRef starts;      // Null unless sequences are packed.
  CountsRef page_table;  // Null, or its first row.
  int64_t page_table_stride;
  int64_t sequences;
  int64_t batch;
  Divisor length;
  int64_t capacity;  // Of a sequence.
  int64_t pages;
  Divisor page_size;

  NG_PORTABLE CachePlace source(int token) const { return {length.quotient(token), length.remainder(token)}; }

  // The last one that starts at or before `row`, which passes over those of no rows.
  NG_PORTABLE int64_t packed_sequence(int64_t row) const {
    return partition_index<int64_t>(1, sequences, [&](int64_t i) { return starts[i] <= row; }) - 1;
  }

  NG_PORTABLE CachePlace place_of(int64_t sequence, int64_t position) const {
    if (position < 0 || position >= capacity) return {-1, 0};
    if (page_table.data == nullptr) return {sequence, position};
    const CountsRef own_pages{page_table.data + sequence * page_table_stride, page_table.stride};
    const int64_t page = own_pages[page_size.quotient(static_cast<int>(position))];
    return {page < pages ? page : -1, page_size.remainder(static_cast<int>(position))};
  }

  NG_PORTABLE CachePlace destination(CachePlace from) const {
    const bool packed = starts.data != nullptr;
    const int64_t sequence = packed ? packed_sequence(from.position) : from.row;
    const int64_t index = from.position - (packed ? starts[sequence] : 0);
    const int64_t count = cumulative_new.term(sequence);
    if (index < 0 || index >= count) return {-1, 0};
    return place_of(sequence, cumulative_total.term(sequence) - count + index);
  }
};

struct CacheMove {
  int32_t source;
  int32_t destination;
  int32_t length;
};

struct CacheMoveParams {
  KeysAndValues cache;
  TokenWords words;
  const CacheMove* moves;
  int64_t count;
  int64_t rows;
  int64_t capacity;

  // Takes one word of one position through all the moves. No other word depends on it.
  template <class Word>
  NG_PORTABLE void move(int64_t position, int word) const {
    Word spare{};
    for (int64_t i = 0; i < count && moves[i].length > 0; ++i) {
      const CacheMove next = moves[i];
      if (position >= next.length || next.source >= rows || next.destination >= rows) continue;
      const Word value = next.source < 0 ? spare : words.at<Word>(cache, {next.source, position}, word);
      if (next.destination < 0) {
        spare = value;
      } else {
        words.at<Word>(cache, {next.destination, position}, word) = value;
      }
    }
  }
};

}  // namespace ng
