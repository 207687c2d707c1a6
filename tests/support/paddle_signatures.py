"""Argument names, order and defaults of Transformer Engine 1.13. Ours come after, by keyword only."""

import inspect

ATTRIBUTES = "weight_attr=None, bias_attr=None"
SHARDING = "sequence_parallel=False, tp_group=None"
BACKEND = "backend='transformer_engine'"
SCORES = "core_attention_bias_type='no_bias', core_attention_bias=None, set_zero=True"
TAIL = f"rotary_pos_emb=None, {SCORES}, recompute_core_attention=False, is_first_microbatch=None"
SIGNATURES = {
    "fp8_autocast": "enabled=False, calibrating=False, fp8_recipe=None, fp8_group=None",
    "Linear": f"""in_features, out_features, {ATTRIBUTES}, parallel_mode=None, {SHARDING},
        fuse_wgrad_accumulation=False, gather_output=False, {BACKEND}""",
    "LayerNorm": f"hidden_size, eps=1e-05, {ATTRIBUTES}, zero_centered_gamma=False, sequence_parallel=False, {BACKEND}",
    "RMSNorm": f"""hidden_size, eps=1e-05, weight_attr=None, zero_centered_gamma=False, sequence_parallel=False,
        {BACKEND}""",
    "LayerNormLinear": f"""in_features, out_features, eps=1e-05, {ATTRIBUTES}, normalization='LayerNorm',
        return_layernorm_output=False, zero_centered_gamma=False, parallel_mode=None, {SHARDING},
        fuse_wgrad_accumulation=False, {BACKEND}""",
    "LayerNormMLP": f"""hidden_size, ffn_hidden_size, eps=1e-05, {ATTRIBUTES}, normalization='LayerNorm',
        activation='gelu', return_layernorm_output=False, zero_centered_gamma=False, set_parallel_mode=False,
        {SHARDING}, fuse_wgrad_accumulation=False, {BACKEND}""",
    "RotaryPositionEmbedding": "dim, max_position_embeddings",
    "DotProductAttention": f"""num_attention_heads, kv_channels, num_gqa_groups=None, attention_dropout=0.1,
        attn_mask_type='causal', attention_type='self', tp_size=1, {BACKEND}""",
    "DotProductAttention.forward": f"self, query_layer, key_layer, value_layer, attention_mask=None, {SCORES}",
    "MultiHeadAttention": f"""hidden_size, num_attention_heads, attention_dropout=0.1, layernorm_epsilon=1e-05,
        {ATTRIBUTES}, max_sequence_length=None, attn_mask_type='causal', params_dtype=None,
        return_layernorm_output=False, input_layernorm=False, attention_type='self', normalization='LayerNorm',
        zero_centered_gamma=False, set_parallel_mode=False, {SHARDING}, num_gqa_groups=None,
        fuse_wgrad_accumulation=False, rng_state_name='local_seed', {BACKEND}""",
    "MultiHeadAttention.forward": f"self, hidden_states, attention_mask=None, encoder_output=None, {TAIL}",
    "TransformerLayer": f"""hidden_size, ffn_hidden_size, num_attention_heads, num_gqa_groups=None,
        layernorm_epsilon=1e-05, hidden_dropout=0.1, attention_dropout=0.1, {ATTRIBUTES}, max_sequence_length=None,
        self_attn_mask_type='causal', params_dtype=None, apply_residual_connection_post_layernorm=False,
        output_layernorm=False, layer_type='encoder', normalization='LayerNorm', zero_centered_gamma=False,
        activation='gelu', set_parallel_mode=False, {SHARDING}, fuse_wgrad_accumulation=False,
        attention_dropout_rng_state_name='local_seed', hidden_dropout_rng_state_name='global_seed', {BACKEND}""",
    "TransformerLayer.forward": f"""self, hidden_states, attention_mask=None, encoder_output=None,
        enc_dec_attn_mask=None, {TAIL}""",
}


def assert_signature(function, name):
    parameters = inspect.signature(function).parameters.values()
    found = [str(each.replace(annotation=each.empty)) for each in parameters if each.kind != each.KEYWORD_ONLY]
    assert found == [argument.strip() for argument in SIGNATURES[name].split(",")]
