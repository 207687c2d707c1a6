// Turns the library's errors into Python's.
#pragma once

#include <tvm/ffi/error.h>

#include <new>

#include "core/error.h"

namespace ng::bindings {

template <class Function>
auto translating_errors(Function function) {
  try {
    return function();
  } catch (const Error& error) {
    if (error.fault() == Fault::kInvalidArgument) throw tvm::ffi::Error("ValueError", error.what(), "");
    throw tvm::ffi::Error(error.fault() == Fault::kUnsupported ? "NotImplementedError" : "RuntimeError",
                          error.what(), "");
  } catch (const std::bad_alloc&) {
    throw tvm::ffi::Error("MemoryError", "narrowgauge ran out of host memory.", "");
  }
}

}  // namespace ng::bindings
