// The lists in which Python and XLA are told of a planned pass.
#pragma once

#include "bindings/spec.h"

namespace ng::bindings {

using List = ffi::Array<ffi::Any>;

template <class Values>
List list_of(const Values& values) {
  return {values.begin(), values.end()};
}

inline List list_of_gradients(const layers::Pass& pass) {
  List gradients;
  for (const auto& [argument, output, first_row, rows] : pass.gradients)
    gradients.push_back(List{argument, output, first_row, rows});
  return gradients;
}

}  // namespace ng::bindings
