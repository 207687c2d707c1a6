#include "ops/attention/cudnn.h"

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <limits>
#include <mutex>

#include "runtime/cache.h"
#include "runtime/cuda/driver.h"

// Where the frontend looks up cuDNN's functions.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace ng::ops {
namespace cudnn {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

struct Api {
  Library library{{"cuDNN",
                   {"libcudnn.so.9"},
                   {"nvidia/cudnn/lib"},
                   "Run `pip install nvidia-cudnn-cu13`, or add its folder to NARROWGAUGE_LIBRARY_PATH."}};
  Library runtime{{"The CUDA runtime",
                   {"libcudart.so.13", "libcudart.so.12"},
                   {"nvidia/cu13/lib", "nvidia/cuda_runtime/lib"},
                   "Run `pip install nvidia-cuda-runtime`, or add its folder to NARROWGAUGE_LIBRARY_PATH."}};
  NG_IMPORT(cudnnGetVersion);
  NG_IMPORT(cudnnGetErrorString);
  NG_IMPORT(cudnnCreate);
  NG_IMPORT(cudnnSetStream);

  // Left alone, the frontend would open whichever CUDA runtime it found first, beside the framework's.
  Api() {
    fe::cudnn_dlhandle = library.handle();
    setenv("CUDNN_FRONTEND_CUDART_LIB_NAME", runtime.path().c_str(), /*replace=*/0);
  }
};

const Api& api() {
  static const Api instance;
  return instance;
}

void check(cudnnStatus_t status, std::string_view action) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  fail(Fault::kRuntime, "cuDNN failed to {}: {}.", action, api().cudnnGetErrorString(status));
}

// A handle remembers its stream, so threads take turns with it.
struct Handle {
  std::mutex mutex;
  cudnnHandle_t raw = nullptr;
};

// The device's context must be current.
Handle& handle_of(int device) {
  static auto& handles = immortal<Cache<Handle>>(std::numeric_limits<size_t>::max());
  return *handles.get(std::to_string(device), [] {
    auto handle = std::make_shared<Handle>();
    check(api().cudnnCreate(&handle->raw), "start");
    return handle;
  });
}

// A graph's tensors. Their identifiers in cuDNN are these numbers plus one.
enum Port : uint8_t {
  kQuery,
  kKey,
  kValue,
  kOut,
  kLogSumExp,
  kSeed,
  kOffset,
  kGradOut,
  kGradQuery,
  kGradKey,
  kGradValue,
  kPorts,
};

struct Pointers {
  std::array<void*, kPorts> ports;
  void* workspace;
};

// As [batch, heads, length, head size]. cuDNN checks the stride even of an axis of size 1, so that gets a
// plausible one.
Tensor heads_first(Tensor tensor) {
  if (!tensor) return tensor;
  int64_t extent = tensor.cols();
  for (const int axis : {2, 1, 0}) {
    if (tensor.size(axis) == 1) tensor.strides[axis] = extent;
    extent = std::max(extent, tensor.size(axis) * tensor.stride(axis));
  }
  return tensor.transposed(1, 2);
}

// The pass's tensors, in the shapes that cuDNN wants. Those that it does not use are absent.
std::array<Tensor, kPorts> ports_of(const AttentionPass& pass) {
  Tensor log_sum_exp = pass.log_sum_exp;
  log_sum_exp.shape.push_back(1);
  log_sum_exp.strides = contiguous_strides(log_sum_exp.shape);
  const auto random_word = [&](int64_t index) {
    return pass.dropout == 0 ? Tensor{} : pass.random_state.slice(0, index, 1).view({1, 1, 1, 1});
  };
  return {heads_first(pass.query),
          heads_first(pass.key),
          heads_first(pass.value),
          heads_first(pass.out),
          log_sum_exp,
          random_word(0),
          random_word(1),
          heads_first(pass.grad_out),
          heads_first(pass.gradients.query),
          heads_first(pass.gradients.key),
          heads_first(pass.gradients.value)};
}

fe::DataType_t cudnn_type(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return fe::DataType_t::HALF;
    case DType::kBFloat16:
      return fe::DataType_t::BFLOAT16;
    case DType::kInt64:
      return fe::DataType_t::INT64;
    default:
      return fe::DataType_t::FLOAT;
  }
}

void describe(const AttentionPass& pass, fe::graph::Graph& graph) {
  const std::array<Tensor, kPorts> ports = ports_of(pass);
  const auto lay_out = [&](fe::graph::Tensor_attributes& node, Port port) -> auto& {
    const Tensor& tensor = ports[port];
    return node.set_uid(port + 1)
        .set_dim(tensor.shape)
        .set_stride(tensor.strides)
        .set_data_type(cudnn_type(tensor.dtype));
  };
  const auto input = [&](Port port) {
    fe::graph::Tensor_attributes node;
    return graph.tensor(lay_out(node, port).set_name(format("input {}", port + 1)));
  };
  const auto output = [&](const Node& node, Port port) { lay_out(*node, port).set_output(true); };
  const auto with_options = [&](auto attributes) {
    attributes.set_name("attention").set_attn_scale(pass.scale);
    if (pass.window.is_bounded()) attributes.set_causal_mask(true);
    if (pass.dropout != 0) attributes.set_dropout(pass.dropout, input(kSeed), input(kOffset));
    return attributes;
  };

  graph.set_io_data_type(cudnn_type(pass.query.dtype))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  if (pass.is_backward()) {
    const auto [query, key, value] = graph.sdpa_backward(
        input(kQuery), input(kKey), input(kValue), input(kOut), input(kGradOut), input(kLogSumExp),
        with_options(fe::graph::SDPA_backward_attributes().set_deterministic_algorithm(pass.deterministic)));
    output(query, kGradQuery);
    output(key, kGradKey);
    output(value, kGradValue);
  } else {
    const auto [out, log_sum_exp] = graph.sdpa(
        input(kQuery), input(kKey), input(kValue),
        with_options(fe::graph::SDPA_attributes().set_generate_stats(static_cast<bool>(pass.log_sum_exp))));
    output(out, kOut);
    if (pass.log_sum_exp) output(log_sum_exp, kLogSumExp);
  }
}

std::string key_of(int device, const AttentionPass& pass) {
  std::string key = format("{} {} {} {} {}", device, pass.window.right, std::bit_cast<uint32_t>(pass.scale),
                           std::bit_cast<uint32_t>(pass.dropout), pass.is_backward() && pass.deterministic);
  for (const Tensor& port : ports_of(pass))
    key += port ? format(" {}{}{}", port.dtype, port.shape, port.strides) : " -";
  return key;
}

}  // namespace

class Graph {
 public:
  // The device's context must be current.
  Graph(int device, const AttentionPass& pass) : handle_(handle_of(device)) {
    const std::scoped_lock lock(handle_.mutex);
    try {  // The frontend both returns errors and throws them.
      describe(pass, graph_);
      if (const fe::error_t status = graph_.build(handle_.raw, {fe::HeurMode_t::A});
          status.code != fe::error_code_t::OK) {
        throw std::runtime_error(status.err_msg);
      }
      workspace_bytes_ = graph_.get_workspace_size();
      for (const int64_t uid : graph_.get_variant_pack_uids_sorted()) {
        ensure(uid >= 1 && uid <= kPorts, "cuDNN asks only for tensors that it was given");
        order_.push_back(static_cast<Port>(uid - 1));
      }
    } catch (const std::runtime_error& error) {
      refusal_ = format("cuDNN refused: {}", error.what());
    }
  }

  // Empty if the graph can run.
  const std::string& refusal() const { return refusal_; }
  int64_t workspace_bytes() const { return workspace_bytes_; }

  void run(const Pointers& pointers, Stream stream) const {
    std::array<void*, kPorts> sorted{};
    std::ranges::transform(order_, sorted.begin(), [&](Port port) { return pointers.ports[port]; });
    const std::scoped_lock lock(handle_.mutex);
    check(api().cudnnSetStream(handle_.raw, static_cast<cudaStream_t>(stream)), "take a stream");
    const fe::error_t status =
        graph_.execute(handle_.raw, sorted.data(), static_cast<int>(order_.size()), pointers.workspace);
    if (status.code != fe::error_code_t::OK)
      fail(Fault::kRuntime, "cuDNN failed to run attention: {}", status.err_msg);
  }

 private:
  Handle& handle_;
  fe::graph::Graph graph_;
  std::vector<Port> order_;  // In which execute() takes the pointers.
  int64_t workspace_bytes_ = 0;
  std::string refusal_;
};

int64_t version() { return static_cast<int64_t>(api().cudnnGetVersion()); }

std::shared_ptr<const Graph> build(int device, const AttentionPass& pass) {
  static auto& graphs = immortal<Cache<Graph>>(4096);
  const cuda::ContextGuard context(device);
  auto graph = graphs.get(key_of(device, pass), [&] { return std::make_shared<Graph>(device, pass); });
  if (!graph->refusal().empty()) fail(Fault::kUnsupported, "{}", graph->refusal());
  return graph;
}

int64_t workspace_bytes(const Graph& graph) { return graph.workspace_bytes(); }

void append(Program& program, const std::shared_ptr<const Graph>& graph, const AttentionPass& pass) {
  const std::array<Tensor, kPorts> ports = ports_of(pass);
  Arguments<Pointers> args;
  for (int port = 0; port < kPorts; ++port) args.bind(args->ports[port], ports[port]);
  args.bind(args->workspace, program.temporary(DType::kUInt8, {graph->workspace_bytes()}));
  program.call(args, [graph](const Pointers& pointers, Stream stream) { graph->run(pointers, stream); });
}

}  // namespace cudnn

LibraryInfo cudnn_info() {
  const int64_t version = cudnn::version();
  return {format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100),
          cudnn::api().library.path()};
}

}  // namespace ng::ops
