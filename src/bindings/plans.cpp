// Python's entry to passes: plan(op, description, names, differentiated, *tensors) gives a dictionary that
// says what to allocate, with a function `run` over all slots and, if a pass follows, a function
// `plan_follower`.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <memory>

#include "bindings/errors.h"
#include "bindings/lists.h"
#include "bindings/specs.h"
#include "runtime/dlpack.h"
#include "runtime/profiler.h"
#include "runtime/replayer.h"

namespace ng::bindings {
namespace {

struct Plan {
  layers::Pass pass;
  // What each slot held, or was to hold, when the pass was planned.
  std::vector<Tensor> slots;
  size_t inherited = 0;
  Replayer replayer;
};

Fields describe(Plan planned);

// Returns false if an argument is not of the kind that the plan was made for.
bool read_addresses(const Plan& plan, ffi::PackedArgs tensors, std::vector<void*>& addresses) {
  const Program& program = plan.pass.program;
  ensure(tensors.size() == program.slot_count(), "a pass gets one tensor for each slot");
  addresses.clear();
  for (size_t slot = 0; slot < plan.slots.size(); ++slot) {
    const Tensor& planned = plan.slots[slot];
    const ffi::AnyView given = tensors[static_cast<int>(slot)];
    if (given == nullptr && planned.numel() == 0) {
      addresses.push_back(nullptr);
      continue;
    }
    const DLTensor* tensor = given.try_cast<DLTensor*>().value_or(nullptr);
    if (tensor == nullptr || !matches(planned, program.target(), *tensor)) {
      require(slot >= plan.inherited,
              "{}: a tensor of shape {} that was saved for backward came back with another shape, dtype, "
              "device or strides. Saved-tensor hooks must restore all of them, and recomputation must "
              "repeat the forward pass.",
              plan.pass.op, planned.shape);
      return false;
    }
    addresses.push_back(address_of(*tensor));
  }
  return true;
}

// Returns 0, having done nothing, if the plan does not fit; 2 if it is time to call record(); and
// otherwise 1.
int run(const Plan& plan, ffi::PackedArgs tensors) {
  const Target& target = plan.pass.program.target();
  thread_local std::vector<void*> addresses;
  if (!read_addresses(plan, tensors, addresses)) return 0;
  Stream stream = target.cuda ? TVMFFIEnvGetStream(kDLCUDA, target.device) : nullptr;
  const ProfileRange range(plan.pass.title.c_str());
  if (plan.pass.calls_back) {
    plan.pass.program.run(std::vector(addresses), stream);  // A pass within it would overwrite `addresses`.
    return 1;
  }
  return plan.replayer.run(plan.pass.program, addresses, stream) ? 2 : 1;
}

bool record(const Plan& plan, ffi::PackedArgs tensors) {
  std::vector<void*> addresses;
  const ProfileRange range("capture a graph");
  return read_addresses(plan, tensors, addresses) && plan.replayer.record(plan.pass.program, addresses);
}

// A (forward, backward) pair of names for each attention.
List attention_backends(const Plan& plan, ffi::PackedArgs /*none*/) {
  List pairs;
  for (const auto& name_of : plan.pass.attention_backends) {
    const std::string backward = name_of(true);
    pairs.push_back(List{name_of(false), backward.empty() ? ffi::Any() : ffi::Any(backward)});
  }
  return pairs;
}

std::span<const Tensor> declare(Plan& plan, const ffi::Array<ffi::String>& names, ffi::PackedArgs tensors) {
  for (int i = 0; i < tensors.size(); ++i) {
    plan.slots.push_back(declare_argument(plan.pass.program, plan.pass.op, std::string(names[i]),
                                          *tensors[i].cast<DLTensor*>()));
  }
  return std::span(plan.slots).subspan(plan.inherited);
}

// plan_follower(description, names, *tensors)
Fields plan_follower(const Plan& earlier, ffi::PackedArgs args) {
  Plan plan{layers::Pass::after(earlier.pass)};
  for (const int slot : earlier.pass.program.kept_slots()) plan.slots.push_back(earlier.slots[slot]);
  plan.inherited = plan.slots.size();
  const auto arguments = declare(plan, args[1].cast<ffi::Array<ffi::String>>(), args.Slice(2));
  plan_backward(earlier.pass, plan.pass, {args[0].cast<Fields>(), arguments});
  return describe(std::move(plan));
}

Fields plan_pass(ffi::PackedArgs args) {
  const auto op = args[0].cast<std::string>();
  const auto names = args[2].cast<ffi::Array<ffi::String>>();
  const auto differentiated = args[3].cast<ffi::Array<bool>>();
  const ffi::PackedArgs tensors = args.Slice(4);
  Plan plan{layers::Pass(op, target_of(op, std::string(names[0]), *tensors[0].cast<DLTensor*>()),
                         {differentiated.begin(), differentiated.end()})};
  plan_forward(plan.pass, {args[1].cast<Fields>(), declare(plan, names, tensors)});
  return describe(std::move(plan));
}

template <class Result>
ffi::Function bind(const std::shared_ptr<const Plan>& plan,
                   Result (*function)(const Plan&, ffi::PackedArgs)) {
  return ffi::Function::FromPacked([plan, function](ffi::PackedArgs args, ffi::Any* result) {
    *result = translating_errors([&] { return function(*plan, args); });
  });
}

Fields describe(Plan planned) {
  Program& program = planned.pass.program;
  program.finish();
  List allocations;
  const auto allocate = [&](DType dtype, const Dims& shape, const Dims& strides) {
    planned.slots.push_back({0, 0, kVectorBytes, dtype, shape, strides});
    allocations.push_back(
        List{format("{}", dtype), list_of(shape),
             strides == contiguous_strides(shape) ? ffi::Any() : ffi::Any(list_of(strides))});
  };
  for (const Tensor& output : program.outputs())
    allocate(output.dtype, output.shape,
             output.is_contiguous() ? contiguous_strides(output.shape) : output.strides);
  allocate(DType::kUInt8, {program.saved_bytes()}, {1});
  allocate(DType::kUInt8, {program.workspace_bytes()}, {1});

  const auto plan = std::make_shared<const Plan>(std::move(planned));
  const layers::Pass& pass = plan->pass;
  return {{"allocations", allocations},
          {"results", list_of(pass.results)},
          {"reports", list_of(pass.reports)},
          {"weight_caches", list_of(pass.weight_caches)},
          {"gradients", list_of_gradients(pass)},
          {"kept_slots", list_of(pass.program.kept_slots())},
          {"steps", static_cast<int64_t>(pass.program.step_count())},
          {"run", bind(plan, run)},
          {"record", bind(plan, record)},
          {"attention_backends", bind(plan, attention_backends)},
          {"plan_follower", pass.follower ? ffi::Any(bind(plan, plan_follower)) : ffi::Any()}};
}

ffi::Function planner() {
  return ffi::Function::FromPacked([](ffi::PackedArgs args, ffi::Any* result) {
    *result = translating_errors([&] { return plan_pass(args); });
  });
}

}  // namespace
}  // namespace ng::bindings

TVM_FFI_DLL_EXPORT_TYPED_FUNC(planner, ng::bindings::planner);
