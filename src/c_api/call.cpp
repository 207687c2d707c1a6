#include "c_api/call.h"

#include <algorithm>
#include <new>

#include "runtime/cuda/driver.h"
#include "runtime/dlpack.h"
#include "runtime/profiler.h"

namespace ng::c_api {
namespace {

// A program's workspace: from the heap, or from the device's memory pool in the order of the stream.
class Scratch {
 public:
  Scratch(const Target& target, int64_t bytes, ng_stream stream) : stream_(static_cast<CUstream>(stream)) {
    if (bytes == 0) return;
    if (!target.cuda) {
      host_ = ::operator new(bytes, kAlignment);
      return;
    }
    context_.emplace(target.device);
    const CUresult result = cuda::driver().cuMemAllocAsync(&device_, bytes, stream_);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
    cuda::check(result, "allocate scratch memory");
  }

  ~Scratch() {
    if (device_ != 0) cuda::driver().cuMemFreeAsync(device_, stream_);
    ::operator delete(host_, kAlignment);
  }

  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  void* data() const { return device_ == 0 ? host_ : std::bit_cast<void*>(device_); }

 private:
  static constexpr std::align_val_t kAlignment{Program::kArenaAlignment};

  std::optional<cuda::ContextGuard> context_;
  CUstream stream_;
  void* host_ = nullptr;
  CUdeviceptr device_ = 0;
};

}  // namespace

Program& Call::program() { return program_ ? *program_ : program_.emplace(Target::cpu()); }

Tensor Call::input(std::string_view name, const DLTensor* tensor) {
  require_pointer(name, tensor);
  return optional_input(name, tensor);
}

Tensor Call::output(std::string_view name, const DLTensor* tensor) {
  require_pointer(name, tensor);
  return optional_output(name, tensor);
}

Tensor Call::optional_input(std::string_view name, const DLTensor* tensor) {
  return declare(name, tensor, false);
}

Tensor Call::optional_output(std::string_view name, const DLTensor* tensor) {
  Tensor result = declare(name, tensor, true);
  Check(op_, name, result).writable();
  return result;
}

Tensor Call::declare(std::string_view name, const DLTensor* tensor, bool written) {
  if (tensor == nullptr) return {};
  if (!program_) program_.emplace(target_of(op_, name, *tensor));
  Tensor result = declare_argument(program(), op_, name, *tensor);
  slots_.push_back(address_of(*tensor));
  if (result.numel() > 0) {
    // Strided tensors may interleave, as the parts of packed QKV do, so only their first element counts.
    const auto begin = reinterpret_cast<uintptr_t>(slots_.back());
    const int64_t bytes = (result.is_contiguous() ? result.numel() : 1) * size_of(result.dtype);
    extents_.push_back({begin, begin + bytes, written, std::string(name)});
  }
  return result;
}

void Call::require_pointer(std::string_view name, const void* pointer) const {
  require(pointer != nullptr, "{}: {} is NULL, but it is not optional. Pass one.", op_, name);
}

bool Call::flag(std::string_view name, int64_t value) const {
  require(value == 0 || value == 1, "{}: {} is {}. Pass 0 or 1.", op_, name, value);
  return value == 1;
}

void Call::require_unused(int32_t reserved) const {
  require(reserved == 0, "{}: options.reserved is {}. Leave it zero.", op_, reserved);
}

int32_t Call::choice(std::string_view name, int32_t value, std::string_view prefix, int32_t last) const {
  require(value >= 0 && value <= last, "{}: {} is {}. Pass one of the {}* constants, from 0 to {}.", op_,
          name, value, prefix, last);
  return value;
}

void Call::check_overlaps() {
  std::ranges::stable_sort(extents_, {}, &Extent::begin);
  for (auto first = extents_.begin(); first != extents_.end(); ++first) {
    for (auto second = first + 1; second != extents_.end() && second->begin < first->end; ++second) {
      require(!first->written && !second->written,
              "{}: {} and {} share memory, and {} is written. Give it memory of its own.", op_, first->name,
              second->name, (second->written ? second : first)->name);
    }
  }
}

void Call::run(ng_stream stream) {
  if (slots_.empty()) return;
  Program& planned = program();
  require(planned.target().cuda || stream == nullptr,
          "{}: stream is {}, but the tensors are on the CPU. Pass NULL, or set their device.", op_, stream);
  check_overlaps();
  planned.finish();
  const Scratch workspace(planned.target(), planned.workspace_bytes(), stream);
  slots_.push_back(nullptr);  // Nothing is saved for a later program.
  slots_.push_back(workspace.data());
  const ProfileRange range(op_);
  planned.run(slots_, stream);
}

}  // namespace ng::c_api
