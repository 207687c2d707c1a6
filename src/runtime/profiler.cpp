#include "runtime/profiler.h"

#include <nvtx3/nvToolsExt.h>

#include <utility>

namespace ng {
namespace {

// Null without a profiler.
nvtxDomainHandle_t domain() {
  static auto* const kDomain = nvtxDomainCreateA("narrowgauge");
  return kDomain;
}

thread_local int depth = 0;

void push(const char* name) {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  nvtxDomainRangePushEx(domain(), &attributes);
  ++depth;
}

void pop() {
  nvtxDomainRangePop(domain());
  --depth;
}

}  // namespace

ProfileRange::ProfileRange(const char* name) {
  if (domain() == nullptr) return;
  outer_depth_ = depth;
  push(name);
}

ProfileRange::~ProfileRange() {
  while (outer_depth_ >= 0 && depth > outer_depth_) pop();
}

ProfileStage::ProfileStage(Program& program, std::string name) : program_(program) {
  if (domain() != nullptr) program.add({}, [name = std::move(name)](void**, Stream) { push(name.c_str()); });
}

ProfileStage::~ProfileStage() {
  if (domain() != nullptr) program_.add({}, [](void**, Stream) { pop(); });
}

}  // namespace ng
