// An attention pass in cuDNN's terms, with the launches that go around its graph.
#pragma once

#include <functional>

#include "ops/attention/attention_params.h"
#include "ops/attention/attention_pass.h"
#include "ops/attention/cudnn.h"

namespace ng::ops::cudnn {

// The shape that a graph is built for. A dense graph has its tensors' own. A ragged one reads each sequence's
// lengths and offsets on the device, so it serves any pass that fits in it.
struct Form {
  bool ragged = false;
  int64_t sequences = 0;
  int64_t queries = 0;  // Of one sequence.
  int64_t keys = 0;
  int64_t query_rows = 0;  // Of all sequences together, where they are packed. Otherwise 0.
  int64_t key_rows = 0;
  Window window;  // The pass's own, in its simplest terms.
};

// In a pass without extents, whether the window hides all keys from some query.
bool has_blind_queries(const AttentionPass& pass);

// Reads the pass's options, shapes and strides. The result can be built, but has no memory.
Problem problem_of(const AttentionPass& pass, const Form& form);

// Plans everything for a pass that the op has completed. `run` appends the graph. The pass's spans become
// the rows that are written, and the op clears the rest.
void plan(Program& program, AttentionPass& pass, const Arguments<AttentionParams>& args, const Form& form,
          const std::function<void(const Problem&)>& run);

}  // namespace ng::ops::cudnn
