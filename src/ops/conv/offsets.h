// The offsets of packed sequences, `cu_seqlens`: from 0 to the number of tokens, never falling.
#pragma once

#include <string_view>

#include "ops/conv/offsets_params.h"
#include "runtime/program.h"

namespace ng::ops {

// Checks what planning can see of them.
void check_offsets(std::string_view op, const Tensor& offsets);

template <class Params>
void bind_offsets(Arguments<Params>& args, Offsets& field, const Tensor& offsets, int64_t tokens,
                  int64_t most_length) {
  field = {nullptr, offsets.stride(0), offsets.size(0) - 1,
           tokens,  most_length,       offsets.dtype == DType::kInt32};
  args.bind(field.data, offsets);
}

// Checks offsets in host memory, and returns the length of the longest sequence.
int64_t longest_sequence(std::string_view op, const Offsets& offsets);

// The same as a step on the CPU. `longest` is one int64.
void measure_sequences(Program& program, std::string_view op, const Tensor& offsets, int64_t tokens,
                       int64_t most_length, const Tensor& longest);

// A GPU is not waited for, so invalid offsets cannot throw there. A kernel sets `refused`, which is one
// int32, and this then makes `result` NaN: a matrix, or a signal. Either may be absent.
void poison_if_refused(Program& program, const Tensor& refused, const Tensor& result);

// Precedes steps that write all of `result`, unless the int32 `count` of their sequences is zero. Then it is
// zero.
void zero_if_none(Program& program, const Tensor& count, const Tensor& result);

}  // namespace ng::ops
