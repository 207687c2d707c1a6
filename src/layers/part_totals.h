// One rank's results and gradients, as the parts of its attention add to them. The totals are FP32.
#pragma once

#include <optional>
#include <vector>

#include "layers/attender.h"
#include "ops/context/parts.h"

namespace ng::layers {

// Keys and values, or their gradients: some rows of a rank's share, or of the whole.
struct KeyRows {
  Tensor key;
  Tensor value;
  RowRange held{};

  KeyRows only(RowRange rows) const {
    const int64_t first = rows.first - held.first;
    return {key.slice(1, first, rows.count()), value.slice(1, first, rows.count()), rows};
  }
};

class PartResults {
 public:
  // Without `merges`, each query is in exactly one part, which writes `results` itself. Their max_logit is
  // FP32.
  PartResults(Program& program, const Attender& attender, const ops::Attention& problem, int64_t ranks,
              bool merges, ops::AttentionResults results);

  void add(const std::vector<ops::AttentionPart>& parts, const KeyRows& keys);
  // Returns the first part, or else the problem, for reports of the back end.
  ops::Attention finish();

 private:
  Program& program_;
  const Attender& attender_;
  const ops::Attention& problem_;
  ops::AttentionResults results_;
  Tensor total_;  // Of `out`, if parts are merged.
  std::optional<ops::Attention> first_;
};

class PartGradients {
 public:
  PartGradients(Program& program, const Attender& attender, const ops::Attention& problem, bool merges,
                ops::AttentionResults results, Tensor grad_out, ops::AttentionGradients gradients);

  // Zeros, for the gradients of `keys`.
  KeyRows empty_totals(const KeyRows& keys) const;
  // Adds the parts' gradients of `keys` to `totals`.
  void add(const std::vector<ops::AttentionPart>& parts, const KeyRows& keys, const KeyRows& totals) const;
  // Writes them to `terms`, which are contiguous.
  void write(const std::vector<ops::AttentionPart>& parts, const KeyRows& keys, const KeyRows& terms) const;
  // Writes all gradients but those of key and value.
  void finish() const;

 private:
  void differentiate(const ops::AttentionPart& part, const KeyRows& keys, const KeyRows& terms) const;

  Program& program_;
  const Attender& attender_;
  const ops::Attention& problem_;
  bool merges_;
  ops::AttentionResults results_;
  Tensor grad_out_;
  ops::AttentionGradients gradients_;
  ops::AttentionGradients totals_;
};

void accumulate(Program& program, const KeyRows& terms, const KeyRows& totals);
void copy(Program& program, const KeyRows& source, const Tensor& key, const Tensor& value);

}  // namespace ng::layers
