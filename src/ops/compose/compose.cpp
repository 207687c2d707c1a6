#include "ops/compose/compose.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <utility>

#include "ops/copy/copy.h"
#include "ops/quantize/quantize.h"
#include "ops/quantize/quantize_params.h"
#include "runtime/cpu/convert.h"

namespace ng::ops {
namespace {

// More loads would spill registers, and more parameters mean a kernel that is slow to compile.
constexpr int kMostLoads = 4;
constexpr size_t kMostBytes = 1024;
constexpr size_t kMostOpBytes = 256;

// An input of the CPU twin.
struct HostInput {
  std::function<void(const void*, const Run&)> produce;
  size_t params;  // Where its parameters start among those of the whole.
  size_t field;   // Where the op's parameters refer to it.
  int64_t cols;
  int halves;
  DType dtype;

  // Fills the part of a whole row that `run` reads. Producers start their runs on tiles.
  void fill(const std::byte* all_params, const Run& run, float* row) const {
    for (int half = 0; half < halves; ++half) {
      const int64_t first = half * cols / 2 + run.col;
      for (int64_t col = first / kTileSize * kTileSize; col < first + run.count; col += kTileSize) {
        const int64_t count = std::min<int64_t>(kTileSize, cols - col);
        produce(all_params + params, {run.row, col, count, {row + col, nullptr}});
        cpu::round_to(dtype, count, row + col);
      }
    }
  }
};

// Points a copy of the op's parameters to rows that the inputs have just filled.
auto cpu_twin(const Producer& op, size_t op_params, std::vector<HostInput> inputs) {
  const size_t op_bytes = op.arguments.bytes.size();
  ensure(op_bytes <= kMostOpBytes, "an elementwise op has few parameters");
  int64_t floats = 0;
  for (const HostInput& input : inputs) floats += round_up(input.cols, kTileSize);
  return [=, produce = op.cpu, inputs = std::move(inputs)](const void* params, const Run& run) {
    const auto* all_params = static_cast<const std::byte*>(params);
    alignas(kVectorBytes) std::array<std::byte, kMostOpBytes> own;
    std::memcpy(own.data(), all_params + op_params, op_bytes);
    const auto rows = std::make_unique_for_overwrite<float[]>(floats);  // NOLINT(*-avoid-c-arrays)
    float* row = rows.get();
    for (const HostInput& input : inputs) {
      input.fill(all_params, run, row);
      const MatrixRef matrix{row, 0, DType::kFloat32};
      std::memcpy(own.data() + input.field, &matrix, sizeof(matrix));
      row += round_up(input.cols, kTileSize);
    }
    produce(own.data(), run);
  };
}

// Returns where `part` starts.
size_t append(ArgumentBytes& whole, const ArgumentBytes& part) {
  const size_t start = whole.bytes.size();
  whole.bytes.insert(whole.bytes.end(), part.bytes.begin(), part.bytes.end());
  for (const auto& [field, buffer, offset] : part.bindings)
    whole.bindings.push_back({start + field, buffer, offset});
  return start;
}

// Leaves the op's pointer to `stand_in` null, and returns where that is.
size_t unbind(Producer& op, const Tensor& stand_in) {
  auto& bindings = op.arguments.bindings;
  const auto binding = std::ranges::find(bindings, stand_in.buffer, &ArgumentBytes::Binding::buffer);
  ensure(binding != bindings.end(), "an elementwise op reads each of its inputs");
  const size_t field = binding->field;
  bindings.erase(binding);
  return field;
}

std::string class_of(const std::string& prefix) { return format("{}, {}>", prefix, kWidthMark); }

int halves_read(const Producer& op, const Formula& input) {
  return input.producer.cols > op.yielded_cols() ? 2 : 1;
}

int loads_of(const Producer& op, const std::vector<Formula>& inputs) {
  int loads = 0;
  for (const Formula& input : inputs) loads += halves_read(op, input) * input.loads;
  return loads;
}

bool fits_one_kernel(const Producer& op, const std::vector<Formula>& inputs) {
  size_t bytes = 0;
  for (const Formula& input : inputs) bytes += halves_read(op, input) * input.producer.arguments.bytes.size();
  return op.rows * op.cols > 0 && loads_of(op, inputs) <= kMostLoads && bytes <= kMostBytes;
}

// `op` was planned on the stand-ins, which take no memory since no step will be bound to them.
Producer feed(Producer op, const std::vector<Formula>& inputs, std::span<const Tensor> stand_ins) {
  Producer whole{.rows = op.rows,
                 .cols = op.cols,
                 .dtype = op.dtype,
                 .halves = op.halves,
                 .file = "ops/compose/compose.cu",
                 .aligned = op.aligned};
  std::vector<HostInput> host_inputs;
  std::vector<std::string> feeders;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Producer& input = inputs[i].producer;
    const int halves = halves_read(op, inputs[i]);
    size_t params = 0;
    for (int half = 0; half < halves; ++half) {
      Arguments<int64_t> first_col;
      *first_col = half * op.yielded_cols();
      append(whole.arguments, first_col);
      params = append(whole.arguments, input.arguments);
      feeders.push_back(
          format("ng::Fed<{}, {}, ", kernel_type(input.dtype), class_of(input.template_prefix)));
    }
    host_inputs.push_back({input.cpu, params, unbind(op, stand_ins[i]), input.cols, halves, input.dtype});
    whole.aligned = whole.aligned && input.aligned;
  }
  whole.template_prefix = "ng::Finished<" + class_of(op.template_prefix);
  for (size_t i = feeders.size(); i-- > 0;)
    whole.template_prefix = feeders[i] + class_of(whole.template_prefix);
  whole.cpu = cpu_twin(op, append(whole.arguments, op.arguments), std::move(host_inputs));
  return whole;
}

Formula written(Program& program, const Formula& formula) {
  const Producer& producer = formula.producer;
  return {identity(program, formula.is_in_memory() ? as_matrix(program, producer.source)
                                                   : materialize(program, producer))};
}

}  // namespace

void Formula::prepare(Program& program) {
  if (producer.row_pass) std::exchange(producer.row_pass, {})(program, {}, {});
}

void Formula::keep(Program& program) const {
  for (const ArgumentBytes::Binding& binding : producer.arguments.bindings)
    program.keep({.buffer = binding.buffer});
}

Formula compose(Program& program, std::vector<Formula> inputs, const ElementwiseOp& op) {
  std::vector<Tensor> matrices;
  for (Formula& input : inputs) {
    if (input.producer.halves > 1 || input.producer.transposed) input = written(program, input);
    matrices.push_back(program.temporary(input.producer.dtype, {input.producer.rows, input.producer.cols}));
  }
  if (!std::ranges::all_of(inputs, &Formula::is_in_memory)) {
    if (const Producer planned = op(matrices); fits_one_kernel(planned, inputs)) {
      for (Formula& input : inputs) input.prepare(program);
      return {feed(planned, inputs, matrices), loads_of(planned, inputs)};
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = written(program, inputs[i]);
    matrices[i] = inputs[i].producer.source;
  }
  const Producer planned = op(matrices);
  return {planned, loads_of(planned, inputs)};
}

}  // namespace ng::ops
