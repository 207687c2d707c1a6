// The processes that share a tensor. The framework carries their messages.
#pragma once

#include <memory>
#include <string>

#include "core/tensor.h"
#include "runtime/target.h"

namespace ng::ops {

enum class Collective : uint8_t { kAllGather, kReduceScatter, kSum, kMax, kBroadcast, kReduce };

// Two vectors, which are one and the same unless the collective gathers or scatters.
struct Message {
  Collective collective;
  bool asynchronous;
  int64_t root;  // Of kBroadcast and kReduce.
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
