#pragma once

#include <utility>

namespace ng {

// Holds a static that must outlive exit handlers, because its destructor would call an unloaded CUDA library.
template <class Value, class... Arguments>
Value& immortal(Arguments&&... arguments) {
  return *new Value(std::forward<Arguments>(arguments)...);
}

}  // namespace ng
