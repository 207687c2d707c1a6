// The C API's structs, as callers built against earlier and later headers pass them.
//
// A struct grows only at its end, and never has padding there: an old caller leaves padding undefined, and a
// new member would be read from it.
#pragma once

#include <cstddef>
#include <string_view>

#include "narrowgauge/narrowgauge.h"

namespace ng::c_api {

// Sizes in the version that introduced each struct, the least that a caller can pass. They never change.
constexpr size_t first_size(const ng_quantizer*) { return 40; }
constexpr size_t first_size(const ng_output*) { return 72; }
constexpr size_t first_size(const ng_operand*) { return 24; }
constexpr size_t first_size(const ng_scale_update_options*) { return 24; }
constexpr size_t first_size(const ng_gemm_options*) { return 32; }
constexpr size_t first_size(const ng_norm_options*) { return 16; }
constexpr size_t first_size(const ng_activation_options*) { return 24; }
constexpr size_t first_size(const ng_rope_options*) { return 32; }
constexpr size_t first_size(const ng_dropout_options*) { return 24; }
constexpr size_t first_size(const ng_attention_options*) { return 40; }
constexpr size_t first_size(const ng_cross_entropy_options*) { return 24; }

// Copies the caller's struct over the `size` zeroed bytes of `result`. Members beyond those must be zero.
void copy_struct(std::string_view op, std::string_view name, const void* given, size_t least, void* result,
                 size_t size);

}  // namespace ng::c_api
