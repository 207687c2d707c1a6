#include "bindings/xla_frame.h"

#include <cstring>
#include <functional>
#include <numeric>

#include "core/error.h"
#include "runtime/cuda/driver.h"

namespace ng::bindings {
namespace {

// That of JAX 0.10. XLA refuses a handler that is newer than itself, so newer headers must not raise it.
constexpr int kMinorVersion = 3;
static_assert(XLA_FFI_API_MAJOR == 0 && XLA_FFI_API_MINOR >= kMinorVersion);

std::string_view view_of(const XLA_FFI_ByteSpan& text) { return {text.ptr, text.len}; }

}  // namespace

XLA_FFI_Error* XlaFrame::serve(void (*handler)(const XlaFrame&)) const {
  if (auto* extension = frame_.extension_start;
      extension != nullptr && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, kMinorVersion};
    metadata.traits = 0;
    metadata.state_type_id = {0};
    return nullptr;
  }
  const auto report = [&](const std::exception& error, XLA_FFI_Error_Code code) {
    XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, error.what(), code};
    return api().XLA_FFI_Error_Create(&args);
  };
  try {
    handler(*this);
    return nullptr;
  } catch (const Error& error) {
    const bool callers = error.fault() == Fault::kInvalidArgument || error.fault() == Fault::kUnsupported;
    return report(error, callers ? XLA_FFI_Error_Code_INVALID_ARGUMENT : XLA_FFI_Error_Code_INTERNAL);
  } catch (const std::exception& error) {
    return report(error, XLA_FFI_Error_Code_INTERNAL);
  }
}

const XLA_FFI_Buffer& XlaFrame::operand(int64_t index) const {
  ensure(index < operand_count(), "a call has the operands that it names");
  return *static_cast<const XLA_FFI_Buffer*>(frame_.args.args[index]);
}

const XLA_FFI_Buffer& XlaFrame::result(int64_t index) const {
  ensure(index < result_count(), "a call has the results that it names");
  return *static_cast<const XLA_FFI_Buffer*>(frame_.rets.rets[index]);
}

std::vector<void*> XlaFrame::operands_in_place(bool on_device) const {
  std::vector<void*> addresses(operand_count());
  for (int64_t index = 0; index < operand_count(); ++index) addresses[index] = operand(index).data;
  for (auto aliases = integers("aliases"); aliases.size() >= 3; aliases = aliases.subspan(3)) {
    const XLA_FFI_Buffer& given = operand(aliases[0]);
    void* written = addresses[aliases[0]] = result(aliases[1]).data;
    const int64_t bytes =
        std::accumulate(given.dims, given.dims + given.rank, int64_t{aliases[2]}, std::multiplies<>());
    if (written == given.data || bytes == 0) continue;
    if (!on_device) {
      std::memcpy(written, given.data, bytes);
      continue;
    }
    const cuda::ContextGuard guard(device());
    cuda::check(cuda::driver().cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(written),
                                             reinterpret_cast<CUdeviceptr>(given.data), bytes,
                                             static_cast<CUstream>(stream())),
                "copy an operand to its result");
  }
  return addresses;
}

const void* XlaFrame::attribute(std::string_view name, XLA_FFI_AttrType type) const {
  const XLA_FFI_Attrs& all = frame_.attrs;
  for (int64_t i = 0; i < all.size; ++i) {
    if (view_of(*all.names[i]) == name && all.types[i] == type) return all.attrs[i];
  }
  fail(Fault::kRuntime, "A call lacks its {}. If another release exported this program, export it again.",
       name);
}

std::string_view XlaFrame::text(std::string_view name) const {
  return view_of(*static_cast<const XLA_FFI_ByteSpan*>(attribute(name, XLA_FFI_AttrType_STRING)));
}

std::span<const int32_t> XlaFrame::integers(std::string_view name) const {
  const auto& array = *static_cast<const XLA_FFI_Array*>(attribute(name, XLA_FFI_AttrType_ARRAY));
  ensure(array.dtype == XLA_FFI_DataType_S32, "a call's integers have 32 bits");
  return {static_cast<const int32_t*>(array.data), array.size};
}

void* XlaFrame::stream() const {
  XLA_FFI_Stream_Get_Args args{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, context()};
  check(api().XLA_FFI_Stream_Get(&args), "give its stream");
  return args.stream;
}

// XLA numbers only the devices that it was told to use, so the stream says which this is.
int XlaFrame::device() const {
  struct Contexts {
    const Library& library = cuda::driver().library;
    NG_IMPORT(cuStreamGetCtx);
    NG_IMPORT(cuCtxPushCurrent);
    NG_IMPORT(cuCtxPopCurrent);
    NG_IMPORT(cuCtxGetDevice);
  };
  static const Contexts contexts;
  CUcontext owner = nullptr;
  CUdevice ordinal = 0;
  cuda::check(contexts.cuStreamGetCtx(static_cast<CUstream>(stream()), &owner),
              "find the context of XLA's stream");
  cuda::check(contexts.cuCtxPushCurrent(owner), "bind a context");
  const CUresult found = contexts.cuCtxGetDevice(&ordinal);
  contexts.cuCtxPopCurrent(&owner);
  cuda::check(found, "find the device of XLA's stream");
  return ordinal;
}

void XlaFrame::check(XLA_FFI_Error* error, std::string_view action) const {
  if (error == nullptr) return;
  XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  api().XLA_FFI_Error_Destroy(&args);
  fail(Fault::kRuntime, "XLA failed to {}.", action);
}

}  // namespace ng::bindings
