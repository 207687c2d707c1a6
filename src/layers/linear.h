// The linear core, y = x * w^T + bias, under any recipe. Every layer's products go through it.
//
// It takes x and the gradient of y as producers, so whatever computes them also quantizes them. For backward
// it keeps x in the one orientation that the weight gradient needs. With row counts, each part of the weight
// is an expert's, and each quantization and product is a grouped one. With a sharding, the weight is one
// rank's, and x and y are what the rank holds of them.
#pragma once

#include <optional>
#include <vector>

#include "layers/inspection.h"
#include "layers/pass.h"
#include "layers/recipe.h"
#include "layers/row_counts.h"
#include "layers/sharding.h"
#include "layers/weight.h"
#include "ops/fused_gemm/fused_gemm.h"

namespace ng::layers {

class Tap;

struct LinearOptions {
  WeightOptions weight;
  std::vector<Tensor> biases;    // One for each part of the weight, or none.
  std::optional<Recipe> recipe;  // This stage's own, in place of the pass's.

  // Delayed scaling's state, also given for calibration. Product g of a module has slots 3g (input) and 3g +
  // 1 (weight) forward, and 2g backward.
  ops::ScaleState state;
  int64_t product_index = 0;

  Tensor random_state;  // If the input or the weight is rounded stochastically.

  bool save_original_input = false;
  bool delay_weight_gradient = false;

  RowCounts row_counts;  // Expert e has the slots of product `product_index + e`.
  Inspection inspection;
  Sharding sharding;
};

// `quantizer` with the scale and amax of a slot of delayed scaling's state, which others need not have.
ops::Quantizer with_state(std::string_view op, ops::Quantizer quantizer, const ops::ScaleState& state,
                          int64_t slot);

// Room for a matrix's codes, and the quantizer that is to write them.
struct QuantizerTarget {
  ops::Quantizer quantizer;
  ops::Quantized quantized;

  static QuantizerTarget allocate(Program& program, const ops::Quantizer& quantizer, int64_t rows,
                                  int64_t cols, bool columnwise);
};

// For a later pass: gives any producer's values the codes that `quantizer` gave them, and records nothing.
// It reads what `earlier.keep_scale()` keeps.
ops::Quantizer once_more(const ops::Quantizer& quantizer, const ops::Quantized& earlier);

class Linear {
 public:
  Linear(Pass& pass, const Precision& precision, LinearOptions options);

  int64_t out_features() const { return weight_.out_features(); }
  void check_input(const Pass& pass, const Dims& shape, const char* name = "the input") const;
  // That of y, for an x of this shape. Call it before forward(), whose ranks it has compare their shapes.
  Dims output_shape(Pass& pass, const Dims& shape, const char* name = "the input") const;
  const Sharding& sharding() const { return options_.sharding; }
  // Whether backward() has anything to do. Known after forward().
  bool differentiates() const {
    return input_wants_gradient_ || weight_wants_gradient_ || bias_wants_gradient_;
  }

  // A pass of its own, for a graph that reads the weight's cache at one address.
  void refill_cache(Pass& pass) const;

  // Lets the stage before write x as forward() reads it, if that has one scale.
  std::optional<QuantizerTarget> offer_input(Pass& pass, int64_t rows, int64_t cols) const;

  struct Extras {
    Tensor plain_input;  // Receives x, unquantized.
    Tensor addend;       // Added to y.
    // Wishes for y, and for the gradient of x, to lie in memory column by column. That costs nothing, since
    // the operands only trade places; a product with a bias or an addend is written row by row all the same.
    bool transposed_output = false;
    bool transposed_input_gradient = false;
    // An offer that was taken up. Of x, only the shape is read.
    std::optional<QuantizerTarget> quantized_input;
    ops::PendingProduct* pending = nullptr;  // If it accepts the product, y is yet to be computed.
  };
  // Returns y as a matrix.
  Tensor forward(Pass& pass, const ops::Producer& x, bool input_wants_gradient, const Extras& extras);

  // Recomputation. Before forward(): keep only the scale of x. If the weight trains, the backward pass must
  // then begin with restore_input() or repeat().
  void drop_input() { drops_input_ = true; }
  bool trains_weight() const { return weight_wants_gradient_; }
  bool lacks_input() const { return drops_input_ && weight_wants_gradient_; }
  void restore_input(Pass& pass, const ops::Producer& x);
  // Takes codes that offer_input() could have laid out.
  void restore_input(const ops::Quantized& codes) { input_ = codes; }
  // After forward(), preserves what repeat() needs.
  void keep_product(Pass& pass) const;
  // Returns y again. The plain input changes how x is rounded.
  Tensor repeat(Pass& pass, const ops::Producer& x, const Extras& extras);

  // Adds the parameters' gradients to the pass. Returns that of x, plus `addend`, if it is wanted.
  Tensor backward(Pass& pass, const ops::Producer& grad_y, const LinearBackwardArguments& arguments,
                  const Tensor& addend);

  bool owes_weight_gradient() const { return weight_wants_gradient_ && options_.delay_weight_gradient; }
  // The part of backward() that delay_weight_gradient leaves for a later pass.
  void weight_gradient(Pass& pass, const LinearBackwardArguments& arguments) const;

 private:
  // How a product is computed, and where it goes.
  struct Multiplication {
    ops::GemmOptions options;
    bool biased = false;
    bool transposed = false;
    ops::PendingProduct* pending = nullptr;
  };

  bool is_grouped() const { return weight_.experts() > 0; }
  int64_t products() const { return is_grouped() ? weight_.experts() : 1; }
  // Whether forward() keeps the weight's codes for backward(), which otherwise quantizes it again.
  bool keeps_weight_codes(int64_t rows) const;
  // That of the input (role 0) or of the weight (role 1), with its state.
  ops::Quantizer forward_quantizer(const Pass& pass, int role) const;
  // Every operand and result goes through one. A backward pass gives its `arguments`.
  Tap tap(Pass& pass, Role role, const LinearBackwardArguments* arguments = nullptr) const;
  Tap tap_again(Pass& pass, Role role) const;
  // Quantizes what this rank holds of x or of the gradient of y, with the scales that the whole would have.
  ops::Quantized encode(Pass& pass, const Tap& tap, Share share, ops::Producer rows,
                        const ops::Quantizer& quantizer, ops::Usage usage) const;
  // The same for x, whose rows stay as they are if they travel unquantized.
  ops::Quantized encode_input(Pass& pass, const Tap& tap, const ops::Producer& x,
                              const ops::Quantizer& quantizer, const ops::Usage& usage) const;
  // Returns y, from `input_`. `quantizer` is that of x.
  Tensor forward_product(Pass& pass, const Tap& input, const Tap& output, const ops::Quantizer& quantizer,
                         const ops::GroupedOperand& weight, const Extras& extras);
  // Quantizes the input that save_original_input has kept, the first time.
  void restore_original_input(Pass& pass);
  // The rest of backward(), after regather_input().
  void differentiate_weight(Pass& pass, const ops::Operand& grad_columnwise, std::optional<Gathering>& input,
                            const LinearBackwardArguments& arguments);
  // Starts to gather what the weight gradient reads of x, if the ranks share its rows.
  std::optional<Gathering> regather_input(Pass& pass);
  // A new matrix that holds rows * weight^T.
  Tensor multiply(Pass& pass, const ops::Operand& rows, const ops::GroupedOperand& weight,
                  Multiplication how) const;
  // The same, while the rows arrive.
  Tensor multiply(Pass& pass, Gathering& rows, const ops::GroupedOperand& weight, Multiplication how) const;
  // Starts to sum rows * weight^T over the ranks.
  Summation sum_products(Pass& pass, const ops::Operand& rows, const ops::GroupedOperand& weight,
                         bool fast_accumulation, int64_t pieces) const;
  // A new matrix that holds the gradient of the whole weight.
  Tensor whole_gradient(Pass& pass, DType dtype) const;
  // Writes the gradient of a dense weight's output features from `first_row` on to `out`, or adds it.
  void gradient_rows(Pass& pass, int64_t first_row, const Tensor& out, bool adds) const;
  // The same for all experts, into `whole` or else the accumulators.
  void experts_gradients(Pass& pass, const Tensor& whole, const std::vector<Tensor>& accumulators,
                         bool adds) const;

  Precision precision_;
  LinearOptions options_;
  Weight weight_;
  bool input_wants_gradient_ = false;
  bool transposed_input_gradient_ = false;
  bool drops_input_ = false;
  bool gathers_values_ = false;  // The rows of x travel unquantized, and are quantized by every rank.
  bool weight_wants_gradient_;
  bool bias_wants_gradient_;

  // What one pass leaves for the next.
  ops::Groups groups_;
  Tensor original_input_;
  ops::Quantized input_;
  ops::Operand grad_columnwise_;
  ops::ProductPair* pair_ = nullptr;  // The two gradients' products, while backward() plans them.
};

}  // namespace ng::layers
