#include "runtime/replayer.h"

#include <atomic>
#include <cstdlib>
#include <limits>
#include <mutex>
#include <string_view>

#include "runtime/cache.h"
#include "runtime/cuda/driver.h"
#include "runtime/immortal.h"

namespace ng {
namespace {

using cuda::check;
using cuda::driver;

// A capture costs a few plain runs, so this bounds what addresses that stop recurring can waste. The plain
// runs also let the libraries make their choices first.
constexpr int kRunsBeforeCapture = 4;
constexpr size_t kMostRecordings = 4096;

std::atomic<uint64_t> next_id = 0;

bool graphs_are_on() {
  static const bool kOn = [] {
    const char* setting = std::getenv("NARROWGAUGE_GRAPHS");
    return setting == nullptr || std::string_view(setting) != "0";
  }();
  return kOn;
}

// The caller's stream may be the legacy one, which cannot capture. Nothing ever runs on this one.
struct CaptureStream {
  std::mutex mutex;
  CUstream stream = nullptr;
};

std::shared_ptr<CaptureStream> capture_stream(int device) {
  static auto& streams = immortal<Cache<CaptureStream>>(std::numeric_limits<size_t>::max());
  return streams.get(std::to_string(device), [] {
    auto made = std::make_shared<CaptureStream>();
    check(driver().cuStreamCreate(&made->stream, CU_STREAM_NON_BLOCKING), "create a stream");
    return made;
  });
}

// Null if the program cannot be captured, in which case plain runs serve, and report any real fault.
CUgraphExec capture(const Program& program, std::span<void* const> slots) {
  const auto& api = driver();
  const std::shared_ptr<CaptureStream> capturing = capture_stream(program.target().device);
  const std::scoped_lock lock(capturing->mutex);
  // Relaxed, so that other threads may go on allocating.
  if (api.cuStreamBeginCapture(capturing->stream, CU_STREAM_CAPTURE_MODE_RELAXED) != CUDA_SUCCESS)
    return nullptr;
  bool whole = true;
  try {
    program.run(slots, capturing->stream);
  } catch (const std::exception&) {
    whole = false;
  }
  CUgraph graph = nullptr;
  if (api.cuStreamEndCapture(capturing->stream, &graph) != CUDA_SUCCESS) return nullptr;
  CUgraphExec executable = nullptr;
  if (whole && api.cuGraphInstantiateWithFlags(&executable, graph, 0) != CUDA_SUCCESS) executable = nullptr;
  api.cuGraphDestroy(graph);
  return executable;
}

// One program on one set of addresses.
class Recording {
 public:
  Recording() = default;
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  // The driver frees a graph that is in flight when it has finished.
  ~Recording() {
    if (graph_ != nullptr) driver().cuGraphExecDestroy(graph_);
  }

  bool run(const Program& program, std::span<void* const> slots, Stream stream) {
    const std::scoped_lock lock(mutex_);
    if (graph_ == nullptr) {
      program.run(slots, stream);
    } else {
      check(driver().cuGraphLaunch(graph_, static_cast<CUstream>(stream)), "launch a graph");
    }
    return ++runs_ == kRunsBeforeCapture;
  }

  bool record(const Program& program, std::span<void* const> slots) {
    const std::scoped_lock lock(mutex_);
    if (graph_ == nullptr) graph_ = capture(program, slots);
    return graph_ != nullptr;
  }

 private:
  std::mutex mutex_;
  int64_t runs_ = 0;
  CUgraphExec graph_ = nullptr;
};

bool is_capturing(Stream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return driver().cuStreamIsCapturing(static_cast<CUstream>(stream), &status) != CUDA_SUCCESS ||
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

std::shared_ptr<Recording> recording_of(uint64_t id, std::span<void* const> slots) {
  static auto& recordings = immortal<Cache<Recording>>(kMostRecordings);
  thread_local std::string key;
  key.assign(reinterpret_cast<const char*>(&id), sizeof(id));
  key.append(reinterpret_cast<const char*>(slots.data()), slots.size_bytes());
  return recordings.get(key, [] { return std::make_shared<Recording>(); });
}

}  // namespace

Replayer::Replayer() : id_(next_id++) {}

bool Replayer::run(const Program& program, std::span<void* const> slots, Stream stream) const {
  if (program.target().cuda && program.step_count() > 1 && graphs_are_on()) {
    const cuda::ContextGuard context(program.target().device);
    // A stream that is capturing takes the launches into the caller's own graph.
    if (!is_capturing(stream)) return recording_of(id_, slots)->run(program, slots, stream);
  }
  program.run(slots, stream);
  return false;
}

bool Replayer::record(const Program& program, std::span<void* const> slots) const {
  const cuda::ContextGuard context(program.target().device);
  return recording_of(id_, slots)->record(program, slots);
}

}  // namespace ng
