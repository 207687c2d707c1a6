"""Argument names, order and defaults are those of Transformer Engine 2.11, but `device` and `num_splits` are None.

`ep_group` is our own.
"""

import ast
import dataclasses
import inspect
import operator

import pytest

import narrowgauge.recipe
import narrowgauge.torch as ng
from narrowgauge.recipe import Format, MMParams

CONSTANTS = {"HYBRID": Format.HYBRID, "FAST": MMParams(False), "SPLIT": MMParams(True)}
SIGNATURES = {
    "Linear": """
        in_features, out_features, sequence_parallel=False, fuse_wgrad_accumulation=False, tp_group=None, tp_size=1,
        get_rng_state_tracker=None, rng_tracker_name=None, init_method=None, bias=True, return_bias=False,
        params_dtype=None, parallel_mode=None, parameters_split=None, device=None, ub_overlap_ag=False,
        ub_overlap_rs=False, ub_overlap_rs_dgrad=False, ub_bulk_dgrad=False, ub_bulk_wgrad=False, ub_name=None,
        delay_wgrad_compute=False, symmetric_ar_type=None, save_original_input=False, name=None
    """,
    "Linear.forward": "inp, is_first_microbatch=None, fp8_output=False, fp8_grad=False",
    "GroupedLinear": """
        num_gemms, in_features, out_features, sequence_parallel=False, fuse_wgrad_accumulation=False, tp_group=None,
        tp_size=1, get_rng_state_tracker=None, rng_tracker_name=None, init_method=None, bias=True, return_bias=False,
        params_dtype=None, parallel_mode=None, device=None, ub_overlap_rs=False, ub_overlap_ag=False, ub_name=None,
        delay_wgrad_compute=False, save_original_input=False, name=None, ep_group=None
    """,
    "GroupedLinear.forward": "inp, m_splits, is_first_microbatch=None",
    "Fp8Padding": "num_gemms, align_size=None",
    "Fp8Padding.forward": "inp, m_splits",
    "Fp8Unpadding": "num_gemms, align_size=None",
    "Fp8Unpadding.forward": "inp, m_splits",
    "LayerNormLinear": """
        in_features, out_features, eps=1e-5, sequence_parallel=False, fuse_wgrad_accumulation=False, tp_group=None,
        tp_size=1, get_rng_state_tracker=None, init_method=None, bias=True, normalization="LayerNorm",
        return_bias=False, params_dtype=None, parallel_mode=None, return_layernorm_output=False,
        return_layernorm_output_gathered=False, parameters_split=None, zero_centered_gamma=False, device=None,
        ub_overlap_ag=False, ub_overlap_rs=False, ub_overlap_rs_dgrad=False, ub_bulk_wgrad=False,
        ub_bulk_dgrad=False, ub_name=None, delay_wgrad_compute=False, symmetric_ar_type=None, name=None
    """,
    "LayerNormLinear.forward": "inp, is_first_microbatch=None, fp8_output=False, fp8_grad=False",
    "LayerNormMLP": """
        hidden_size, ffn_hidden_size, eps=1e-5, sequence_parallel=False, return_bias=False,
        get_rng_state_tracker=None, tp_group=None, tp_size=1, init_method=None, bias=True,
        normalization="LayerNorm", activation="gelu", activation_params=None, output_layer_init_method=None,
        fuse_wgrad_accumulation=False, params_dtype=None, return_layernorm_output=False,
        return_layernorm_output_gathered=False, seq_length=None, micro_batch_size=None, set_parallel_mode=False,
        zero_centered_gamma=False, device=None, ub_overlap_ag=False, name=None, ub_overlap_rs=False,
        ub_overlap_rs_dgrad=False, ub_bulk_dgrad=False, ub_bulk_wgrad=False, delay_wgrad_compute=False,
        symmetric_ar_type=None, checkpoint=False
    """,
    "LayerNormMLP.forward": "inp, is_first_microbatch=None",
    "DotProductAttention": """
        num_attention_heads, kv_channels, num_gqa_groups=None, attention_dropout=0.0, qkv_format="sbhd",
        attn_mask_type="causal", window_size=None, sequence_parallel=False, tp_size=1, get_rng_state_tracker=None,
        tp_group=None, layer_number=None, attention_type="self", cp_group=None, cp_global_ranks=None,
        cp_stream=None, cp_comm_type="p2p", softmax_scale=None, softmax_type="vanilla", return_max_logit=False
    """,
    "DotProductAttention.forward": """
        query_layer, key_layer, value_layer, attention_mask=None, qkv_format=None, cu_seqlens_q=None,
        cu_seqlens_kv=None, cu_seqlens_q_padded=None, cu_seqlens_kv_padded=None, max_seqlen_q=None,
        max_seqlen_kv=None, attn_mask_type=None, window_size=None, checkpoint_core_attention=False,
        core_attention_bias_type="no_bias", core_attention_bias=None, alibi_slopes=None, fast_zero_fill=True,
        inference_params=None, pad_between_seqs=None, fp8_output=False, num_splits=None
    """,
    "MultiheadAttention": """
        hidden_size, num_attention_heads, kv_channels=None, attention_dropout=0.1, layernorm_epsilon=1e-5,
        init_method=None, output_layer_init_method=None, layer_number=None, attn_mask_type="causal",
        window_size=None, tp_group=None, tp_size=1, num_gqa_groups=None, fuse_wgrad_accumulation=False,
        get_rng_state_tracker=None, sequence_parallel=False, params_dtype=None, return_bias=False,
        return_layernorm_output=False, input_layernorm=False, attention_type="self", set_parallel_mode=False,
        fuse_qkv_params=False, zero_centered_gamma=False, qkv_weight_interleaved=True, rotary_pos_interleaved=False,
        ub_overlap_ag=False, ub_overlap_rs=False, ub_overlap_rs_dgrad=False, ub_bulk_dgrad=False,
        ub_bulk_wgrad=False, bias=True, normalization="LayerNorm", device=None, qkv_format="sbhd", name=None,
        qk_norm_type=None, qk_norm_eps=1e-6, qk_norm_before_rope=False, seq_length=None, micro_batch_size=None,
        softmax_type="vanilla"
    """,
    "MultiheadAttention.forward": """
        hidden_states, attention_mask=None, encoder_output=None, attn_mask_type=None, window_size=None,
        is_first_microbatch=None, checkpoint_core_attention=False, inference_params=None, rotary_pos_emb=None,
        core_attention_bias_type="no_bias", core_attention_bias=None, alibi_slopes=None, cu_seqlens_q=None,
        cu_seqlens_kv=None, cu_seqlens_q_padded=None, cu_seqlens_kv_padded=None, max_seqlen_q=None,
        max_seqlen_kv=None, fast_zero_fill=True, pad_between_seqs=None
    """,
    "TransformerLayer": """
        hidden_size, ffn_hidden_size, num_attention_heads, num_gqa_groups=None, layernorm_epsilon=1e-5,
        hidden_dropout=0.1, attention_dropout=0.1, init_method=None, output_layer_init_method=None,
        layer_number=None, kv_channels=None, self_attn_mask_type="causal", window_size=None,
        enc_dec_attn_mask_type="no_mask", enc_dec_window_size=None, tp_group=None, tp_size=1, params_dtype=None,
        get_rng_state_tracker=None, fuse_wgrad_accumulation=False, seq_length=None, micro_batch_size=None,
        sequence_parallel=False, apply_residual_connection_post_layernorm=False, output_layernorm=False,
        parallel_attention_mlp=False, layer_type="encoder", drop_path_rate=0.0, set_parallel_mode=False,
        fuse_qkv_params=False, rotary_pos_interleaved=False, zero_centered_gamma=False, qkv_weight_interleaved=True,
        ub_tp_comm_overlap=False, ub_overlap_ag=True, ub_overlap_rs=True, ub_overlap_rs_dgrad=False,
        ub_bulk_dgrad=True, ub_bulk_wgrad=True, bias=True, activation="gelu", activation_params=None,
        normalization="LayerNorm", device=None, attn_input_format="sbhd", name=None, qk_norm_type=None,
        qk_norm_eps=1e-6, qk_norm_before_rope=False, softmax_type="vanilla", checkpoint_mlp=False
    """,
    "TransformerLayer.forward": """
        hidden_states, attention_mask=None, self_attn_mask_type=None, window_size=None, encoder_output=None,
        enc_dec_attn_mask=None, enc_dec_attn_mask_type=None, enc_dec_window_size=None, is_first_microbatch=None,
        checkpoint_core_attention=False, inference_params=None, rotary_pos_emb=None,
        core_attention_bias_type="no_bias", core_attention_bias=None, alibi_slopes=None, cu_seqlens_q=None,
        cu_seqlens_kv=None, cu_seqlens_q_padded=None, cu_seqlens_kv_padded=None, max_seqlen_q=None,
        max_seqlen_kv=None, fast_zero_fill=True, pad_between_seqs=None
    """,
    "InferenceParams": """
        max_batch_size, max_sequence_length, num_heads_kv, head_dim_k, dtype, head_dim_v=None, is_paged=False,
        total_num_pages=None, page_size=None, max_ctx_len=None, qkv_format="bshd", custom_cache_manager=None,
        device=None
    """,
    "make_graphed_callables": """
        modules, sample_args, num_warmup_iters=3, allow_unused_input=False, sample_kwargs=None, fp8_enabled=None,
        fp8_calibrating=None, fp8_recipe=None, fp8_group=None, fp8_weight_caching=None, enabled=None, calibrating=None,
        recipe=None, amax_reduction_group=None, cache_quantized_params=None, _order=None, _num_layers_per_chunk=None,
        pool=None, retain_graph_in_backward=False, _reuse_graph_input_output_buffers=False
    """,
    "autocast": "enabled=True, calibrating=False, recipe=None, amax_reduction_group=None, _graph=False",
    "parallel_cross_entropy": """
        inp, target, label_smoothing=0.0, reduce_loss=False, dist_process_group=None, ignore_idx=-100,
        is_cg_capturable=False
    """,
    "RotaryPositionEmbedding": """
        dim, rotary_percent=1.0, seq_len_interpolation_factor=None, pretrained_max_position_embeddings=None,
        rotary_base=10000.0, interleaved=False
    """,
    "apply_rotary_pos_emb": """
        t, freqs, tensor_format="sbhd", start_positions=None, interleaved=False, fused=False, cu_seqlens=None,
        cp_size=1, cp_rank=0
    """,
    "apply_fused_qkv_rotary_pos_emb": """
        qkv, q_freqs, k_freqs, qkv_split_arg_list, tensor_format="sbhd", start_positions=None, interleaved=False,
        cu_seqlens=None, cp_size=1, cp_rank=0
    """,
    "L2Normalization": "eps=1e-6",
    "RotaryPositionEmbedding.forward": "max_seq_len, offset=0",
    "LayerNorm": """
        normalized_shape=None, eps=1e-5, sequence_parallel=None, params_dtype=None, zero_centered_gamma=False,
        hidden_size=None, device=None, dtype=None, sm_margin=0
    """,
    "RMSNorm": """
        normalized_shape=None, eps=1e-5, sequence_parallel=None, params_dtype=None, zero_centered_gamma=False,
        hidden_size=None, device=None, dtype=None, sm_margin=0
    """,
    "is_fp8_available": "return_reason=False",
    "moe_permute": 'inp, routing_map, num_out_tokens=-1, max_token_num=-1, map_type="mask"',
    "moe_permute_with_probs": "inp, probs, routing_map, num_out_tokens=-1",
    "moe_unpermute": 'inp, row_id_map, merging_probs=None, restore_shape=None, map_type="mask", probs=None',
    "moe_sort_chunks_by_index": "inp, split_sizes, sorted_index",
    "moe_sort_chunks_by_index_with_probs": "inp, probs, split_sizes, sorted_index",
    "router.fused_topk_with_score_function": """
        logits, topk, use_pre_softmax, num_groups, group_topk, scaling_factor, score_function, expert_bias
    """,
    "router.fused_compute_score_for_moe_aux_loss": "logits, topk, score_function",
    "router.fused_moe_aux_loss": "probs, tokens_per_expert, total_num_tokens, num_experts, topk, coeff",
    "is_mxfp8_available": "return_reason=False",
    "is_fp8_block_scaling_available": "return_reason=False",
    "is_nvfp4_available": "return_reason=False",
    "recipe.DelayedScaling": """
        margin=0, fp8_format=HYBRID, amax_history_len=1024, amax_compute_algo="max",
        scaling_factor_compute_algo=None, reduce_amax=True, fp8_dpa=False, fp8_mha=False
    """,
    "recipe.Float8CurrentScaling": """
        use_power_2_scales=False, fp8_format=HYBRID, fp8_gemm_fprop=FAST, fp8_gemm_dgrad=SPLIT,
        fp8_gemm_wgrad=SPLIT, fp8_dpa=False, fp8_mha=False, fp8_quant_fwd_inp=None, fp8_quant_fwd_weight=None,
        fp8_quant_bwd_grad=None
    """,
    "ops.Linear": """
        in_features, out_features, bias=True, device=None, dtype=None, tensor_parallel_mode=None,
        tensor_parallel_group=None, sequence_parallel=False, rng_state_tracker_function=None,
        accumulate_into_main_grad=False
    """,
    "ops.ClampedSwiGLU": "limit=7.0, alpha=1.702, cache_quantized_input=False",
    "ops.Quantize": "forward=True, backward=False",
    "recipe.MMParams": "use_split_accumulator=True",
    "recipe.QParams": """
        power_2_scale=False, amax_epsilon=0, random_hadamard_transform=False, stochastic_rounding=False,
        fp4_2d_quantization=False
    """,
}


def parse(text):
    for argument in text.split(","):
        name, _, default = argument.strip().partition("=")
        if not default:
            yield name, inspect.Parameter.empty
        else:
            yield name, CONSTANTS[default] if default in CONSTANTS else ast.literal_eval(default)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    owner = operator.attrgetter(name)(ng)
    defaults = {p.name: p.default for p in inspect.signature(owner).parameters.values() if p.name != "self"}
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    defaults |= {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
    assert list(defaults.items()) == list(parse(SIGNATURES[name]))


def test_recipes_have_one_module_under_two_names():
    from narrowgauge.torch.recipe import DelayedScaling

    assert ng.recipe is narrowgauge.recipe
    assert DelayedScaling is narrowgauge.recipe.DelayedScaling


def test_formats_hold_their_largest_values():
    largest = {member.name: (member.value.max_fwd, member.value.max_bwd) for member in Format}
    assert largest == {"E2M1": (6, 6), "E4M3": (448, 448), "E5M2": (57344, 57344), "HYBRID": (448, 57344)}
