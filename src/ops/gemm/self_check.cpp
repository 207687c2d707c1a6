// Tries a block-scaled product before any result depends on it.
#include "ops/gemm/self_check.h"

#include <cmath>
#include <iostream>
#include <random>
#include <vector>

#include "ops/copy/copy.h"
#include "ops/gemm/gemm_backends.h"
#include "runtime/cuda/driver.h"

namespace ng::ops {
namespace {

// Ragged, and more than one tile of scales each way.
constexpr int64_t kM = 200;
constexpr int64_t kN = 272;
constexpr int64_t kK = 416;
// Relative L2 error. Results are read as BF16, and a misplaced scale is wrong by a factor of two or more.
constexpr double kTolerance = 1e-2;

// A stream with memory, which disturbs no capture that the caller has begun.
class Sandbox {
 public:
  explicit Sandbox(int device) : context_(device) {
    api_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
    cuda::check(api_.cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a stream");
  }
  Sandbox(const Sandbox&) = delete;
  Sandbox& operator=(const Sandbox&) = delete;
  ~Sandbox() {
    for (const CUdeviceptr address : memory_) api_.cuMemFreeAsync(address, stream_);
    api_.cuStreamSynchronize(stream_);
    api_.cuStreamDestroy(stream_);
    api_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
  }

  // Runs a program whose one argument is `values`, and copies them back.
  void run(const Program& program, std::vector<bf16>& values) {
    const size_t bytes = values.size() * sizeof(bf16);
    const CUdeviceptr data = allocate(bytes);
    const auto host = reinterpret_cast<CUdeviceptr>(values.data());
    const auto slots = std::bit_cast<std::array<void*, 3>>(
        std::array<CUdeviceptr, 3>{data, 0, allocate(program.workspace_bytes())});
    cuda::check(api_.cuMemcpyAsync(data, host, bytes, stream_), "copy to the device");
    program.run(slots, stream_);
    cuda::check(api_.cuMemcpyAsync(host, data, bytes, stream_), "copy from the device");
    cuda::check(api_.cuStreamSynchronize(stream_), "run a product");
  }

 private:
  CUdeviceptr allocate(size_t bytes) {
    CUdeviceptr address = 0;
    cuda::check(api_.cuMemAllocAsync(&address, bytes, stream_), "allocate memory");
    return memory_.emplace_back(address);
  }

  const cuda::Driver& api_ = cuda::driver();
  cuda::ContextGuard context_;
  CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  CUstream stream_ = nullptr;
  std::vector<CUdeviceptr> memory_;
};

// Neighbouring blocks of any size differ in scale, both along rows and across them.
std::vector<bf16> uneven_values(int64_t count) {
  std::minstd_rand generator;  // NOLINT(cert-msc*, bugprone-random-generator-seed): the check is to repeat.
  std::uniform_real_distribution<float> uniform(-1.0F, 1.0F);
  std::vector<bf16> values(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = i / kK;
    const int64_t col = i % kK;
    const int64_t exponent = (row + col / 16) % 3 + (row / 128 + col / 128) % 3;
    values[i] = from_float<bf16>(std::ldexp(uniform(generator), -static_cast<int>(exponent)));
  }
  return values;
}

std::vector<Trial> trials_for(TensorCores cores) {
  switch (cores) {
    case TensorCores::kFp8Blocks:
      return {{.scaling = Scaling::kBlock, .square = true}};
    case TensorCores::kMx:  // The scales of blocks of 128 are expanded for these.
      return {{Scaling::kMx},
              {Scaling::kMx, DType::kE5M2, DType::kFloat32},
              {.scaling = Scaling::kBlock, .square = true},
              {Scaling::kBlock, DType::kE5M2, DType::kFloat32}};
    case TensorCores::kNvfp4:
      return {{Scaling::kNvfp4}, {.scaling = Scaling::kNvfp4, .result = DType::kFloat32}};
    default:
      return {};
  }
}

TrialResults multiply_on_device(const Target& target, TensorCores cores, const Trial& trial) {
  constexpr int64_t kInputs = (kM + kN) * kK;
  constexpr int64_t kCount = kInputs + 2 * kM * kN;
  Program program(target);
  const Tensor memory = program.argument(DType::kBFloat16, {kCount}, {1}, kVectorBytes);
  const Tensor inputs = memory.slice(0, 0, kInputs).view({kM + kN, kK});
  const Tensor results = memory.slice(0, kInputs, 2 * kM * kN).view({2, kM, kN});
  const auto operand = [&](int64_t first_row, int64_t rows, DType codes, bool square) {
    Quantizer quantizer{
        .scaling = trial.scaling, .format = codes, .power_of_two = trial.scaling == Scaling::kBlock};
    quantizer.square = square;
    return quantize(program, identity(program, inputs.slice(0, first_row, rows)), quantizer,
                    {.rowwise = true})
        .rowwise;
  };
  const bool wide = trial.result != results.dtype;
  const Tensor outs = wide ? program.temporary(trial.result, results.shape) : results;
  GemmProblem problem{operand(0, kM, trial.format, false), operand(kM, kN, DType::kE4M3, trial.square),
                      outs.select(0, 0)};
  const Tensor addend = inputs.slice(0, 0, kM).slice(1, 0, kN);
  problem.options.addend = wide ? program.temporary(trial.result, addend.shape) : addend;
  if (wide) {
    copy(program, addend, problem.options.addend);
  } else {  // With a bias, cuBLASLt would not write an FP32 result itself.
    problem.options.bias = inputs.select(0, 0).slice(0, 0, kN);
  }
  gemm_portable(program, problem);
  problem.out = outs.select(0, 1);
  ensure(gemm_on_cores(program, problem, cores), "the self-check's product suits tensor cores");
  if (wide) copy(program, outs, results);
  program.finish();

  std::vector<bf16> values = uneven_values(kCount);
  Sandbox(target.device).run(program, values);
  TrialResults both;
  for (int64_t i = kInputs; i < kInputs + kM * kN; ++i) {
    both.portable.push_back(values[i].decode());
    both.on_cores.push_back(values[i + kM * kN].decode());
  }
  return both;
}

double relative_error(const TrialResults& results) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < results.portable.size(); ++i) {
    error += std::pow(results.on_cores.at(i) - results.portable[i], 2);
    size += std::pow(results.portable[i], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace

std::string SelfCheck::find_fault(const Target& target, TensorCores cores) const {
  try {
    for (const Trial& trial : trials_for(cores)) {
      const double error = relative_error(multiply_(target, cores, trial));
      if (std::isnan(error) || error > kTolerance)
        return format("it differs from the portable path by {}, in relative L2.", error);
    }
    return "";
  } catch (const Error& error) {
    if (error.fault() != Fault::kRuntime) throw;
    return error.what();
  }
}

std::string SelfCheck::verdict(const Target& target, TensorCores cores) {
  return *verdicts_.get(format("{} {}", target.device, static_cast<int>(cores)), [&] {
    auto fault = std::make_shared<std::string>(find_fault(target, cores));
    if (fault->empty()) return fault;
    constexpr std::array kNames{"", "", "FP8 block-scaled", "MXFP8", "NVFP4"};
    *fault = format("cuBLASLt's {} product failed its self-check: {}", kNames.at(static_cast<size_t>(cores)),
                    *fault);
    *warnings_ << format("narrowgauge: warning: on GPU {}, {} The slower, portable path runs instead.\n",
                         target.device, *fault);
    return fault;
  });
}

std::string self_check(const Target& target, TensorCores cores) {
  if (!target.has_device() || cores == TensorCores::kNone || cores == TensorCores::kFp8) return "";
  static SelfCheck check(multiply_on_device, std::cerr);
  return check.verdict(target, cores);
}

}  // namespace ng::ops
