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
template <class Struct>
inline constexpr size_t kFirstSize = 0;
template <>
inline constexpr size_t kFirstSize<ng_quantizer> = 64;
template <>
inline constexpr size_t kFirstSize<ng_output> = 88;
template <>
inline constexpr size_t kFirstSize<ng_operand> = 48;
template <>
inline constexpr size_t kFirstSize<ng_shard> = 48;
template <>
inline constexpr size_t kFirstSize<ng_scale_update_options> = 24;
template <>
inline constexpr size_t kFirstSize<ng_gemm_options> = 32;
template <>
inline constexpr size_t kFirstSize<ng_groups> = 40;
template <>
inline constexpr size_t kFirstSize<ng_per_group> = 24;
template <>
inline constexpr size_t kFirstSize<ng_grouped_operand> = 40;
template <>
inline constexpr size_t kFirstSize<ng_grouped_gemm_options> = 24;
template <>
inline constexpr size_t kFirstSize<ng_statistics_options> = 48;
template <>
inline constexpr size_t kFirstSize<ng_norm_options> = 16;
template <>
inline constexpr size_t kFirstSize<ng_activation_options> = 24;
template <>
inline constexpr size_t kFirstSize<ng_rope_options> = 64;
template <>
inline constexpr size_t kFirstSize<ng_qk_norm_tensors> = 40;
template <>
inline constexpr size_t kFirstSize<ng_qk_norm_options> = 40;
template <>
inline constexpr size_t kFirstSize<ng_softmax_options> = 32;
template <>
inline constexpr size_t kFirstSize<ng_router_options> = 40;
template <>
inline constexpr size_t kFirstSize<ng_dropout_options> = 48;
template <>
inline constexpr size_t kFirstSize<ng_extents> = 48;
template <>
inline constexpr size_t kFirstSize<ng_attention_options> = 152;
template <>
inline constexpr size_t kFirstSize<ng_fp8_heads> = 40;
template <>
inline constexpr size_t kFirstSize<ng_cross_entropy_options> = 24;
template <>
inline constexpr size_t kFirstSize<ng_tensor_list> = 32;
template <>
inline constexpr size_t kFirstSize<ng_weights> = 56;
template <>
inline constexpr size_t kFirstSize<ng_step_options> = 88;
template <>
inline constexpr size_t kFirstSize<ng_newton_schulz> = 48;
template <>
inline constexpr size_t kFirstSize<ng_projection> = 72;
template <>
inline constexpr size_t kFirstSize<ng_kv_cache_options> = 24;
template <>
inline constexpr size_t kFirstSize<ng_conv_tensors> = 40;
template <>
inline constexpr size_t kFirstSize<ng_conv_options> = 32;
template <>
inline constexpr size_t kFirstSize<ng_conv_update_options> = 40;
template <>
inline constexpr size_t kFirstSize<ng_b2b_tensors> = 48;
template <>
inline constexpr size_t kFirstSize<ng_modal_mixer_tensors> = 64;

// Copies the caller's struct over the `size` zeroed bytes of `result`. Members beyond those must be zero.
void copy_struct(std::string_view op, std::string_view name, const void* given, size_t least, void* result,
                 size_t size);

}  // namespace ng::c_api
