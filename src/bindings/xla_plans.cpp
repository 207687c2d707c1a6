#include "bindings/xla_plans.h"

#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/json.h>

#include <mutex>
#include <numeric>

#include "bindings/errors.h"
#include "bindings/lists.h"
#include "bindings/specs.h"
#include "runtime/cache.h"
#include "runtime/dlpack.h"
#include "runtime/immortal.h"
#include "runtime/library.h"

namespace ng::bindings {
namespace {

constexpr size_t kMostPlans = 16384;
constexpr int64_t kRequestVersion = 1;  // EXPORTED_PASS in python/narrowgauge/_formats.py.

XlaPlan::Place read_place(const Spec& spec) { return {spec.integer("operand"), spec.integer("offset")}; }

// XLA aligns every buffer, so an argument's offset decides its alignment.
Tensor declare(XlaPlan& plan, const Spec& spec) {
  alignas(kVectorBytes) static std::byte any_buffer{};
  Program& program = plan.pass.program;
  const Target& target = program.target();
  std::vector<int64_t> shape = spec.integers("shape");
  std::vector<int64_t> strides = spec.integers("strides");
  plan.places.push_back(read_place(spec));
  const DLTensor tensor{&any_buffer,
                        target.cuda ? DLDevice{kDLCUDA, target.device} : DLDevice{kDLCPU, 0},
                        static_cast<int32_t>(shape.size()),
                        ffi::StringToDLDataType(spec.text("dtype")),
                        shape.data(),
                        strides.data(),
                        static_cast<uint64_t>(plan.places.back().offset % kVectorBytes)};
  return declare_argument(program, plan.pass.op, spec.text("name"), tensor);
}

std::vector<Tensor> declare_all(XlaPlan& plan, const Fields& request) {
  std::vector<Tensor> arguments;
  for (const Fields& argument : request.at("arguments").cast<ffi::Array<Fields>>())
    arguments.push_back(declare(plan, {argument, {}}));
  return arguments;
}

XlaPlan plan_first(const Fields& request, const Target& target) {
  const auto differentiated = request.at("differentiated").cast<ffi::Array<bool>>();
  XlaPlan plan{
      {request.at("op").cast<std::string>(), target, {differentiated.begin(), differentiated.end()}}};
  const std::vector<Tensor> arguments = declare_all(plan, request);
  plan_forward(plan.pass, {request.at("spec").cast<Fields>(), arguments});
  return plan;
}

XlaPlan plan_follower(const Fields& request, const Target& target) {
  const auto earlier = xla_plan(request.at("earlier").cast<std::string>(), target);
  const layers::Pass& first = earlier->pass;
  ensure(static_cast<bool>(first.follower), "a pass that is differentiated has a backward pass");
  XlaPlan plan{layers::Pass::after(first)};
  const auto kept = request.at("kept").cast<Fields>();
  for (const int slot : first.program.kept_slots()) {
    const auto place = kept.Get(std::to_string(slot));
    if (!place) fail_as_traced_elsewhere(first.op, target);
    plan.places.push_back(read_place({place->cast<Fields>(), {}}));
  }
  const std::vector<Tensor> arguments = declare_all(plan, request);
  plan_backward(first, plan.pass, {request.at("spec").cast<Fields>(), arguments});
  return plan;
}

XlaPlan make_plan(std::string_view text, const Target& target) {
  try {
    const auto request = ffi::json::Parse(std::string(text)).cast<Fields>();
    if (const auto version = request.at("version").cast<int64_t>(); version != kRequestVersion) {
      fail(Fault::kInvalidArgument,
           "narrowgauge: the version of a pass in this program is {}, and this release reads version {}. {}.",
           version, kRequestVersion,
           version > kRequestVersion ? "Upgrade narrowgauge" : "Export the program again");
    }
    XlaPlan plan =
        request.count("earlier") > 0 ? plan_follower(request, target) : plan_first(request, target);
    plan.pass.program.finish();
    return plan;
  } catch (const ffi::Error& error) {
    fail(Fault::kRuntime,
         "narrowgauge cannot read the description of a pass ({}). If another release exported this program, "
         "export it again.",
         error.message());
  }
}

// The axes of an output, from the one that varies slowest in memory.
Dims memory_order(const Tensor& output) {
  Dims axes(output.rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (!output.is_contiguous())
    std::ranges::stable_sort(axes, std::greater<>(), [&](int64_t axis) { return output.strides[axis]; });
  return axes;
}

Fields describe(const layers::Pass& pass) {
  const Program& program = pass.program;
  List outputs;
  for (const Tensor& output : program.outputs()) {
    outputs.push_back(List{format("{}", output.dtype), list_of(output.shape), list_of(stored_shape(output)),
                           list_of(memory_order(output))});
  }
  return {{"outputs", outputs},
          {"saved_bytes", program.saved_bytes()},
          {"workspace_bytes", program.workspace_bytes()},
          {"results", list_of(pass.results)},
          {"reports", list_of(pass.reports)},
          {"gradients", list_of_gradients(pass)},
          {"kept_slots", list_of(program.kept_slots())}};
}

Fields describe_or_explain(const char* request, int gpu) {
  try {
    return translating_errors(
        [&] { return describe(xla_plan(request, gpu < 0 ? Target::cpu() : Target::gpu(gpu))->pass); });
  } catch (const ffi::Error& error) {
    return {{"error", error.kind()}, {"message", error.message()}};
  } catch (const std::exception& error) {
    return {{"error", "RuntimeError"}, {"message", std::string(error.what())}};
  }
}

}  // namespace

std::shared_ptr<const XlaPlan> xla_plan(std::string_view request, const Target& target) {
  struct Entry {
    Mutex mutex;
    std::shared_ptr<const XlaPlan> plan;
  };
  static auto& entries = immortal<Cache<Entry>>(kMostPlans);
  thread_local std::string key;
  key.assign(request);
  for (const int64_t part : {int64_t{target.device}, int64_t{target.capability}, target.shared_memory})
    key.append(reinterpret_cast<const char*>(&part), sizeof(part));
  const std::shared_ptr<Entry> entry = entries.get(key, [] { return std::make_shared<Entry>(); });
  const std::scoped_lock lock(entry->mutex);
  if (!entry->plan) entry->plan = std::make_shared<const XlaPlan>(make_plan(request, target));
  return entry->plan;
}

Dims stored_shape(const Tensor& output) {
  if (!output.is_contiguous() && output.strides == Dims(output.rank(), 0)) return {};
  Dims shape = memory_order(output);
  for (int64_t& axis : shape) axis = output.shape[axis];
  return shape;
}

void fail_as_traced_elsewhere(std::string_view op, const Target& target) {
  fail(Fault::kUnsupported,
       "{}: it runs on {}, but was traced for another kind of device or by another release, which lays out "
       "its buffers differently. Trace it here, inside jax.default_device(device).",
       op, target.cuda ? format("cuda:{}", target.device) : "the CPU");
}

}  // namespace ng::bindings

// These are called through ctypes, since tvm-ffi's Python package imports PyTorch wherever that is installed.
extern "C" {

// The plan on that GPU, or on the CPU for -1, or else why there is none. Valid until the thread's next call.
[[gnu::visibility("default")]] const char* ng_xla_describe(const char* request, int gpu) {
  thread_local std::string answer;
  answer = tvm::ffi::json::Stringify(ng::bindings::describe_or_explain(request, gpu));
  return answer.c_str();
}

[[gnu::visibility("default")]] void ng_xla_add_package_folder(const char* folder) {
  ng::add_package_folder(folder);
}
}
