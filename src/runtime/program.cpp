#include "runtime/program.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <utility>

#include "runtime/cuda/driver.h"
#include "runtime/cuda/kernel.h"

namespace ng {
namespace {

constexpr size_t kMostParameters = 4;
constexpr size_t kMostParameterBytes = 32764;  // CUDA's limit.

size_t padded_size(const ArgumentBytes& argument) {
  return static_cast<size_t>(round_up(std::ssize(argument.bytes), kVectorBytes));
}

}  // namespace

Program Program::after(const Program& earlier) {
  Program program(earlier.target_);
  program.given_slots_ = static_cast<int>(earlier.kept_slots_.size());
  for (const Buffer& buffer : earlier.buffers_) {
    const auto slot = std::ranges::find(earlier.kept_slots_, buffer.slot) - earlier.kept_slots_.begin();
    program.buffers_.push_back({buffer.kept ? Home::kGiven : Home::kGone, buffer.bytes,
                                buffer.kept ? static_cast<int>(slot) : -1, buffer.offset});
  }
  return program;
}

Tensor Program::argument(DType dtype, const Dims& shape, const Dims& strides, int64_t alignment) {
  buffers_.push_back({.home = Home::kGiven, .slot = given_slots_++});
  return {static_cast<int>(buffers_.size()) - 1, 0, alignment, dtype, shape, strides};
}

Tensor Program::allocate(Home home, DType dtype, const Dims& shape) {
  buffers_.push_back({home, shape.product() * size_of(dtype)});
  return {static_cast<int>(buffers_.size()) - 1, 0, kVectorBytes, dtype, shape, contiguous_strides(shape)};
}

Tensor Program::temporary(DType dtype, const Dims& shape) { return allocate(Home::kTemporary, dtype, shape); }
Tensor Program::zeros(DType dtype, const Dims& shape) { return allocate(Home::kZeros, dtype, shape); }

int Program::publish(const Tensor& tensor) {
  Buffer& buffer = buffers_.at(tensor.buffer);
  const bool is_whole = !tensor.may_overlap() && tensor.numel() * size_of(tensor.dtype) == buffer.bytes;
  const bool repeats = tensor.strides == Dims(tensor.rank(), 0) && size_of(tensor.dtype) == buffer.bytes;
  ensure(buffer.home == Home::kTemporary && tensor.offset == 0 && (is_whole || repeats),
         "an output is a whole temporary, or repeats the one element of it");
  buffer.home = Home::kOutput;
  outputs_.push_back(tensor);
  return static_cast<int>(outputs_.size()) - 1;
}

void Program::keep(const Tensor& tensor) {
  if (!tensor) return;
  Buffer& buffer = buffers_.at(tensor.buffer);
  ensure(buffer.home != Home::kGone && buffer.home != Home::kZeros, "a kept tensor can outlive its program");
  buffer.kept = true;
}

Program::Body Program::body_of(const Launch& launch) {
  ensure(launch.blocks <= std::numeric_limits<int>::max(), "a grid has fewer than 2^31 blocks");
  ensure(launch.shared_memory <= target_.shared_memory, "a kernel fits the device's shared memory");
  auto kernel = cuda::Kernel::get(launch.file, launch.kernel, target_);
  if (std::ranges::find(kernels_, kernel) == kernels_.end()) kernels_.push_back(kernel);
  const cuda::Geometry geometry{static_cast<unsigned>(launch.blocks), static_cast<unsigned>(launch.threads),
                                static_cast<unsigned>(launch.shared_memory),
                                launch.early && target_.capability >= 90};
  return [kernel = std::move(kernel), geometry](void** pointers, Stream stream) {
    kernel->launch(geometry, pointers, stream);
  };
}

void Program::launch(const Launch& launch, std::vector<ArgumentBytes> arguments) {
  if (launch.blocks > 0) add(std::move(arguments), body_of(launch));
}

void Program::add(std::vector<ArgumentBytes> arguments, Body body) {
  const int step = static_cast<int>(steps_.size());
  size_t bytes = 0;
  for (const ArgumentBytes& argument : arguments) {
    bytes += padded_size(argument);
    for (const ArgumentBytes::Binding& binding : argument.bindings) {
      Buffer& buffer = buffers_.at(binding.buffer);
      ensure(buffer.home != Home::kGone, "a tensor of an earlier program was kept");
      if (buffer.first_step < 0) buffer.first_step = step;
      buffer.last_step = step;
    }
  }
  ensure(arguments.size() <= kMostParameters && bytes <= kMostParameterBytes,
         "a step's parameters fit a launch");
  steps_.push_back({std::move(arguments), std::move(body)});
}

void Program::overlap_last_steps() {
  const int last = static_cast<int>(steps_.size()) - 1;
  ensure(last > 0, "there are two steps to overlap");
  for (Buffer& buffer : buffers_) {
    if (buffer.last_step == last - 1) buffer.last_step = last;
  }
}

void Program::finish() {
  place_buffers();
  if (target_.cuda && zero_bytes_ > 0) plan_clearing();
  cuda::Kernel::prepare(kernels_);
}

void Program::plan_clearing() {
  constexpr int kThreads = 256;
  const int64_t vectors = zero_bytes_ / kVectorBytes;
  const Launch launch{
      "runtime/cuda/zero.cu", "ng::clear_vectors", ceil_div(vectors, kThreads), kThreads, 0, true};
  clear_ = [body = body_of(launch), vectors](void** workspace, Stream stream) {
    int64_t count = vectors;
    std::array<void*, 2> arguments{static_cast<void*>(workspace), &count};
    body(arguments.data(), stream);
  };
}

void Program::place_buffers() {
  const int saved_slot = slot_count() - 2;
  const int workspace_slot = slot_count() - 1;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    buffers_[outputs_[i].buffer].slot = given_slots_ + static_cast<int>(i);
  }
  std::vector<Buffer*> transient;
  for (Buffer& buffer : buffers_) {
    buffer.bytes = round_up(buffer.bytes, kArenaAlignment);
    if (buffer.home == Home::kZeros) {
      buffer.slot = workspace_slot;
      buffer.offset = std::exchange(zero_bytes_, zero_bytes_ + buffer.bytes);
    } else if (buffer.home == Home::kTemporary && buffer.kept) {
      buffer.slot = saved_slot;
      buffer.offset = std::exchange(saved_bytes_, saved_bytes_ + buffer.bytes);
    } else if (buffer.home == Home::kTemporary && buffer.first_step >= 0) {
      buffer.slot = workspace_slot;
      transient.push_back(&buffer);
    }
    if (buffer.kept && std::ranges::find(kept_slots_, buffer.slot) == kept_slots_.end()) {
      kept_slots_.push_back(buffer.slot);
    }
  }
  place_in_workspace(std::move(transient));
}

// Largest first, each buffer takes the lowest gap among those whose lifetimes meet its own.
void Program::place_in_workspace(std::vector<Buffer*> buffers) {
  std::ranges::stable_sort(buffers, std::greater<>(), &Buffer::bytes);
  workspace_bytes_ = zero_bytes_;
  std::vector<const Buffer*> placed;  // By offset.
  for (Buffer* buffer : buffers) {
    buffer->offset = zero_bytes_;
    for (const Buffer* other : placed) {
      if (other->last_step < buffer->first_step || buffer->last_step < other->first_step) continue;
      if (buffer->offset + buffer->bytes <= other->offset) break;
      buffer->offset = std::max(buffer->offset, other->offset + other->bytes);
    }
    placed.insert(std::ranges::upper_bound(placed, buffer->offset, {}, &Buffer::offset), buffer);
    workspace_bytes_ = std::max(workspace_bytes_, buffer->offset + buffer->bytes);
  }
}

void Program::run(std::span<void* const> slots, Stream stream) const {
  ensure(std::ssize(slots) == slot_count(), "a program gets one pointer for each slot");
  if (!target_.cuda) {
    if (zero_bytes_ > 0) std::memset(slots.back(), 0, zero_bytes_);
    return run_steps(slots, stream);
  }
  const cuda::ContextGuard context(target_.device);
  if (void* workspace = slots.back(); clear_) clear_(&workspace, stream);
  run_steps(slots, stream);
}

void Program::run_steps(std::span<void* const> slots, Stream stream) const {
  alignas(kVectorBytes) std::array<std::byte, kMostParameterBytes> storage;
  std::array<void*, kMostParameters> pointers{};
  for (const Step& step : steps_) {
    std::byte* next = storage.data();
    for (size_t i = 0; i < step.arguments.size(); ++i) {
      const ArgumentBytes& argument = step.arguments[i];
      std::memcpy(next, argument.bytes.data(), argument.bytes.size());
      for (const ArgumentBytes::Binding& binding : argument.bindings) {
        const Buffer& buffer = buffers_[binding.buffer];
        const uintptr_t address =
            reinterpret_cast<uintptr_t>(slots[buffer.slot]) + buffer.offset + binding.offset;
        std::memcpy(next + binding.field, &address, sizeof(address));
      }
      pointers[i] = next;
      next += padded_size(argument);
    }
    step.body(pointers.data(), stream);
  }
}

}  // namespace ng
