// Where our own kernels beat cuDNN's. The limits are where the times cross on an H100, with cuDNN 9.19.
#include <algorithm>

#include "ops/attention/cudnn_rules.h"

namespace ng::ops::cudnn {
namespace {

// cuDNN gives each tile of queries to one block, however many keys it has. The decoding kernel splits them.
constexpr int64_t kStepQueries = 16;  // Against any keys.
constexpr int64_t kManyKeys = 1024;
constexpr int64_t kFewQueries = 32;     // Against many keys.
constexpr int64_t kSplitQueries = 128;  // The same, if there are few heads in the batch.
constexpr int64_t kFewHeads = 64;

// These are in units of reach().
constexpr int64_t kNarrowWindow = 256;
constexpr int64_t kRaggedForwardReach = 1024;
constexpr int64_t kBackwardReach = 1024;
constexpr int64_t kCostlyBackwardReach = 1536;

// Most of the work is in the longer of packed sequences.
int64_t usual_length(const AttentionPass& pass, const Extents& extents, const Tensor& heads) {
  if (!extents.starts) return heads.size(1);
  const int64_t guess = std::min(heads.size(1), 2 * ceil_div(heads.size(1), pass.sequences()));
  return extents.longest > 0 ? std::min(guess, extents.longest) : guess;
}

// About how many keys a query sees. cuDNN gains most on tiles without a mask, so those count for more.
int64_t reach(const Window& window, int64_t queries, int64_t keys) {
  if (!window.is_bounded()) return keys + keys / 2;
  const int64_t earlier =
      window.bottom_right ? keys - std::min(queries, keys) / 2 : std::min(queries / 2, keys);
  const auto within = [](int64_t bound, int64_t count) { return bound < 0 ? count : std::min(bound, count); };
  return within(window.left, earlier) + within(window.right, keys - earlier);
}

}  // namespace

const char* handicap(const Setting& setting, const AttentionPass& pass, const Form& form) {
  if (pass.dropout != 0) return nullptr;  // cuDNN draws its mask faster.
  const int64_t queries = usual_length(pass, pass.query_extents, pass.query);
  const int64_t keys = usual_length(pass, pass.key_extents, pass.key);
  const int64_t heads = pass.query.size(2);
  // With given splits, the batch must have no part in the choice.
  const int64_t against_many =
      pass.splits == 0 && pass.sequences() * heads > kFewHeads ? kFewQueries : kSplitQueries;
  const int64_t most_decoded = keys < kManyKeys ? kStepQueries : against_many;
  if (!pass.is_backward() && queries <= most_decoded) {
    return "there are few queries, which the decoding kernel serves";
  }
  if (setting.capability != 90) return nullptr;

  // Our kernels round a head size up to a multiple of 64, and have less room for sizes over 128.
  const int64_t size = std::max(pass.key.cols(), pass.value.cols());
  const bool suits_us = size <= 64 || size == 128;
  const int64_t work = reach(form.window, queries, keys) * (suits_us ? 1 : 2);
  if (!pass.is_backward()) {
    if (form.window.left >= 0 && suits_us && work <= kNarrowWindow)
      return "it is the faster in a narrow window";
    const bool is_faster =
        form.ragged && suits_us && !pass.bias && (size <= 64 || work <= kRaggedForwardReach);
    return is_faster ? "it is the faster on lengths that differ or change" : nullptr;
  }
  if (pass.bias) return pass.gradients.bias ? nullptr : "it is the faster with a bias that has no gradient";
  // cuDNN's backward pays for each row to clear and convert accumulators, and more to sum a group's heads.
  const bool is_costly = form.ragged || pass.deterministic || heads != pass.key.size(2);
  return work < (is_costly ? kCostlyBackwardReach : kBackwardReach)
             ? "it is the faster where a query sees few keys"
             : nullptr;
}

}  // namespace ng::ops::cudnn
