"""The calls that BioNeMo's ESM-2 and Llama 3 recipes make, against the same layers in float64."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
import transformer_engine
from transformer_engine.pytorch.attention import InferenceParams
from transformer_engine.pytorch.attention.dot_product_attention.context_parallel import pad_thd_sequences_for_cp
from transformer_engine.pytorch.attention.inference import PagedKVCacheManager
from transformer_engine.pytorch.attention.rope import RotaryPositionEmbedding

from support.passes import record_passes

te, recipe = transformer_engine.pytorch, transformer_engine.common.recipe

HIDDEN, HEADS, SIZE = 64, 4, 16
LENGTHS = [7, 4]
FREQUENCIES = 500.0 ** -torch.linspace(0, 1, SIZE // 2)
MODELS = {
    "esm": {"self_attn_mask_type": "padding", "num_gqa_groups": HEADS, "seq_length": 8, "micro_batch_size": 2},
    "llama": {
        "self_attn_mask_type": "padding_causal",
        "num_gqa_groups": 2,
        "bias": False,
        "normalization": "RMSNorm",
        "activation": "swiglu",
    },
}


def build(model, layout, device, number=1):
    """On the meta device, and then filled from a checkpoint that has no `_extra_state`."""
    layer = te.TransformerLayer(
        hidden_size=HIDDEN,
        ffn_hidden_size=96,
        num_attention_heads=HEADS,
        hidden_dropout=0,
        attention_dropout=0,
        fuse_qkv_params=True,
        qkv_weight_interleaved=True,
        attn_input_format=layout,
        layer_number=number,
        window_size=(-1, -1),
        device="meta",
        **MODELS[model],
    )
    layer.to_empty(device=device)
    state = {key: 0.2 * torch.randn(value.shape) for key, value in layer.state_dict().items() if "extra" not in key}
    layer.load_state_dict(state)
    return layer


def angles(device):
    rope = RotaryPositionEmbedding(SIZE)
    rope.inv_freq = FREQUENCIES.to(device)
    return rope(max_seq_len=16)


def reference(model, layer, x):
    """One sequence, [tokens, hidden]."""
    state = {key: value.double().cpu() for key, value in layer.state_dict().items()}
    is_llama, groups, x = model == "llama", MODELS[model]["num_gqa_groups"], x.double().cpu()

    def norm(x, owner):
        weight, bias = state[f"{owner}.layer_norm_weight"], state.get(f"{owner}.layer_norm_bias")
        return F.rms_norm(x, [HIDDEN], weight, 1e-5) if is_llama else F.layer_norm(x, [HIDDEN], weight, bias)

    def linear(x, stem):
        return F.linear(x, state[f"{stem}weight"], state.get(f"{stem}bias"))

    def rotate(heads):
        turns = torch.outer(torch.arange(len(x)).double(), FREQUENCIES.double()).repeat(1, 2)
        first, second = heads.chunk(2, -1)
        return heads * turns.cos() + torch.cat([-second, first], -1) * turns.sin()

    qkv = linear(norm(x, "self_attention.layernorm_qkv"), "self_attention.layernorm_qkv.").view(
        len(x), groups, -1, SIZE
    )
    q, k, v = (part.flatten(1, 2).transpose(0, 1) for part in qkv.split([HEADS // groups, 1, 1], 2))
    context = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=is_llama, enable_gqa=True)
    x = x + linear(context.transpose(0, 1).flatten(1), "self_attention.proj.")
    wide = linear(norm(x, "layernorm_mlp"), "layernorm_mlp.fc1_")
    active = F.silu(wide[:, :96]) * wide[:, 96:] if is_llama else F.gelu(wide, approximate="tanh")
    return x + linear(active, "layernorm_mlp.fc2_")


def assert_matches(model, layer, sequences, results):
    for x, y in zip(sequences, results, strict=True):
        torch.testing.assert_close(y.double().cpu(), reference(model, layer, x), rtol=1e-4, atol=1e-4)


def padding_of(lengths, device):
    return (torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None])[:, None, None].to(device)


@pytest.mark.parametrize("model", MODELS)
def test_padded_batches(model, device):
    layer, x = build(model, "bshd", device), torch.randn(2, 7, HIDDEN, device=device)
    y = layer(x, attention_mask=padding_of(LENGTHS, device), rotary_pos_emb=angles(device), pad_between_seqs=None)
    assert_matches(model, layer, *([rows[:n] for rows, n in zip(each, LENGTHS, strict=True)] for each in (x, y)))


@pytest.mark.parametrize("model", MODELS)
def test_packed_batches_with_a_collators_padding(model, device):
    tokens, offsets = torch.arange(1, 12), torch.tensor([0, 7, 11], dtype=torch.int32)
    ids, labels, padded = pad_thd_sequences_for_cp(
        tokens, tokens, offsets, 4, padding_token_id=0, padding_label_id=-100
    )
    assert (ids.tolist(), labels[7], padded.tolist()) == ([*range(1, 8), 0, *range(8, 12)], -100, [0, 8, 12])
    layer, x = build(model, "thd", device), torch.randn(12, HIDDEN, device=device)
    offsets, padded = offsets.to(device), padded.to(device, torch.int32)
    y = layer(
        x,
        attention_mask=(ids == 0).view(1, 1, 1, -1).to(device),
        rotary_pos_emb=angles(device),
        cu_seqlens_q=offsets,
        cu_seqlens_kv=offsets,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        max_seqlen_q=padded.diff().max(),
        max_seqlen_kv=padded.diff().max(),
        pad_between_seqs=True,
    )
    assert_matches(model, layer, (x[:7], x[8:]), (y[:7], y[8:]))


class BeamCache(InferenceParams):
    def get_seq_length(self):
        return max(self.sequences.values(), default=0)

    def reorder_cache(self, beams):
        assert not isinstance(self.cache_manager, PagedKVCacheManager)
        for number, (keys, values) in self.cache_manager.cache.items():
            self.cache_manager.cache[number] = keys.index_select(0, beams), values.index_select(0, beams)


@torch.no_grad()
def test_generation_with_a_mask_and_reordered_beams(device):
    layer, x = build("llama", "bshd", device).eval(), torch.randn(2, 6, HIDDEN, device=device)
    cache = BeamCache(2, 16, 2, SIZE, torch.float32, qkv_format="bshd", max_ctx_len=16, device=device)
    cache.allocate_memory(1)
    shared = {"rotary_pos_emb": angles(device), "inference_params": cache}
    cache.pre_step(OrderedDict({0: 5, 1: 5}))
    prompt = layer(x[:, :5], attention_mask=padding_of([5, 5], device), **shared)
    cache.reorder_cache(torch.tensor([1, 0], device=device))
    cache.pre_step(OrderedDict({0: 1, 1: 1}))
    last = layer(x.flip(0)[:, 5:], attention_mask=padding_of([6, 6], device), **shared)
    assert cache.get_seq_length() == 6
    assert_matches("llama", layer, x, torch.cat([prompt, last.flip(0)], 1))


def test_each_layer_has_its_own_precision(device):
    recipes = [None, recipe.DelayedScaling(), recipe.Float8BlockScaling(), recipe.MXFP8BlockScaling()]
    layers = [build("llama", "bshd", device, number).bfloat16() for number in range(1, 5)]
    with te.quantized_model_init(enabled=True, recipe=recipes[1]), te.quantized_model_init(enabled=False):
        head = te.LayerNormLinear(HIDDEN, 33, params_dtype=torch.bfloat16, device=device)
    x = torch.randn(2, 7, HIDDEN, dtype=torch.bfloat16, device=device)
    with record_passes() as passes:
        with te.autocast(enabled=True, recipe=recipes[1]):
            for layer, own in zip(layers, recipes, strict=True):
                with te.autocast(enabled=own is not None, recipe=own):
                    x = layer(x, attention_mask=padding_of(LENGTHS, device))
            with te.autocast(enabled=False):
                logits = head(x)
        logits.float().square().mean().backward()
    assert passes.forward("TransformerLayer") == [None, "delayed", "block", "mxfp8"]
    assert passes.forward("LayerNormLinear") == [None]
    assert not isinstance(head.weight, te.QuantizedTensor)
    assert all(0 < parameter.grad.norm() < torch.inf for layer in layers for parameter in layer.parameters())
