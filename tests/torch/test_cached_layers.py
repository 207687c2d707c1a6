"""Layers that decode step by step give what one full pass does."""

import copy
import math

import pytest
import torch

import narrowgauge.torch as ng
from narrowgauge import _native
from narrowgauge.torch.attention.inference import KVCacheManager, NonPagedKVCacheManager, PagedKVCacheManager
from support.decoding import (
    BATCH,
    CAPACITY,
    SCRIPT,
    all_layouts,
    batched,
    both_caches,
    check_decoding,
    make_cache,
    unbatched,
)

HEADS, GROUPS, SIZE, HIDDEN = 4, 2, 16, 64


class Stack(torch.nn.ModuleList):
    """Two layers with RoPE, for exactly as many positions as the cache has."""

    def __init__(self, layout, **options):
        shared = {"num_gqa_groups": GROUPS, "attn_input_format": layout, "device": "cpu", **options}
        super().__init__(ng.TransformerLayer(HIDDEN, 96, HEADS, layer_number=n, **shared) for n in (1, 2))
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1) / 2, std=0.12)
        self.layout = layout
        self.register_buffer("angles", ng.RotaryPositionEmbedding(SIZE, rotary_base=30).cpu()(CAPACITY))
        self.eval()

    def forward(self, x, **options):
        for layer in self:
            x = layer(x, rotary_pos_emb=self.angles, **options)
        return x

    def full_pass(self, x, **options):
        if self.layout == "thd":
            options["cu_seqlens_q"] = torch.tensor([0, len(x)], dtype=torch.int32)
        return unbatched(self(batched([x], self.layout), **options), self.layout, [len(x)])[0]

    def check(self, cache, hooked=False, **options):
        twin = copy.deepcopy(self).to(cache.device)
        for layer in twin if hooked else ():
            layer.self_attention.core_attention.register_forward_hook(lambda *_: None)
        check_decoding(cache, self.layout, HIDDEN, lambda x: twin(x, inference_params=cache), self.full_pass, **options)


@both_caches
@all_layouts
@pytest.mark.parametrize("hooked", [False, True], ids=["fused", "hooked"])
def test_layers_decode_as_one_full_pass(device, paged, layout, hooked):
    Stack(layout).check(make_cache(device, paged), hooked, tolerance=1e-4, spare=int(hooked))


@pytest.mark.parametrize(
    "options",
    [
        {"fuse_qkv_params": True, "rotary_pos_interleaved": True, "window_size": (5, 0), "softmax_type": "learnable"},
        {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True, "parallel_attention_mlp": True},
    ],
    ids=["window and sinks", "qk norm"],
)
def test_options_of_layers(device, options):
    Stack("sbhd", **options).check(make_cache(device, paged=True), tolerance=1e-4, spare=1)


@pytest.mark.parametrize("layout", ["bshd", "thd"])
@pytest.mark.parametrize("hooked", [False, True], ids=["fused", "hooked"])
def test_a_decoder_caches_its_self_attention(device, layout, hooked):
    stack, memory, cache = Stack(layout, layer_type="decoder"), torch.randn(6, HIDDEN), make_cache(device, paged=True)
    twin = copy.deepcopy(stack).to(device)
    for layer in twin if hooked else ():
        layer.inter_attention.core_attention.register_forward_hook(lambda *_: None)

    def context(count, where):
        offsets = {"cu_seqlens_kv": 6 * torch.arange(count + 1, dtype=torch.int32)} if layout == "thd" else {}
        return {"encoder_output": batched([memory] * count, layout).to(where), **offsets}

    def step(x):
        count = len(cache.sequences)
        offsets = {"cu_seqlens_q": cache.cu_seqlens_q[: count + 1]} if layout == "thd" else {}
        return twin(x, inference_params=cache, **context(count, device), **offsets)

    check_decoding(cache, layout, HIDDEN, step, lambda x: stack.full_pass(x, **context(1, "cpu")), tolerance=1e-4)


class Lists(KVCacheManager):
    """Keeps each sequence in a tensor of its own, and pads them anew for every pass."""

    def __init__(self, max_batch_size, max_seqlen, num_heads, head_dim_k, head_dim_v, dtype):
        super().__init__()

    def allocate_memory(self, layer_number):
        self.cache[layer_number] = {}

    def rollback(self, rejected):
        self.sequences.update({key: self.sequences[key] - count for key, count in rejected.items()})
        return self.sequences

    def step(self, layer_number, new_k, new_v, cu_new_seqlens, cu_cached_seqlens, qkv_format):
        kept = self.cache[layer_number]
        rows = unbatched(torch.stack([new_k, new_v], -1), qkv_format, cu_new_seqlens.diff().tolist())
        for (key, length), new in zip(self.sequences.items(), rows, strict=False):
            kept[key] = torch.cat([kept.get(key, new)[: length - len(new)], new])
        return batched([kept[key] for key in self.sequences], "bshd").unbind(-1)


class Counting(PagedKVCacheManager):
    steps = 0

    def step(self, *arguments):
        self.steps += 1
        return super().step(*arguments)


def test_custom_managers(device):
    Stack("sbhd").check(make_cache(device, False, custom_cache_manager=Lists), tolerance=1e-4)
    cache = make_cache(device, True, custom_cache_manager=Counting)
    Stack("thd").check(cache, tolerance=1e-4)
    assert cache.cache_manager.steps == 2 * (len(SCRIPT) - 1)


@torch.no_grad()
def test_beam_search_may_replace_a_layers_cache(device):
    stack, cache, x = Stack("bshd"), make_cache(device, paged=False), torch.randn(3, 6, HIDDEN)
    twin, beams = copy.deepcopy(stack).to(device), [2, 2, 0]
    cache.pre_step(dict.fromkeys(range(3), 5))
    twin(x[:, :5].to(device), inference_params=cache)
    assert type(cache.cache_manager) is NonPagedKVCacheManager
    for layer, (keys, values) in cache.cache_manager.cache.items():
        cache.cache_manager.cache[layer] = keys[beams], values[beams]
    cache.pre_step(dict.fromkeys(range(3), 1))

    out = twin(x[:, 5:].to(device), inference_params=cache)

    torch.testing.assert_close(out.cpu(), stack(torch.cat([x[beams, :5], x[:, 5:]], 1))[:, 5:], rtol=1e-4, atol=1e-4)


@both_caches
@pytest.mark.parametrize("layout", ["bshd", "thd"])
@torch.no_grad()
def test_a_step_is_one_native_call_a_layer_with_one_plan(device, paged, layout, monkeypatch):
    stack, cache = Stack(layout).to(device), make_cache(device, paged)
    x = batched([torch.randn(1, HIDDEN)] * 2, layout).to(device)
    cache.pre_step({0: 1, 1: 1})
    stack(x, inference_params=cache)
    runs, run = [], ng._plans.Plan.try_run
    monkeypatch.setattr(ng._plans.Plan, "try_run", lambda plan, given: runs.append(plan) or run(plan, given))
    monkeypatch.setattr(_native, "plan_pass", None)

    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(CAPACITY - 1):
            cache.pre_step({0: 1, 1: 1})
            stack(x, inference_params=cache)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")

    assert (len(runs), len(set(runs))) == (2 * (CAPACITY - 1), 1)


@pytest.mark.gpu
@pytest.mark.unsanitized
@both_caches
@pytest.mark.parametrize("layout", ["bshd", "thd"])
@torch.no_grad()
def test_one_graph_serves_every_step(paged, layout):
    stack, cache = Stack(layout), make_cache("cuda", paged)
    twin, graph = copy.deepcopy(stack).cuda(), torch.cuda.CUDAGraph()
    fixed = torch.zeros((BATCH, 9, HIDDEN) if layout == "bshd" else (16, HIDDEN), device="cuda")
    cache.pre_step({"warm-up": 1})
    twin(fixed, inference_params=cache)
    with torch.cuda.graph(graph):
        out = twin(fixed, inference_params=cache)
        with pytest.raises(RuntimeError, match=r"pre_step\(\) is called while a CUDA graph is captured"):
            cache.pre_step({"warm-up": 1})

    def step(x):
        fixed.fill_(math.nan)[tuple(map(slice, x.shape))] = x
        graph.replay()
        return out

    check_decoding(cache, layout, HIDDEN, step, stack.full_pass, tolerance=1e-4)


@pytest.mark.unsanitized
@both_caches
@torch.no_grad()
def test_a_graphed_callable_serves_every_step(device, paged):
    stack, cache = Stack("bshd"), make_cache(device, paged)
    twin, padded = copy.deepcopy(stack).to(device), torch.zeros(BATCH, 9, HIDDEN, device=device)
    cache.pre_step({"warm-up": 1})
    ng.make_graphed_callables(twin, (padded,), sample_kwargs={"inference_params": cache})

    def step(x):
        padded.fill_(math.nan)[tuple(map(slice, x.shape))] = x
        return twin(padded, inference_params=cache)

    check_decoding(cache, "bshd", HIDDEN, step, stack.full_pass, tolerance=1e-4)


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("hooked", [False, True], ids=["fused", "hooked"])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hidden_states": torch.zeros(2, 1, HIDDEN)}, ValueError, "announced 2 sequences of up to 2 new tokens"),
        ({"hidden_states": torch.zeros(5, 2, HIDDEN)}, ValueError, "in a batch of at most 4"),
        (
            {"rotary_pos_emb": torch.zeros(6, 1, 1, SIZE)},
            ValueError,
            "has 6 positions, but with its cache a sequence has 7",
        ),
        ({"inference_params": {}}, TypeError, "inference_params is {}. Pass an InferenceParams"),
        ({"cu_seqlens_q": offsets(0, 1, 3)}, ValueError, r"cu_seqlens_q is \[0, 1, 3\], but pre_step\(\) announced"),
        ({"max_seqlen_q": 1}, ValueError, "max_seqlen_q is 1. Pass an integer of 2 or more"),
        ({"pad_between_seqs": True}, ValueError, "pad_between_seqs is True, but with inference_params"),
        (
            {"attention_mask": torch.zeros(2, 1, 1, 2, dtype=torch.bool), "self_attn_mask_type": "padding_causal"},
            ValueError,
            "attention_mask is a tensor of shape .*, but inference_params says where the padding is",
        ),
        (
            {"attention_mask": torch.zeros(2, 6, dtype=torch.bool), "self_attn_mask_type": "arbitrary"},
            ValueError,
            r"attention_mask has shape \[2, 6\], but a sequence has up to 2 new tokens, and 7 with its cache",
        ),
    ],
)
@torch.no_grad()
def test_a_refused_pass_can_be_made_again(hooked, options, error, message):
    stack, cache, x = Stack("bshd"), make_cache("cpu", paged=False), torch.randn(2, 7, HIDDEN)
    if hooked:
        stack[0].self_attention.proj.register_forward_hook(lambda *_: None)
    cache.pre_step({0: 5, 1: 5})
    stack(x[:, :5], inference_params=cache)
    cache.pre_step({0: 2, 1: 2})
    right = {"hidden_states": x[:, 5:], "rotary_pos_emb": stack.angles, "inference_params": cache}

    with pytest.raises(error, match=message):
        stack[0](**right | options)

    restated = {"cu_seqlens_q": offsets(0, 2, 4), "cu_seqlens_kv": offsets(0, 7, 14, 14, 14), "max_seqlen_q": 2}
    out = stack(x[:, 5:], inference_params=cache, **restated)
    torch.testing.assert_close(out, stack(x)[:, 5:], rtol=1e-4, atol=1e-4)


def test_modules_and_caches_that_do_not_fit(device):
    def run(module, cache=None, announce=True, **options):
        cache = cache or make_cache(device, paged=False)
        if announce:
            cache.pre_step({0: 1})
        return module.to(device)(torch.ones(1, 1, HIDDEN, device=device), inference_params=cache, **options)

    def layer(layer_number=1, **options):
        return ng.TransformerLayer(HIDDEN, 96, HEADS, GROUPS, layer_number=layer_number, **options)

    with pytest.raises(ValueError, match="TransformerLayer: inference_params has no step"):
        run(layer(), announce=False)
    with pytest.raises(ValueError, match="TransformerLayer: layer_number is None"):
        run(layer(None))
    with pytest.raises(ValueError, match="inference_params has dtype float16, but the keys are computed in float32"):
        run(layer(), make_cache(device, True, dtype=torch.float16))
    with pytest.raises(ValueError, match=r"num_heads_kv 4, head_dim_k 16 and head_dim_v 16\. Make it with 2, 16 and"):
        run(layer(), make_cache(device, True, heads=4))
    with pytest.raises(ValueError, match=r"drop_path_rate is 0\.5 and the layer is training"):
        run(layer(drop_path_rate=0.5))
    with pytest.raises(ValueError, match="enc_dec_attn_mask_type is 'causal', but with inference_params"):
        run(layer(layer_type="decoder", enc_dec_attn_mask_type="causal"), encoder_output=torch.ones(1, 1, HIDDEN))
    with pytest.raises(NotImplementedError, match="attention to a cache has no gradient"):
        run(layer()).sum().backward()

    first, cache = layer(), make_cache(device, paged=True)
    run(first, cache)
    with pytest.raises(ValueError, match="layer_number is 1, as is that of another layer"):
        run(layer(), cache, announce=False)
    cache.rollback({0: 1})
    with pytest.raises(ValueError, match="inference_params has no step"):
        run(first, cache, announce=False)
