// Hands the descriptions of attention to the layers.
#pragma once

#include "bindings/spec.h"
#include "layers/multi_head_attention.h"

namespace ng::bindings {

layers::DotProductAttentionOptions read_attention(const Spec& spec);
layers::MultiHeadAttentionOptions read_multi_head_attention(const Spec& spec);

}  // namespace ng::bindings
