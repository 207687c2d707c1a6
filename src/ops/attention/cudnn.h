// cuDNN's attention, opened at run time. Its frontend is slow to compile, and only cudnn.cpp includes it.
#pragma once

#include <memory>

#include "ops/attention/attention_pass.h"

namespace ng::ops::cudnn {

// 10,000 * major + 100 * minor + patch.
int64_t version();

// A compiled pass.
class Graph;

// Reads the pass's options, shapes and strides. Equal passes share a graph, and a refusal too, which is
// thrown as Fault::kUnsupported.
std::shared_ptr<const Graph> build(int device, const AttentionPass& pass);
int64_t workspace_bytes(const Graph& graph);

// `pass` has the layouts that the graph was built for, with every row aligned to a vector.
void append(Program& program, const std::shared_ptr<const Graph>& graph, const AttentionPass& pass);

}  // namespace ng::ops::cudnn
