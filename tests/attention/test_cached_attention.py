"""DotProductAttention on a cache, against float64 attention over each whole sequence."""

import pytest
import torch

import narrowgauge.torch as ng
from support.attention import CAUSAL, Problem, Results, exact_and_bounds
from support.decoding import (
    all_layouts,
    batched,
    both_caches,
    check_decoding,
    make_cache,
    unbatched,
)

HEADS, GROUPS, SIZE = 4, 2, 16
QKV = (HEADS + 2 * GROUPS) * SIZE


def split(x, value_size=SIZE):
    query, key, value = x.unflatten(-1, (-1, SIZE)).split((HEADS, GROUPS, GROUPS), -2)
    return query, key, value[..., :value_size]


def exact(x, value_size=SIZE, window=CAUSAL, **options):
    query, key, value = split(x[None], value_size)
    problem = Problem(query, key, value, window=window, **options)
    return exact_and_bounds(problem, Results(query[..., :value_size]))[0].out[0].flatten(1)


def core(device, layout, value_size=SIZE, **options):
    with torch.device(device):
        return ng.DotProductAttention(HEADS, (SIZE, value_size), GROUPS, qkv_format=layout, layer_number=1, **options)


@both_caches
@all_layouts
@pytest.mark.parametrize(
    ("dtype", "spare", "tolerance"), [(torch.float32, 0, 2e-5), (torch.bfloat16, 2, 2**-6)], ids=str
)
def test_attention_decodes_as_float64_does(device, paged, layout, dtype, spare, tolerance):
    cache, attention = make_cache(device, paged, dtype=dtype), core(device, layout)

    def step(x):
        out = attention(*split(x), inference_params=cache)
        assert not out[x[..., 0].isnan()].any(), "padding gives zeros"
        return out

    check_decoding(cache, layout, QKV, step, exact, tolerance=tolerance, spare=spare)


@both_caches
@pytest.mark.parametrize(
    ("module", "call", "reference"),
    [
        ({"window_size": (3, 0), "attn_mask_type": "padding_causal"}, {}, {"window": (3, 0)}),
        ({"attn_mask_type": "padding"}, {"window_size": (4, 1)}, {"window": (4, 1)}),
        ({"attn_mask_type": "no_mask"}, {}, {"window": (-1, -1)}),
        ({"attn_mask_type": "padding_causal_bottom_right"}, {"core_attention_bias_type": "alibi"}, {"alibi": True}),
        ({"softmax_type": "off-by-one", "softmax_scale": 0.1}, {"num_splits": 3}, {"has_sink": True, "scale": 0.1}),
        ({"value_size": 8}, {}, {"value_size": 8}),
    ],
    ids=["window", "two-sided window", "no mask", "alibi", "sink", "value size"],
)
def test_windows_alibi_and_sinks_count_from_a_tokens_place(device, paged, module, call, reference):
    value_size = module.get("value_size", SIZE)
    cache, attention = make_cache(device, paged, head_dim_v=value_size), core(device, "bshd", **module)

    def step(x):
        return attention(*split(x, value_size), inference_params=cache, **call)

    check_decoding(cache, "bshd", QKV, step, lambda x: exact(x, **reference))


@both_caches
@pytest.mark.parametrize("layout", ["bshd", "thd"])
@torch.no_grad()
def test_a_mask_and_a_bias_verify_a_tree_of_guesses(device, paged, layout):
    cache, attention, x = make_cache(device, paged), core(device, layout), torch.randn(8, QKV)
    hidden, bias = torch.ones(8, 8, dtype=torch.bool).triu(1), torch.randn(1, HEADS, 8, 11)
    hidden[7, 6] = True  # The last two are siblings.
    cache.pre_step({0: 5})
    attention(*split(batched([x[:5]], layout).to(device)), inference_params=cache)
    cache.pre_step({0: 3, 1: 0})

    out = attention(
        *split(batched([x[5:], x[:0]], layout).to(device)),
        hidden[5:].to(device),
        attn_mask_type="arbitrary",
        core_attention_bias_type="post_scale_bias",
        core_attention_bias=bias[:, :, 5:].expand(2, -1, -1, -1).to(device),
        inference_params=cache,
    )

    expected = exact(x, hidden=hidden[None, None], bias=bias[..., :8])[5:]
    torch.testing.assert_close(unbatched(out.cpu().double(), layout, [3])[0], expected, rtol=2e-5, atol=2e-5)


def test_cross_attention_and_keys_without_queries_are_refused():
    cache, (query, key, value) = make_cache("cpu", paged=True), split(torch.ones(1, 2, QKV))
    cache.pre_step({0: 1})
    with pytest.raises(ValueError, match="attention_type is 'cross', which has no cache"):
        core("cpu", "bshd", attention_type="cross")(query, key, value, inference_params=cache)
    with pytest.raises(ValueError, match="there are 1 queries and 2 keys"):
        core("cpu", "bshd")(query[:, :1], key, value, inference_params=cache)
