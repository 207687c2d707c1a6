// cuDNN's attention graphs, opened at run time. Its frontend is slow to compile, so only cudnn.cpp includes
// it, and that file decides nothing: it builds the graph that a Problem spells out.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "runtime/library.h"
#include "runtime/program.h"

namespace ng::ops::cudnn {

// A graph's tensors. All have four axes.
enum Port : uint8_t {  // NOLINT(readability-enum-initial-value): the offsets take a run of values.
  // [sequences, heads, length, head size or 1].
  kQuery,
  kKey,
  kValue,
  kOut,
  kLogSumExp,
  kGradOut,
  kGradQuery,
  kGradKey,
  kGradValue,
  // One for each port above, which it makes ragged. See offsets_of().
  kOffsets,
  kQueryLengths = 2 * kOffsets,  // INT32 [sequences, 1, 1, 1].
  kKeyLengths,
  kBias,  // [sequences or 1, heads or 1, queries, keys].
  kGradBias,
  kSlopes,  // FP32 [1, heads, 1, 1]: ALiBi's, under a top-left causal mask.
  kSinks,   // FP32 [1, heads, 1, 1].
  kSeed,    // INT64 [1, 1, 1, 1].
  kCounter,
  kPorts,
};

// INT64 [sequences + 1, 1, 1, 1]: the element of `port` at which each sequence starts.
constexpr Port offsets_of(Port port) { return static_cast<Port>(kOffsets + port); }

// One forward or backward pass in cuDNN's terms.
struct Problem {
  std::array<Tensor, kPorts> ports;  // Those that the pass does not use are absent.
  int64_t left = -1;                 // As in Window.
  int64_t right = -1;
  bool bottom_right = false;
  float scale = 1;
  float dropout = 0;
  bool deterministic = false;
  // In a ragged backward pass, bounds on the rows of all sequences together, which size the workspace. With 0
  // it is sized for sequences that all have the declared length.
  int64_t query_rows = 0;
  int64_t key_rows = 0;

  bool is_backward() const { return static_cast<bool>(ports[kGradOut]); }
  // Problems with equal keys share a graph.
  std::string key() const;
};

// 10,000 * major + 100 * minor + patch.
int64_t version();
LibraryInfo info();

// A compiled Problem.
class Graph;

// These two throw cuDNN's refusal as Fault::kUnsupported, and remember their answer for equal problems. The
// first takes some milliseconds. The second compiles kernels, which takes up to a second.
void check_support(int device, const Problem& problem);
std::shared_ptr<const Graph> build(int device, const Problem& problem);
// How many this process has compiled.
int64_t graphs_built();

// `problem` has the key that the graph was built for, and every row of its tensors is aligned to a vector.
void append(Program& program, const std::shared_ptr<const Graph>& graph, const Problem& problem);

}  // namespace ng::ops::cudnn
