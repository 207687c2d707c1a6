// The processes that share a tensor. The framework carries their messages.
#pragma once

#include <memory>
#include <string>

#include "core/tensor.h"
#include "runtime/target.h"

namespace ng::ops {

enum class Collective : uint8_t {
  kAllGather,
  kReduceScatter,
  kSum,
  kMax,
  kBroadcast,
  kReduce,
  kAllToAll,  // Part i of what a rank gives goes to rank i, and part i of its result comes from there.
  kSendReceive
};

// Two vectors, which are one and the same unless the collective gathers, scatters or exchanges.
struct Message {
  Collective collective;
  bool asynchronous;
  int64_t root;    // Of kBroadcast and kReduce. For kSendReceive, where `given` goes,
  int64_t source;  // and where `result` comes from. Either vector may then be empty.
  DType dtype;
  void* given;
  int64_t given_count;
  void* result;
  int64_t result_count;
};

// On a GPU, its calls order their work with that of the program's stream.
class Carrier {
 public:
  virtual ~Carrier() = default;

  virtual void start(const Target& target, const Message& message) const = 0;
  // For an asynchronous message that was started.
  virtual void wait(const Message& message) const = 0;
  // May throw, on every rank, if their tensors of this name differ in shape.
  virtual void compare(const Target& target, const std::string& op, const std::string& name,
                       const Dims& shape) const = 0;
};

// Without a carrier, it is one process alone.
struct Ranks {
  int64_t size = 1;
  int64_t rank = 0;
  std::shared_ptr<const Carrier> carrier;
  bool sums_products = true;  // Otherwise each rank returns its terms, and the framework sums them.

  explicit operator bool() const { return carrier != nullptr; }
};

}  // namespace ng::ops
