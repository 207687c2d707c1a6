// Exceptions end here, as a status and a message for ng_last_error().
#pragma once

#include "narrowgauge/core.h"

namespace ng::c_api {

// Call it from a handler.
ng_status report_current_exception(const char* op) noexcept;

template <class Body>
ng_status guarded(const char* op, Body body) noexcept {
  try {
    body();
    return NG_OK;
  } catch (...) {
    return report_current_exception(op);
  }
}

}  // namespace ng::c_api
