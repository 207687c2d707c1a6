#include "ops/attention/cudnn_rules.h"

#include <gtest/gtest.h>

#include <functional>
#include <random>
#include <set>
#include <string>

#include "ops/attention/cudnn_ragged_params.h"

namespace ng::ops::cudnn {
namespace {

constexpr Setting kHopper{90, 91900};
constexpr Setting kAmpere{80, 91900};
constexpr Setting kBlackwell{100, 91900};
constexpr bool kForward = false;
constexpr bool kBackward = true;

class CudnnRules : public testing::Test {
 protected:
  Tensor tensor(const Dims& shape, DType dtype = DType::kBFloat16) {
    return program_.temporary(dtype, shape);
  }
  Tensor integers(int64_t count) { return tensor({count}, DType::kInt32); }

  Attention causal(int64_t batch, int64_t queries, int64_t keys, int64_t key_size = 64,
                   int64_t value_size = 64) {
    return {tensor({batch, queries, 8, key_size}), tensor({batch, keys, 2, key_size}),
            tensor({batch, keys, 2, value_size})};
  }
  Attention usual(const std::function<void(Attention&)>& change = [](Attention&) {}) {
    Attention attention = causal(2, 1024, 1024);
    change(attention);
    return attention;
  }
  Attention packed(int64_t sequences, int64_t rows, int64_t head_size = 64) {
    Attention attention = causal(1, rows, rows, head_size, head_size);
    const Tensor starts = integers(sequences + 1);
    attention.query_extents = attention.key_extents = {.cumulative = starts, .starts = starts};
    return attention;
  }
  Attention biased(int64_t batch, int64_t length) {
    Attention attention = causal(batch, length, length);
    attention.bias = tensor({1, 8, length, length});
    return attention;
  }
  static AttentionPass with_bias_gradient(const Attention& attention) {
    AttentionPass pass = AttentionPass::model(attention, kBackward);
    pass.gradients.bias = pass.bias;
    return pass;
  }

  Form form(const Attention& attention, bool backward = kForward, const Setting& setting = kHopper) {
    return form_of(setting, AttentionPass::model(attention, backward), steady_);
  }
  // Empty where cuDNN is to run the pass.
  std::string choice(const AttentionPass& pass, const Setting& setting = kHopper) {
    const char* text = limit_of(pass);
    if (text == nullptr) text = objection_to(setting, pass, form_of(setting, pass, steady_));
    return text == nullptr ? "" : text;
  }
  std::string choice(const Attention& attention, bool backward, const Setting& setting = kHopper) {
    return choice(AttentionPass::model(attention, backward), setting);
  }
  // Empty where it can.
  std::string reason(AttentionPass pass, const Setting& setting = kHopper) {
    pass.backend = AttentionBackend::kCudnn;
    return choice(pass, setting);
  }
  std::string reason(const Attention& attention, bool backward, const Setting& setting = kHopper) {
    return reason(AttentionPass::model(attention, backward), setting);
  }
  // Notes the graphs that training would take.
  void train(const Attention& attention) {
    for (const bool backward : {kForward, kBackward}) {
      const AttentionPass pass = AttentionPass::model(attention, backward);
      ASSERT_EQ(reason(pass), "");
      const Form shape = form_of(kHopper, pass, steady_);
      graphs_.insert(problem_of(as_taken(pass, layouts_of(kHopper, pass, shape)), shape).key());
    }
  }
  void use_up_steady_sizes(const std::function<Attention(int64_t batch, int64_t length)>& make) {
    for (int64_t i = 0; i < int64_t{SteadySizes::kMost}; ++i) form(make(33 + i, 777 + i));
  }
  int64_t draw(int64_t least, int64_t most) { return std::uniform_int_distribution(least, most)(random_); }

  std::set<std::string> graphs_;

 private:
  Program program_{Target::described_gpu(90)};
  SteadySizes steady_;
  std::mt19937 random_{0};  // NOLINT(cert-msc*)
};

testing::AssertionResult says(const std::string& reason, const std::string& part) {
  if (reason.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << part << "\" is not in \"" << reason << '"';
}

TEST_F(CudnnRules, TakesTheUsualOptionsOfTraining) {
  const Tensor lengths = integers(2);
  const Tensor padding = tensor({2, 1024}, DType::kUInt8);
  for (const Attention& attention :
       {usual(), usual([](Attention& a) { a.window = {}; }),
        usual([](Attention& a) { a.window = {100, 7, true}; }), usual([](Attention& a) { a.dropout = 0.1F; }),
        usual([](Attention& a) { a.has_sink = true; }), usual([](Attention& a) { a.alibi = true; }),
        usual([](Attention& a) { a.deterministic = true; }),
        usual([&](Attention& a) { a.key_extents.lengths = lengths; }),
        usual([&](Attention& a) { a.query_extents.padding = a.key_extents.padding = padding; }),
        causal(3, 100, 700), causal(2, 256, 256, 192, 128), packed(5, 3000), biased(2, 256)}) {
    EXPECT_EQ(reason(attention, kForward), "");
    EXPECT_EQ(reason(attention, kBackward), "");
  }
}

TEST_F(CudnnRules, NamesWhatItLacks) {
  const Tensor wide = tensor({2, 64, 2, 64}, DType::kFloat32);
  const Tensor bias = tensor({1, 8, 1024, 1024});
  Attention cross = causal(2, 128, 256);
  cross.window = Window::causal(true);
  cross.dropout = 0.5F;
  const std::vector<std::pair<Attention, std::string>> cases{
      {{wide, wide, wide}, "float32"},
      {causal(0, 64, 64), "empty"},
      {causal(2, 64, 64, 20), "multiple of 8"},
      {causal(2, 64, 64, 64, 264), "over 256"},
      {causal(40000, 32, 32), "32,768"},
      {causal(2, 64, 1 << 21), "2^31"},
      {causal(2, 64, 1), "one key"},
      {causal(2, 1, 64), "one query"},
      {cross, "bottom-right"},
      {usual([](Attention& a) {
         a.alibi = true;
         a.window = {};
       }),
       "ALiBi"},
      {usual([&](Attention& a) {
         a.alibi = true;
         a.alibi_slopes = tensor({2, 8}, DType::kFloat32);
       }),
       "ALiBi"},
      {usual([](Attention& a) { a.splits = 2; }), "split"},
      {usual([](Attention& a) { a.scale = -1; }), "scale"},
      {usual([](Attention& a) { a.dropout = 1; }), "dropout is 1"},
      {usual([](Attention& a) { a.wants_max_logit = true; }), "largest score"},
      {usual([&](Attention& a) { a.page_table = tensor({2, 1}, DType::kInt32); }), "paged"},
      {usual([&](Attention& a) { a.hidden = tensor({1, 1, 1024, 1024}, DType::kUInt8); }), "arbitrary mask"},
      {usual([&](Attention& a) { a.bias = bias.slice(2, 0, 1); }), "repeats"},
      {usual([&](Attention& a) {
         a.bias = bias;
         a.bias_before_scale = true;
       }),
       "after the scale"}};
  for (const auto& [attention, part] : cases) EXPECT_TRUE(says(reason(attention, kForward), part));
}

TEST_F(CudnnRules, OneSplitKeepsTheKeysWhole) {
  EXPECT_EQ(reason(usual([](Attention& a) { a.splits = 1; }), kForward), "");
}

TEST_F(CudnnRules, BackwardNeedNotFollowForward) {
  EXPECT_EQ(reason(usual([](Attention& a) { a.wants_max_logit = true; }), kBackward), "");
}

TEST_F(CudnnRules, FewQueriesGoToTheDecodingKernel) {
  for (const Attention& step : {causal(64, 4, 200), causal(64, 32, 4096), causal(2, 128, 4096)}) {
    EXPECT_TRUE(says(choice(step, kForward), "decoding"));
    EXPECT_TRUE(says(choice(step, kForward, kAmpere), "decoding"));
    EXPECT_EQ(reason(step, kForward), "");
  }
  EXPECT_EQ(choice(causal(64, 128, 4096), kForward), "");
}

// The expected back ends are those that were measured to be the faster on an H100, at such sizes.
TEST_F(CudnnRules, TakesTheFasterOnHopper) {
  const auto but = [](Attention attention, Window window) {
    attention.window = window;
    return attention;
  };
  const Attention long_heads = causal(2, 8192, 8192, 128, 128);
  for (const Attention& attention :
       {causal(32, 512, 512), causal(2, 8192, 8192), long_heads, packed(8, 32768, 128)}) {
    EXPECT_EQ(choice(attention, kForward), "");
  }
  for (const Attention& attention : {but(long_heads, {128, 0}), packed(16, 16384, 128)}) {
    EXPECT_TRUE(says(choice(attention, kForward), "faster"));
  }
  for (const Attention& attention :
       {causal(2, 8192, 8192), long_heads, but(long_heads, {4096, 0}), causal(8, 2048, 2048, 256, 256)}) {
    EXPECT_EQ(choice(attention, kBackward), "");
  }
  for (const Attention& attention : {causal(32, 512, 512), causal(8, 2048, 2048), but(long_heads, {1024, 0}),
                                     packed(16, 16384, 128), biased(8, 1024)}) {
    EXPECT_TRUE(says(choice(attention, kBackward), "faster"));
    EXPECT_EQ(choice(attention, kBackward, kBlackwell), "");
  }
  EXPECT_EQ(choice(with_bias_gradient(biased(8, 1024))), "");
  EXPECT_EQ(choice(usual([](Attention& a) { a.dropout = 0.1F; }), kBackward), "");
}

TEST_F(CudnnRules, KnowsWhatOtherGpusLack) {
  EXPECT_EQ(reason(usual(), kBackward, kAmpere), "");
  EXPECT_TRUE(says(reason(packed(5, 3000), kForward, kAmpere), "Hopper"));
  EXPECT_TRUE(says(reason(packed(5, 3000), kForward, {120, 91900}), "Hopper"));
  EXPECT_EQ(reason(packed(5, 3000), kBackward, kBlackwell), "");
  EXPECT_TRUE(says(reason(causal(2, 256, 256, 256, 256), kBackward, kAmpere), "over 128"));
  EXPECT_TRUE(
      says(reason(usual([](Attention& a) { a.deterministic = true; }), kBackward, kAmpere), "determin"));
  EXPECT_TRUE(says(reason(usual([](Attention& a) { a.dropout = 0.1F; }), kForward, kBlackwell), "1/16"));
  EXPECT_EQ(reason(usual([](Attention& a) { a.dropout = 0.125F; }), kForward, kBlackwell), "");
}

TEST_F(CudnnRules, AvoidsTheNanOfVersions13And14) {
  for (const Window window : {Window{}, Window{100, -1}, Window{100, 5}}) {
    const Attention attention = usual([&](Attention& a) { a.window = window; });
    for (const int64_t version : {91300, 91401}) {
      EXPECT_TRUE(says(reason(attention, kForward, {90, version}), "NaN"));
      EXPECT_EQ(reason(usual(), kForward, {90, version}), "");
    }
    for (const int64_t version : {91200, 91500}) EXPECT_EQ(reason(attention, kForward, {90, version}), "");
  }
}

TEST_F(CudnnRules, AvoidsTheBackwardThatBreaksCudaGraphs) {
  Attention odd = causal(2, 200, 200);
  EXPECT_TRUE(says(reason(odd, kBackward, {80, 91500}), "CUDA graphs"));
  EXPECT_EQ(reason(odd, kBackward, {80, 91501}), "");
  EXPECT_EQ(reason(odd, kForward, {80, 91500}), "");
  EXPECT_EQ(reason(usual(), kBackward, {80, 91500}), "");
  odd.key_extents.lengths = integers(2);
  EXPECT_EQ(reason(odd, kBackward, {90, 91500}), "");
}

TEST_F(CudnnRules, AvoidsOtherFaultsByVersion) {
  EXPECT_TRUE(says(reason(usual(), kBackward, {90, 90500}), "strides"));
  EXPECT_EQ(reason(usual(), kBackward, {90, 90501}), "");
  const Attention unequal = causal(2, 256, 256, 256, 128);
  EXPECT_TRUE(says(reason(unequal, kBackward), "unequal head sizes"));
  EXPECT_EQ(reason(unequal, kBackward, {90, 91002}), "");
  EXPECT_EQ(reason(unequal, kForward), "");
  EXPECT_TRUE(says(reason(usual([](Attention& a) { a.has_sink = true; }), kForward, {90, 91300}), "sinks"));
}

TEST_F(CudnnRules, MasksTheKeysThatWouldFillTheLastTile) {
  Attention attention = causal(2, 192, 192);
  EXPECT_FALSE(form(attention, kBackward).ragged);
  attention.window = {};
  EXPECT_TRUE(form(attention, kBackward).ragged);
  EXPECT_FALSE(form(attention, kForward).ragged);
  attention.dropout = 0.5F;
  EXPECT_TRUE(form(attention, kForward).ragged);
  EXPECT_TRUE(form(causal(2, 256, 192), kBackward).ragged);
}

TEST_F(CudnnRules, KeepsTheWorkspaceLinear) {
  Attention large = causal(2, 4096, 4096);  // 16 heads of 4096 x 4096 in 16 bits are 512 MiB.
  large.deterministic = true;
  EXPECT_TRUE(says(reason(large, kBackward), "quadratic"));
  EXPECT_EQ(reason(large, kBackward, {90, 92500}), "");
  EXPECT_TRUE(says(reason(with_bias_gradient(biased(2, 4096))), "quadratic"));
  EXPECT_EQ(reason(with_bias_gradient(biased(1, 4096))), "");
  EXPECT_TRUE(says(reason(packed(5, 3000, 40), kBackward), "multiples of 16"));
  use_up_steady_sizes([&](int64_t batch, int64_t length) { return causal(batch, length, length); });
  EXPECT_TRUE(says(reason(causal(1025, 1025, 1025), kBackward), "rounded shape"));
}

TEST_F(CudnnRules, ASteadyShapeKeepsItsOwnGraph) {
  const Attention steady = causal(5, 197, 197);
  EXPECT_FALSE(form(steady).ragged);
  use_up_steady_sizes([&](int64_t batch, int64_t length) { return causal(batch, length, length); });
  EXPECT_FALSE(form(steady, kBackward).ragged);
  EXPECT_FALSE(form(usual()).ragged);

  const Form rounded = form(causal(6, 300, 1000));
  EXPECT_TRUE(rounded.ragged);
  EXPECT_EQ((Dims{rounded.sequences, rounded.queries, rounded.keys}), (Dims{8, 512, 1024}));
}

TEST_F(CudnnRules, ADeterministicPassOwesNothingToEarlierOnes) {
  Attention attention = causal(5, 197, 197);
  attention.deterministic = true;
  const Form first = form(attention);
  use_up_steady_sizes([&](int64_t batch, int64_t length) { return causal(batch, length, length); });
  EXPECT_EQ((Dims{first.sequences, first.queries}), (Dims{8, 256}));
  EXPECT_EQ(form(attention).queries, 256);
}

TEST_F(CudnnRules, ChangingLengthsShareAFewGraphs) {
  for (int step = 0; step < 500; ++step) {
    const int64_t length = draw(257, 2047);
    if (length != 512 && length != 1024) train(causal(3, length, length));
  }
  EXPECT_EQ(graphs_.size(), 2 * (SteadySizes::kMost + 3));  // And those for 512, 1024 and 2048.
}

TEST_F(CudnnRules, SoDoChangingBatchesInEveryLayout) {
  use_up_steady_sizes([&](int64_t batch, int64_t length) { return causal(batch, length, length); });
  for (int step = 0; step < 500; ++step) {
    const int64_t batch = draw(17, 31);
    const int64_t length = draw(257, 511);
    for (const Tensor& heads :
         {tensor({batch, length, 8, 64}), tensor({length, batch, 8, 64}).transposed(0, 1),
          tensor({batch, 8, length, 64}).transposed(1, 2)}) {
      train({heads, heads.slice(2, 0, 2), heads.slice(2, 2, 2)});
    }
  }
  EXPECT_EQ(graphs_.size(), 4);  // Forward and backward, on the views and on copies.
}

TEST_F(CudnnRules, SoDoPackedSequences) {
  for (int step = 0; step < 500; ++step) train(packed(draw(1, 32), draw(4097, 8192)));
  EXPECT_EQ(graphs_.size(), 4);  // Forward and backward, for 16 sequences and for 32.
}

TEST_F(CudnnRules, WhatCannotShareAGraphGoesToOurKernels) {
  use_up_steady_sizes([&](int64_t batch, int64_t length) { return biased(batch, length); });
  use_up_steady_sizes([&](int64_t batch, int64_t length) { return causal(batch, length, length); });
  EXPECT_TRUE(says(choice(causal(2, 300, 300), kForward, kAmpere), "keeps changing"));
  const Attention attention = biased(2, 304);
  EXPECT_TRUE(says(choice(attention, kForward), "keeps changing"));
  EXPECT_EQ(reason(attention, kForward), "");
}

TEST(SteadySizes, RemembersSoManyPlacesAndNeverChangesAnAnswer) {
  SteadySizes steady;
  for (int round = 0; round < 2; ++round) {
    for (size_t place = 0; place < SteadySizes::kMostPlaces + 10; ++place)
      ASSERT_EQ(steady.admits(std::to_string(place), {100}), place < SteadySizes::kMostPlaces);
  }
}

TEST(WithinWindow, KeepsJustTheRowsThatMeet) {
  constexpr int kNoBound = 100;
  for (int code = 0; code < 6 * 6 * 4 * 4 * 2; ++code) {
    const int queries = code % 6;
    const int keys = code / 6 % 6;
    const int left = std::array{0, 1, 3, kNoBound}[code / 36 % 4];
    const int right = std::array{0, 1, 3, kNoBound}[code / 144 % 4];
    const bool bottom_right = code / 576 != 0;
    const int diagonal = bottom_right ? keys - queries : 0;
    std::set<int> seeing;
    std::set<int> seen;
    for (int query = 0; query < queries; ++query) {
      for (int key = std::max(query + diagonal - left, 0); key < keys && key <= query + diagonal + right;
           ++key) {
        seeing.insert(10 + query);
        seen.insert(20 + key);
      }
    }
    const auto rows = [](Span span) {
      std::set<int> all;
      for (int i = 0; i < span.length; ++i) all.insert(span.first + i);
      return all;
    };
    const SpanPair kept = within_window({{10, queries}, {20, keys}}, left, right, bottom_right);
    EXPECT_EQ(rows(kept.queries), seeing) << code;
    EXPECT_EQ(rows(kept.keys), seen) << code;
  }
}

}  // namespace
}  // namespace ng::ops::cudnn
