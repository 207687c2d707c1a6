// Where one tensor of a linear stage passes its Inspection. One that is not asked about adds no kernel.
// It also names the stage in a profile.
//
// Probes only read. They never change what the recipe's kernels write, so they change no bit of a result.
#pragma once

#include <functional>

#include "layers/inspection.h"
#include "layers/pass.h"
#include "layers/weight.h"
#include "ops/fused_gemm/fused_gemm.h"
#include "ops/statistics/strips.h"

namespace ng::layers {

// What the taps of a stage share in one pass.
struct TapSite {
  Pass& pass;
  const Inspection& inspection;
  DType dtype;  // That of unquantized operands.
  std::vector<Tensor> logs;
  Tensor random_state;
};

class Tap {
 public:
  // `groups` are those of the tensor's rows, and may be empty.
  Tap(TapSite site, Role role, ops::Groups groups);

  bool is_idle() const { return probes_.empty() && !changes(); }
  bool changes() const { return replaces(false) || replaces(true); }
  bool replaces(bool columnwise) const { return override_of(columnwise) != nullptr; }

  // ops::quantize() or ops::grouped_quantize() for x, or for the gradient of y.
  ops::Quantized quantize(const ops::Producer& rows, const ops::Quantizer& quantizer,
                          const ops::Usage& usage) const;
  // For an x that the stage before has quantized. Only its codes are known, and so no error is.
  void observe_codes(const ops::Operand& rowwise) const;

  // Weight::rowwise(), keep(), repeat() and columnwise(). Both orientations are measured by the first.
  ops::GroupedOperand rowwise(Weight& weight, const ops::Quantizer& quantizer, bool before_columnwise) const;
  void keep(const Weight& weight) const;
  ops::GroupedOperand repeat(Weight& weight, const ops::Quantizer& quantizer, bool before_columnwise) const;
  ops::GroupedOperand columnwise(const Weight& weight, const ops::Quantizer& quantizer) const;

  // Returns multiply(addend), which is a new matrix. To see the product alone, it may also call multiply({}).
  // If that leaves it `pending`, a tap that is at work settles it.
  Tensor result(const Tensor& addend, const ops::PendingProduct* pending,
                const std::function<Tensor(const Tensor& addend)>& multiply) const;
  // Measures a result, after faking it in place if that is asked for.
  void finish(const Tensor& result) const;
  // Writes part of such a result to `out`, or adds it.
  void deliver(const Tensor& part, const Tensor& out, bool adds) const;

 private:
  using CodesInUse = std::function<ops::Operand(bool columnwise)>;

  Program& program() const { return site_.pass.program; }
  const Override* override_of(bool columnwise) const;
  ops::Quantized encode(const ops::Producer& rows, const ops::Quantizer& quantizer,
                        const ops::Usage& usage) const;
  ops::Codes encode(const Tensor& values, ops::Quantizer quantizer, bool columnwise,
                    const Tensor& random_state) const;
  // What the product reads of `values` under the override of that orientation.
  ops::Operand replaced(const Tensor& values, bool columnwise) const;
  // Runs the probes. `in_use` gives the codes of the recipe's `quantizer`.
  void observe(const Tensor& values, const ops::Quantizer& quantizer, const CodesInUse& in_use) const;

  TapSite site_;
  Role role_;
  ops::Groups groups_;
  std::vector<Probe> probes_;
};

}  // namespace ng::layers
