// Whether cuDNN should run a pass, and in which form. Nothing here needs cuDNN or a GPU.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ops/attention/cudnn_pass.h"
#include "runtime/fork.h"

namespace ng::ops::cudnn {

// Tells steady sizes from ones that change. The first few that come up in a place count as steady, for good:
// so a pass always gets the answer that an equal one got, which dropout's mask depends on.
class SteadySizes {
 public:
  static constexpr size_t kMost = 4;
  static constexpr size_t kMostPlaces = 4096;  // Later places have no steady sizes.

  bool admits(const std::string& place, const Dims& sizes);

 private:
  Mutex mutex_;
  std::map<std::string, std::vector<Dims>> admitted_;
};

struct Setting {
  int capability;   // 10 * major + minor.
  int64_t version;  // cuDNN's.
};

// What rules cuDNN out for a pass in every setting, or null.
const char* limit_of(const AttentionPass& pass);

// Strides have no part in it. With dropout, forward and backward get the same.
Form form_of(const Setting& setting, const AttentionPass& pass, SteadySizes& steady);

// Why cuDNN should not run a pass that is within its limits, or null.
const char* objection_to(const Setting& setting, const AttentionPass& pass, const Form& form);

// The part of that which is about speed alone, and which asking for cuDNN overrides.
const char* handicap(const Setting& setting, const AttentionPass& pass, const Form& form);

// The layouts in which a graph takes the tensors that it reads, and those that it writes.
using LayoutTest = bool (*)(const Tensor&);
struct Layouts {
  LayoutTest reads;
  LayoutTest writes;
};
Layouts layouts_of(const Setting& setting, const AttentionPass& pass, const Form& form);
bool is_dense(const Tensor& tensor);
// With the strides of contiguous copies in place of those that are not taken.
AttentionPass as_taken(AttentionPass pass, const Layouts& layouts);

}  // namespace ng::ops::cudnn
