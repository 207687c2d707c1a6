// A cache of keys and values for decoding, which is changed in place. Its elements are moved as bits.
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

// One layer's cache: [sequences, capacity, heads, head size], or with a page table [pages, page size, heads,
// head size]. Strides are free, and the two head sizes may differ.
struct KvCache {
  Tensor keys;
  Tensor values;
  Tensor page_table;  // INT32 [sequences, pages of each].
};

// A step's new tokens. They are the last of their sequences.
struct NewTokens {
  Tensor keys;  // [sequences, length, heads, head size]. Packed sequences are a batch of one.
  Tensor values;
  // These are INT32 [sequences + 1].
  Tensor cumulative_new;    // The running sum of the new tokens. Rows after them are padding.
  Tensor cumulative_total;  // That of the sequences' lengths, with the new tokens.
  Tensor starts;            // For packed sequences: the row at which each starts.
};

// A token that has no place in the cache throws on the CPU, before anything is written. A GPU, which is not
// waited for, leaves that token out.
void append_to_cache(Program& program, std::string_view op, const NewTokens& tokens, const KvCache& cache);

// Moves sequences between the rows of a cache without pages. `moves` is contiguous INT32 [count, 3]: each
// copies the first `length` tokens of row `source` to row `destination`, as (source, destination, length).
// They take effect in order, up to the first whose length is 0. Row -1 is a spare one, for breaking cycles.
void move_cache_rows(Program& program, std::string_view op, const Tensor& moves, const KvCache& cache);

}  // namespace ng::ops
