#include "ops/attention/attention_checks.h"

#include <cmath>

#include "core/checks.h"

namespace ng::ops {
namespace {

// Kernels add two lengths in 32 bits.
constexpr int64_t kMostRows = (int64_t{1} << 30) - 1;

void check_flags(std::string_view op, std::string_view name, const Tensor& flags) {
  require(!flags || flags.dtype == DType::kUInt8, "{}: {} has dtype {}. Convert it to bool.", op, name,
          flags.dtype);
}

// These name the axis and not the shape, which a front end may have permuted.
void check_heads(std::string_view op, const Attention& attention) {
  const Tensor& query = attention.query;
  const Tensor& key = attention.key;
  const Tensor& value = attention.value;
  Check(op, "query", query).present().wide().rank(4);
  Check(op, "key", key).present().dtype(query.dtype).rank(4);
  Check(op, "value", value).present().dtype(query.dtype).rank(4);
  const auto same = [&](const char* what, int axis, const char* name, const Tensor& tensor) {
    require(tensor.size(axis) == key.size(axis),
            "{}: the {} of {} is {}, but that of key is {}. Make them equal.", op, what, name,
            tensor.size(axis), key.size(axis));
  };
  const bool paged = static_cast<bool>(attention.page_table);
  if (!paged && !attention.query_extents.starts && !attention.key_extents.starts) {
    same("batch size", 0, "query", query);
  }
  same("head size", 3, "query", query);
  same(paged ? "number of pages" : "batch size", 0, "value", value);
  same(paged ? "page size" : "length", 1, "value", value);
  same("number of heads", 2, "value", value);
  require(key.size(2) == 0 ? query.size(2) == 0 : query.size(2) % key.size(2) == 0,
          "{}: query has {} heads and key has {}. Make the first a multiple of the second.", op,
          query.size(2), key.size(2));
}

// `side` is "query" or "key", and `batch` how many sequences it holds unless they are packed.
void check_extents(std::string_view op, std::string_view side, const Extents& extents, int64_t batch,
                   int64_t rows, int64_t sequences) {
  const auto name = [&](const char* member) { return format("{}_extents.{}", side, member); };
  require(rows <= kMostRows, "{}: {} has a length of {}. The limit is {}: pass shorter sequences.", op, side,
          rows, kMostRows);
  const int given = (extents.lengths ? 1 : 0) + (extents.cumulative ? 1 : 0) + (extents.padding ? 1 : 0);
  require(given <= 1, "{}: {}_extents has {} of lengths, cumulative and padding. Pass only one.", op, side,
          given);
  if (extents.starts) {
    require(extents.lengths || extents.cumulative,
            "{}: {} is given without lengths. Pass {} or {} too; the second may be the same tensor.", op,
            name("starts"), name("lengths"), name("cumulative"));
    require(batch == 1, "{}: {} is packed, but its batch size is {}. Pass all sequences as a batch of 1.", op,
            side, batch);
  } else {
    require(batch == sequences, "{}: {} holds {} sequences, but query holds {}. Make them equal.", op, side,
            batch, sequences);
  }
  Check(op, name("lengths"), extents.lengths).dtype(DType::kInt32).shape({sequences});
  Check(op, name("cumulative"), extents.cumulative).dtype(DType::kInt32).shape({sequences + 1});
  Check(op, name("starts"), extents.starts).dtype(DType::kInt32).shape({sequences + 1});
  check_flags(op, name("padding"), extents.padding);
  Check(op, name("padding"), extents.padding).shape({sequences, rows});
  require(extents.longest >= 0, "{}: {} is {}. Pass the longest sequence's length, or 0 if it is not known.",
          op, name("longest"), extents.longest);
}

void check_pages(std::string_view op, const Attention& attention) {
  const Tensor& table = attention.page_table;
  Check(op, "page_table", table).dtype(DType::kInt32).rank(2);
  Check(op, "page_table", table).shape({attention.sequences(), table.cols()});
  require(!attention.key_extents.starts && !attention.key_extents.padding,
          "{}: page_table is given with key_extents.{}. Paged keys take only lengths or cumulative.", op,
          attention.key_extents.starts ? "starts" : "padding");
  require(attention.key.size(0) > 0 || table.numel() == 0,
          "{}: page_table has shape {}, but key has 0 pages. Pass the pages that it lists.", op, table.shape);
}

void check_sequences(std::string_view op, const Attention& attention) {
  const Tensor& starts = attention.query_extents.starts;
  Check(op, "query_extents.starts", starts).rank(1);
  require(!starts || starts.numel() > 0,
          "{}: query_extents.starts is empty. Pass each sequence's first row, and then the last one's end.",
          op);
  const int64_t sequences = attention.sequences();
  check_extents(op, "query", attention.query_extents, attention.query.size(0), attention.query.size(1),
                sequences);
  if (attention.page_table) check_pages(op, attention);
  check_extents(op, "key", attention.key_extents, attention.page_table ? sequences : attention.key.size(0),
                attention.key_rows(), sequences);
}

// A tensor with a value for each score. Where positions index an axis, only the device knows the size it
// needs.
void check_scores(std::string_view op, std::string_view name, const Tensor& scores,
                  const Attention& attention) {
  if (!scores) return;
  Check(op, name, scores).rank(4);
  Dims full{attention.sequences(), attention.query.size(2), attention.query.size(1), attention.key_rows()};
  if (attention.query_extents.starts) full[2] = scores.size(2);
  if (attention.key_extents.starts || (attention.page_table && attention.key_extents))
    full[3] = scores.size(3);
  for (int axis = 0; axis < 4; ++axis) {
    require(scores.size(axis) == 1 || scores.size(axis) == full[axis],
            "{}: {} has shape {}. Pass one that broadcasts to [sequences, heads, queries, keys] = {}.", op,
            name, scores.shape, full);
  }
}

void check_score_terms(std::string_view op, const Attention& attention) {
  const int64_t heads = attention.query.size(2);
  check_flags(op, "the mask", attention.hidden);
  check_scores(op, "the mask", attention.hidden, attention);
  Check(op, "bias", attention.bias).wide();
  check_scores(op, "bias", attention.bias, attention);
  require(attention.bias || !attention.bias_before_scale,
          "{}: bias_before_scale is set, but there is no bias. Pass one, or clear the flag.", op);

  const Tensor& slopes = attention.alibi_slopes;
  require(attention.alibi || !slopes,
          "{}: alibi_slopes is given, but alibi is off. Turn it on, or pass none.", op);
  Check(op, "alibi_slopes", slopes)
      .dtype(DType::kFloat32)
      .shape(slopes.rank() == 2 ? Dims{attention.sequences(), heads} : Dims{heads});

  require(attention.has_sink || !attention.sink_logits,
          "{}: sink_logits is given, but has_sink is off. Turn it on, or pass none.", op);
  Check(op, "sink_logits", attention.sink_logits).wide().shape({heads});
}

void check_results(std::string_view op, const Attention& attention, const AttentionResults& results) {
  const Tensor& query = attention.query;
  Check(op, "out", results.out)
      .present()
      .dtype(query.dtype)
      .shape(query.shape.with_last(attention.value.cols()));
  Check(op, "log_sum_exp", results.log_sum_exp)
      .dtype(DType::kFloat32)
      .shape({query.size(0), query.size(2), query.size(1)})
      .contiguous();
}

}  // namespace

void check_attention(std::string_view op, const Attention& attention) {
  check_heads(op, attention);
  check_sequences(op, attention);
  check_score_terms(op, attention);
  const Window& window = attention.window;
  require(window.left >= -1 && window.right >= -1,
          "{}: the window is ({}, {}). Pass a count of keys for each side, or -1 for no bound.", op,
          window.left, window.right);
  Check(op, "diagonal_shifts", attention.diagonal_shifts).dtype(DType::kInt32).shape({attention.sequences()});
  require(std::isfinite(attention.scale), "{}: the softmax scale is {}. Pass a finite number.", op,
          attention.scale);
  check_probability(op, "attention_dropout", attention.dropout);
  if (attention.dropout != 0) Check(op, "random_state", attention.random_state).present().random_state();
  require(attention.splits >= 0, "{}: splits is {}. Pass a count, or 0 to let the library choose.", op,
          attention.splits);
}

void check_attention_forward(std::string_view op, const Attention& attention,
                             const AttentionResults& results) {
  check_attention(op, attention);
  check_results(op, attention, results);
  Check(op, "out", results.out).writable();
  if (attention.wants_max_logit) Check(op, "max_logit", results.max_logit).present();
  require(attention.wants_max_logit || !results.max_logit,
          "{}: max_logit is given, but wants_max_logit is off. Turn it on, or pass none.", op);
  Check(op, "max_logit", results.max_logit).wide().shape({attention.query.size(2)}).writable();
}

void check_attention_backward(std::string_view op, const Attention& attention,
                              const AttentionResults& results, const Tensor& grad_out,
                              const AttentionGradients& gradients) {
  check_attention(op, attention);
  if (attention.page_table) {
    fail(Fault::kUnsupported,
         "{}: page_table is given, but paged keys have no gradient. Train without pages.", op);
  }
  check_results(op, attention, results);
  Check(op, "log_sum_exp", results.log_sum_exp).present();
  Check(op, "grad_out", grad_out).present().like(results.out);
  Check(op, "grad_query", gradients.query).present().like(attention.query).writable();
  Check(op, "grad_key", gradients.key).present().like(attention.key).writable();
  Check(op, "grad_value", gradients.value).present().like(attention.value).writable();
  const auto optional = [&](const char* name, const Tensor& gradient, const Tensor& input) {
    require(input || !gradient, "{}: grad_{} is given, but there is no {}. Pass both, or no gradient.", op,
            name, name);
    Check(op, format("grad_{}", name), gradient).like(input).writable();
  };
  optional("bias", gradients.bias, attention.bias);
  optional("sink_logits", gradients.sink_logits, attention.sink_logits);
}

}  // namespace ng::ops
