#include <array>
#include <cstdio>
#include <new>

#include "c_api/status.h"
#include "core/error.h"
#include "runtime/target.h"

namespace ng::c_api {
namespace {

// Of fixed size, so that reporting a failure cannot fail.
thread_local std::array<char, 4096> last_error{};

ng_status status_of(Fault fault) {
  switch (fault) {
    case Fault::kInvalidArgument:
      return NG_INVALID_ARGUMENT;
    case Fault::kUnsupported:
      return NG_UNSUPPORTED;
    case Fault::kMissingLibrary:
      return NG_MISSING_LIBRARY;
    default:
      return NG_RUNTIME_ERROR;
  }
}

// Names the op, unless the message does.
ng_status report(ng_status status, const char* op, const char* message) {
  const bool named = std::string_view(message).starts_with(op);
  std::snprintf(last_error.data(), last_error.size(), "%s%s%s", named ? "" : op, named ? "" : ": ", message);
  return status;
}

}  // namespace

ng_status report_current_exception(const char* op) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(status_of(error.fault()), op, error.what());
  } catch (const std::bad_alloc&) {
    return report(NG_OUT_OF_MEMORY, op,
                  "there is no room for scratch memory. Free some, or split the input.");
  } catch (const std::exception& error) {
    return report(NG_RUNTIME_ERROR, op, error.what());
  } catch (...) {
    return report(NG_RUNTIME_ERROR, op, "an exception of unknown type was thrown.");
  }
}

}  // namespace ng::c_api

int32_t ng_version() { return NG_VERSION; }

const char* ng_last_error() { return ng::c_api::last_error.data(); }

ng_status ng_limit_device(int32_t compute_capability, int64_t shared_memory) {
  return ng::c_api::guarded(__func__, [&] { ng::set_device_limits({compute_capability, shared_memory}); });
}
