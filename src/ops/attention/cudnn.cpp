#include "ops/attention/cudnn.h"

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <functional>
#include <limits>
#include <mutex>
#include <optional>

#include "runtime/cache.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/toolkit.h"
#include "runtime/immortal.h"

// Where the frontend looks up cuDNN's functions.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace ng::ops::cudnn {
namespace {

namespace fe = cudnn_frontend;
namespace modifiers = fe::graph::attn::score_modifiers;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

struct Api {
  cuda::ToolkitLibrary library = cuda::ToolkitLibrary::open(cuda::Component::kCudnn);
  cuda::ToolkitLibrary runtime = cuda::ToolkitLibrary::open(cuda::Component::kRuntime);
  // cuDNN opens these two by name alone. From a folder of its own, it finds them only if they are loaded.
  cuda::ToolkitLibrary compiler = cuda::ToolkitLibrary::open(cuda::Component::kNvrtc);
  cuda::ToolkitLibrary products = cuda::ToolkitLibrary::open(cuda::Component::kCublasLt);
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

std::atomic<int64_t> builds = 0;

struct Pointers {
  std::array<void*, kPorts> ports;
  void* workspace;
};

fe::DataType_t cudnn_type(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return fe::DataType_t::HALF;
    case DType::kBFloat16:
      return fe::DataType_t::BFLOAT16;
    case DType::kInt32:
      return fe::DataType_t::INT32;
    case DType::kInt64:
      return fe::DataType_t::INT64;
    default:
      return fe::DataType_t::FLOAT;
  }
}

// Spells a problem out for the frontend. A port's identifier there is its number plus one.
class Describer {
 public:
  Describer(const Problem& problem, fe::graph::Graph& graph) : problem_(problem), graph_(graph) {}

  void describe() {
    graph_.set_io_data_type(cudnn_type(problem_.ports[kQuery].dtype))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    problem_.is_backward() ? backward() : forward();
  }

 private:
  bool has(Port port) const { return static_cast<bool>(problem_.ports[port]); }

  fe::graph::Tensor_attributes& lay_out(fe::graph::Tensor_attributes& node, Port port) {
    const Tensor& tensor = problem_.ports[port];
    if (port < kOffsets && has(offsets_of(port))) node.set_ragged_offset(this->node(offsets_of(port)));
    return node.set_uid(port + 1)
        .set_dim(tensor.shape)
        .set_stride(tensor.strides)
        .set_data_type(cudnn_type(tensor.dtype));
  }

  // Null for an absent port.
  Node node(Port port) {
    if (has(port) && nodes_[port] == nullptr) {
      fe::graph::Tensor_attributes attributes;
      nodes_[port] = graph_.tensor(lay_out(attributes, port).set_name(format("port {}", port + 0)));
    }
    return nodes_[port];
  }

  Node output(Node result, Port port) {
    lay_out(*result, port).set_output(true);
    return result;
  }

  fe::DiagonalAlignment_t alignment() const {
    return problem_.bottom_right ? fe::DiagonalAlignment_t::BOTTOM_RIGHT : fe::DiagonalAlignment_t::TOP_LEFT;
  }
  // cuDNN's left bound counts the diagonal, and its right bound does not.
  std::optional<int64_t> left_bound() const {
    return problem_.left < 0 ? std::nullopt : std::optional(problem_.left + 1);
  }
  std::optional<int64_t> right_bound() const {
    return problem_.right < 0 ? std::nullopt : std::optional(problem_.right);
  }

  // The frontend's own ALiBi uploads its slopes from a local variable on every run, so a CUDA graph would
  // replay freed memory. A modifier of the scores has to apply the masks as well.
  Node alibi_and_masks(const std::shared_ptr<fe::graph::Graph>& graph, Node scores) {
    using Mode = fe::PointwiseMode_t;
    const auto op = [](Mode mode) { return fe::graph::Pointwise_attributes().set_mode(mode); };
    const auto integer = [&](Mode mode, int axis, const auto&... operands) {
      auto attributes = op(mode).set_compute_data_type(fe::DataType_t::INT32);
      if (axis >= 0) attributes.set_axis(axis);
      Node result = graph->pointwise(operands..., attributes);
      result->set_data_type(fe::DataType_t::INT32);
      return result;
    };
    const Node query = integer(Mode::GEN_INDEX, 2, scores);
    const Node key = integer(Mode::GEN_INDEX, 3, scores);
    const Node penalty = graph->pointwise(integer(Mode::SUB, -1, key, query), node(kSlopes), op(Mode::MUL));
    scores = graph->pointwise(scores, penalty, op(Mode::ADD));
    if (has(kKeyLengths)) {
      scores = modifiers::padding_mask(graph, scores, node(kKeyLengths), node(kQueryLengths));
    }
    return modifiers::sliding_window_mask(graph, scores, alignment(), left_bound(), right_bound(), 0, 0,
                                          nullptr, nullptr);
  }

  template <class Attributes>
  Attributes options() {
    Attributes attributes;
    attributes.set_name("attention").set_attn_scale(problem_.scale);
    if (has(kBias)) attributes.set_bias(node(kBias));
    if (has(kKeyLengths)) attributes.set_seq_len_q(node(kQueryLengths)).set_seq_len_kv(node(kKeyLengths));
    if (problem_.dropout != 0) attributes.set_dropout(problem_.dropout, node(kSeed), node(kCounter));
    if (has(kSlopes)) {
      return attributes.set_score_mod(std::bind_front(&Describer::alibi_and_masks, this));
    }
    attributes.set_padding_mask(has(kKeyLengths)).set_diagonal_alignment(alignment());
    if (const auto bound = left_bound()) attributes.set_diagonal_band_left_bound(static_cast<int>(*bound));
    if (const auto bound = right_bound()) attributes.set_diagonal_band_right_bound(static_cast<int>(*bound));
    return attributes;
  }

  void forward() {
    auto attributes = options<fe::graph::SDPA_attributes>().set_generate_stats(has(kLogSumExp));
    if (has(kSinks)) attributes.set_sink_token(node(kSinks));
    const auto [out, log_sum_exp] = graph_.sdpa(node(kQuery), node(kKey), node(kValue), attributes);
    output(out, kOut);
    if (has(kLogSumExp)) output(log_sum_exp, kLogSumExp);
  }

  void backward() {
    auto attributes =
        options<fe::graph::SDPA_backward_attributes>().set_deterministic_algorithm(problem_.deterministic);
    if (has(kGradBias)) attributes.set_dbias(output(node(kGradBias), kGradBias));
    if (problem_.query_rows > 0) {
      attributes.set_max_total_seq_len_q(problem_.query_rows).set_max_total_seq_len_kv(problem_.key_rows);
    }
    const auto [query, key, value] = graph_.sdpa_backward(node(kQuery), node(kKey), node(kValue), node(kOut),
                                                          node(kGradOut), node(kLogSumExp), attributes);
    output(query, kGradQuery);
    output(key, kGradKey);
    output(value, kGradValue);
  }

  const Problem& problem_;
  fe::graph::Graph& graph_;
  std::array<Node, kPorts> nodes_;
};

}  // namespace

// The device's context must be current in every call.
class Graph {
 public:
  Graph(int device, const Problem& problem) : handle_(handle_of(device)) {
    // The frontend would otherwise ask for a cudaDeviceProp, whose layout depends on the release of CUDA.
    graph_.set_sm_version(cuda::device(device).architecture);
    const std::scoped_lock lock(handle_.mutex);
    noting_refusal([&] {
      Describer describer(problem, graph_);  // The frontend calls back into it.
      describer.describe();
      accept(graph_.validate());
      accept(graph_.build_operation_graph(handle_.raw));
      accept(graph_.create_execution_plans({fe::HeurMode_t::A}));
      accept(graph_.check_support());
    });
  }

  // Throws a refusal, of now or of earlier.
  void check_support() const {
    const std::scoped_lock lock(handle_.mutex);
    if (!refusal_.empty()) fail(Fault::kUnsupported, "cuDNN refused: {}", refusal_);
  }

  void compile() {
    const std::scoped_lock lock(handle_.mutex);
    if (!refusal_.empty() || !order_.empty()) return;
    ++builds;
    noting_refusal([&] {
      accept(graph_.build_plans());
      workspace_bytes_ = graph_.get_workspace_size();
      for (const int64_t uid : graph_.get_variant_pack_uids_sorted()) {
        ensure(uid >= 1 && uid <= kPorts, "cuDNN asks only for tensors that it was given");
        order_.push_back(static_cast<Port>(uid - 1));
      }
    });
  }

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
  // The frontend both returns errors and throws them.
  static void accept(const fe::error_t& status) {
    if (status.code != fe::error_code_t::OK) throw std::runtime_error(status.err_msg);
  }
  void noting_refusal(const std::function<void()>& action) {
    try {
      action();
    } catch (const std::runtime_error& error) {
      refusal_ = *error.what() != 0 ? error.what() : "it gave no reason";
    }
  }

  Handle& handle_;
  fe::graph::Graph graph_;
  std::vector<Port> order_;  // In which execute() takes the pointers.
  int64_t workspace_bytes_ = 0;
  std::string refusal_;
};

namespace {

std::shared_ptr<Graph> graph_of(int device, const Problem& problem) {
  static auto& graphs = immortal<Cache<Graph>>(4096);
  return graphs.get(format("{} {}", device, problem.key()),
                    [&] { return std::make_shared<Graph>(device, problem); });
}

}  // namespace

std::string Problem::key() const {
  std::string key =
      format("{} {} {} {} {} {} {} {}", left, right, bottom_right, std::bit_cast<uint32_t>(scale),
             std::bit_cast<uint32_t>(dropout), deterministic, query_rows, key_rows);
  for (const Tensor& port : ports)
    key += port ? format(" {}{}{}", port.dtype, port.shape, port.strides) : " -";
  return key;
}

int64_t version() { return static_cast<int64_t>(api().cudnnGetVersion()); }

LibraryInfo info() { return api().library.info(); }

void check_support(int device, const Problem& problem) {
  const cuda::ContextGuard context(device);
  graph_of(device, problem)->check_support();
}

std::shared_ptr<const Graph> build(int device, const Problem& problem) {
  const cuda::ContextGuard context(device);
  const std::shared_ptr<Graph> graph = graph_of(device, problem);
  graph->compile();
  graph->check_support();
  return graph;
}

int64_t graphs_built() { return builds; }

void append(Program& program, const std::shared_ptr<const Graph>& graph, const Problem& problem) {
  Arguments<Pointers> args;
  for (int port = 0; port < kPorts; ++port) args.bind(args->ports[port], problem.ports[port]);
  args.bind(args->workspace, program.temporary(DType::kUInt8, {graph->workspace_bytes()}));
  program.call(args, [graph](const Pointers& pointers, Stream stream) { graph->run(pointers, stream); });
}

}  // namespace ng::ops::cudnn
