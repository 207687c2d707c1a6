// One call that XLA makes to a handler.
//
// XLA's C interface is used alone: it is all that handlers without a fixed signature need.
#pragma once

#include <xla/ffi/api/c_api.h>

#include <span>
#include <string_view>
#include <vector>

namespace ng::bindings {

class XlaFrame {
 public:
  explicit XlaFrame(const XLA_FFI_CallFrame& frame) : frame_(frame) {}

  // Answers XLA's question about the handler, or else calls it, and turns what it throws into XLA's error.
  XLA_FFI_Error* serve(void (*handler)(const XlaFrame&)) const;

  // Before it executes, XLA initializes every call on every GPU. Loading kernels then, which waits for the
  // device, cannot meet a collective that waits for this thread.
  bool executes() const { return frame_.stage == XLA_FFI_ExecutionStage_EXECUTE; }

  int64_t operand_count() const { return frame_.args.size; }
  int64_t result_count() const { return frame_.rets.size; }
  const XLA_FFI_Buffer& operand(int64_t index) const;
  const XLA_FFI_Buffer& result(int64_t index) const;
  // Where each operand is to be read and written. For one that a result aliases, that is the result, and it
  // is copied there if they lie apart: on a GPU, JAX 0.11.2 drops the aliases of a call whose operands or
  // results are slices of a loop's arrays. The attribute "aliases" has the operand, the result and the bytes
  // of an element of each.
  std::vector<void*> operands_in_place(bool on_device) const;
  // The attributes of these names.
  std::string_view text(std::string_view name) const;
  std::span<const int32_t> integers(std::string_view name) const;

  void* stream() const;
  // The CUDA ordinal.
  int device() const;

  const XLA_FFI_Api& api() const { return *frame_.api; }
  XLA_FFI_ExecutionContext* context() const { return frame_.ctx; }
  // Throws unless `error` is null. `action` completes "failed to".
  void check(XLA_FFI_Error* error, std::string_view action) const;

 private:
  const void* attribute(std::string_view name, XLA_FFI_AttrType type) const;

  const XLA_FFI_CallFrame& frame_;
};

}  // namespace ng::bindings
