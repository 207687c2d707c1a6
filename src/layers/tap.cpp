#include "layers/tap.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/dropout/dropout.h"
#include "ops/grouped/grouped_quantize.h"
#include "ops/statistics/restore.h"
#include "ops/statistics/statistics.h"
#include "runtime/profiler.h"

namespace ng::layers {
namespace {

const ops::Operand& oriented(const ops::Quantized& forms, bool columnwise) {
  return columnwise ? forms.columnwise : forms.rowwise;
}

// The values that a writer has just quantized, in `dtype` unless they lie in memory already.
Tensor values_of(Program& program, ops::Producer rows, const ops::Usage& usage, DType dtype) {
  if (usage.plain) return usage.plain.view({rows.rows, rows.cols});
  if (rows.source) return rows.source;
  rows.row_pass = {};  // It has run.
  rows.dtype = dtype;
  return ops::materialize(program, rows);
}

// The codes of experts' weights that lie apart, in one matrix.
ops::Operand gathered(Program& program, const ops::GroupedOperand& weight) {
  ops::Operand whole = weight.operand;
  if (weight.parts.empty()) return whole;
  whole.data = program.temporary(whole.data.dtype, whole.data.shape);
  const int axis = weight.columnwise ? 1 : 0;
  const int64_t share = whole.data.size(axis) / std::ssize(weight.parts);
  int64_t first = 0;
  for (const Tensor& part : weight.parts)
    ops::copy(program, part, whole.data.slice(axis, std::exchange(first, first + share), part.size(axis)));
  return whole;
}

}  // namespace

Tap::Tap(TapSite site, Role role, ops::Groups groups)
    : site_(std::move(site)), role_(role), groups_(std::move(groups)) {
  if (site_.logs.empty()) return;
  std::ranges::copy_if(site_.inspection.probes, std::back_inserter(probes_),
                       [role](const Probe& probe) { return probe.role == role; });
}

const Override* Tap::override_of(bool columnwise) const {
  for (const Override& candidate : site_.inspection.overrides) {
    if (candidate.role == role_ && candidate.columnwise == columnwise) return &candidate;
  }
  return nullptr;
}

ops::Quantized Tap::encode(const ops::Producer& rows, const ops::Quantizer& quantizer,
                           const ops::Usage& usage) const {
  return groups_.count > 0 ? ops::grouped_quantize(program(), rows, groups_, quantizer, usage).forms
                           : ops::quantize(program(), rows, quantizer, usage);
}

ops::Codes Tap::encode(const Tensor& values, ops::Quantizer quantizer, bool columnwise,
                       const Tensor& random_state) const {
  if (quantizer.stochastic) {
    Check(site_.pass.op, "the random state", random_state).present().random_state();
    quantizer.random_state = random_state;
    quantizer.noise_stream = static_cast<uint8_t>(role_ == Role::kWeight ? 1 : 0);
  }
  const ops::Quantized forms = encode(ops::identity(program(), values, site_.dtype), quantizer,
                                      {.rowwise = !columnwise, .columnwise = columnwise});
  return {oriented(forms, columnwise), columnwise, columnwise && quantizer.hadamard};
}

ops::Operand Tap::replaced(const Tensor& values, bool columnwise) const {
  const Override& change = *override_of(columnwise);
  const ops::Codes codes = encode(values, change.quantizer, columnwise, site_.random_state);
  if (!change.fake) return codes.operand;
  const Tensor faked = program().temporary(site_.dtype, values.shape);
  ops::restore(program(), site_.pass.op, codes, groups_, faked);
  return {columnwise ? faked.transposed() : faked};
}

void Tap::observe(const Tensor& values, const ops::Quantizer& quantizer, const CodesInUse& in_use) const {
  if (probes_.empty()) return;
  const ProfileStage stage(program(), "statistics");
  const auto codes_for = [&](const Probe& probe) -> ops::Codes {
    const bool columnwise = probe.columnwise;
    if (probe.trial) {  // Its noise is fixed, since drawing any would change the run's.
      return encode(values, *probe.trial, columnwise,
                    probe.trial->stochastic ? program().zeros(DType::kInt64, {2}) : Tensor{});
    }
    const Override* change = override_of(columnwise);
    const ops::Quantizer& used = change != nullptr ? change->quantizer : quantizer;
    if (!used.quantizes()) return {};
    if (change != nullptr) return encode(values, used, columnwise, site_.random_state);
    return {in_use(columnwise), columnwise, columnwise && used.hadamard};
  };
  for (const Probe& probe : probes_) {
    const ops::Codes codes = probe.coded ? codes_for(probe) : ops::Codes{};
    if (probe.coded && !codes.operand) continue;
    ops::measure(program(), site_.pass.op, values, groups_, {codes, probe.block_rows, probe.block_cols},
                 site_.logs.at(probe.log).select(0, probe.row));
  }
}

ops::Quantized Tap::quantize(const ops::Producer& rows, const ops::Quantizer& quantizer,
                             const ops::Usage& usage) const {
  const ProfileStage stage(program(), role_ == Role::kInput ? "quantize input" : "quantize gradient");
  if (is_idle()) return encode(rows, quantizer, usage);
  // Where no product reads the recipe's codes, its quantizer only keeps the history of amax going.
  const bool unread = replaces(false) && replaces(true);
  ops::Usage written = usage;
  if (unread) written.rowwise = written.columnwise = false;
  if (unread && !usage.plain && !rows.source)
    written.plain = program().temporary(rows.dtype, {rows.rows, rows.cols});
  ops::Quantized forms = encode(rows, unread && !quantizer.amax ? ops::Quantizer{} : quantizer, written);

  const bool from_fp32 = quantizer.scaling == ops::Scaling::kDelayed && !changes();
  const Tensor values = values_of(program(), rows, written, from_fp32 ? DType::kFloat32 : rows.dtype);
  observe(values, quantizer, [&](bool columnwise) {
    // A custom quantizer may have state, which another call would change.
    if (oriented(forms, columnwise) || quantizer.custom) return oriented(forms, columnwise);
    return encode(values, ops::repeating(quantizer, {.scale = forms.scale}), columnwise, site_.random_state)
        .operand;
  });
  if (usage.rowwise && replaces(false)) forms.rowwise = replaced(values, false);
  if (usage.columnwise && replaces(true)) forms.columnwise = replaced(values, true);
  return forms;
}

void Tap::observe_codes(const ops::Operand& rowwise) const {
  if (probes_.empty()) return;
  const ops::Producer values = ops::dequantize(program(), site_.pass.op, rowwise, DType::kFloat32);
  observe(ops::materialize(program(), values), {}, {});
}

ops::GroupedOperand Tap::rowwise(Weight& weight, const ops::Quantizer& quantizer,
                                 bool before_columnwise) const {
  const ProfileStage stage(program(), "quantize weight");
  // Its cache and its amax stay current.
  ops::GroupedOperand made = weight.rowwise(site_.pass, quantizer, before_columnwise && !replaces(true));
  if (probes_.empty() && !replaces(false)) return made;
  const Tensor values = weight.matrix(program());
  observe(values, quantizer, [&](bool columnwise) {
    if (!columnwise) return gathered(program(), made);
    return quantizer.custom ? ops::Operand{} : gathered(program(), weight.columnwise(program(), quantizer));
  });
  return replaces(false) ? ops::GroupedOperand{replaced(values, false), groups_} : made;
}

void Tap::keep(const Weight& weight) const {
  replaces(true) ? weight.keep_values(program()) : weight.keep(program());
}

ops::GroupedOperand Tap::repeat(Weight& weight, const ops::Quantizer& quantizer,
                                bool before_columnwise) const {
  const ProfileStage stage(program(), "quantize weight");
  if (!replaces(false)) return weight.repeat(program(), quantizer, before_columnwise && !replaces(true));
  return {replaced(weight.matrix(program()), false), groups_};
}

ops::GroupedOperand Tap::columnwise(const Weight& weight, const ops::Quantizer& quantizer) const {
  const ProfileStage stage(program(), "quantize weight");
  if (!replaces(true)) return weight.columnwise(program(), quantizer);
  return {replaced(weight.matrix(program()), true), groups_, true};
}

Tensor Tap::result(const Tensor& addend, const ops::PendingProduct* pending,
                   const std::function<Tensor(const Tensor&)>& multiply) const {
  const ProfileStage stage(program(), role_ == Role::kOutput ? "fprop" : "dgrad");
  if (is_idle()) return multiply(addend);
  Tensor product = multiply({});
  if (pending != nullptr) pending->settle(program());
  finish(product);
  if (!addend) return product;
  // The product is rounded before a separate addition, and not before one that rides on it.
  if (!changes()) return multiply(addend);
  return ops::materialize(program(),
                          ops::bias_dropout_add(program(), site_.pass.op, product, {}, {}, addend));
}

void Tap::finish(const Tensor& result) const {
  if (const Override* change = override_of(false))
    ops::restore(program(), site_.pass.op, encode(result, change->quantizer, false, {}), groups_, result);
  observe(result, {}, {});
}

void Tap::deliver(const Tensor& part, const Tensor& out, bool adds) const {
  if (!adds) return ops::copy(program(), part, out);
  const Tensor rounded = ops::cast(program(), part, out.dtype);
  ops::write(program(), ops::bias_dropout_add(program(), site_.pass.op, rounded, {}, {}, out), {},
             {.plain = out});
}

}  // namespace ng::layers
