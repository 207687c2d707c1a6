"""Bad arguments are named, and nothing is written: `Api` checks that after every failure."""

import math
import re

import pytest
import torch

from support import attention, c_api
from support.attention import CUDNN, Extents, Problem, Shape, int32
from support.c_api import Api, ApiError, AttentionOptions
from support.layouts import blank

SHAPE = Shape(2, 5, 7, 4, 2, 8, 8)
TWO, THREE = int32([1, 2]), int32([0, 1, 2])
TABLE = int32([[0], [1]])


def flags(*shape):
    return torch.zeros(shape, dtype=torch.bool)


BAD_OPTIONS = [
    ({"key": torch.zeros(2, 7, 3, 8), "value": torch.zeros(2, 7, 3, 8)}, "query has 4 heads and key has 3"),
    ({"key": torch.zeros(2, 7, 2, 4)}, "the head size of query is 8, but that of key is 4"),
    ({"window": (-2, 0)}, "the window is (-2, 0)"),
    ({"scale": math.nan}, "the softmax scale is nan"),
    ({"dropout": 1.5}, "attention_dropout is 1.5"),
    ({"splits": -1}, "splits is -1"),
    ({"query_extents": Extents(lengths=TWO.long())}, "query_extents.lengths has dtype int64. Convert it to int32"),
    ({"query_extents": Extents(lengths=THREE)}, "query_extents.lengths has shape [3]. Pass a tensor of shape [2]"),
    ({"key_extents": Extents(cumulative=TWO)}, "key_extents.cumulative has shape [2]. Pass a tensor of shape [3]"),
    (
        {"key_extents": Extents(padding=flags(2, 5))},
        "key_extents.padding has shape [2, 5]. Pass a tensor of shape [2, 7]",
    ),
    ({"key_extents": Extents(padding=torch.zeros(2, 7))}, "key_extents.padding has dtype float32. Convert it to bool"),
    ({"key_extents": Extents(TWO, THREE)}, "key_extents has 2 of lengths, cumulative and padding"),
    ({"key_extents": Extents(TWO, longest=-3)}, "key_extents.longest is -3"),
    ({"query_extents": Extents(starts=THREE)}, "query_extents.starts is given without lengths"),
    ({"query_extents": Extents(TWO, starts=THREE[:0])}, "query_extents.starts is empty"),
    ({"query_extents": Extents(TWO, starts=THREE)}, "query is packed, but its batch size is 2"),
    (
        {"query": torch.zeros(1, 5, 4, 8), "query_extents": Extents.packed([1, 2, 2])},
        "key holds 2 sequences, but query holds 3",
    ),
    ({"page_table": TABLE.long()}, "page_table has dtype int64"),
    ({"page_table": TWO}, "page_table has shape [2]. Pass a tensor with 2 dimensions"),
    ({"page_table": TABLE.T}, "page_table has shape [1, 2]. Pass a tensor of shape [2, 2]"),
    (
        {"page_table": TABLE, "key_extents": Extents(padding=flags(2, 7))},
        "page_table is given with key_extents.padding",
    ),
    (
        {"page_table": TABLE, "key": torch.zeros(0, 7, 2, 8), "value": torch.zeros(0, 7, 2, 8)},
        "page_table has shape [2, 1], but key has 0 pages",
    ),
    ({"page_table": TABLE, "value": torch.zeros(2, 6, 2, 8)}, "the page size of value is 6, but that of key is 7"),
    ({"hidden": flags(5, 7)}, "the mask has shape [5, 7]. Pass a tensor with 4 dimensions"),
    (
        {"hidden": flags(2, 1, 7, 5)},
        "the mask has shape [2, 1, 7, 5]. Pass one that broadcasts to [sequences, heads, queries, keys] = [2, 4, 5, 7]",
    ),
    ({"hidden": torch.zeros(1, 1, 5, 7)}, "the mask has dtype float32. Convert it to bool"),
    ({"bias": torch.zeros(1, 2, 5, 7)}, "bias has shape [1, 2, 5, 7]"),
    ({"bias": flags(1, 1, 5, 7)}, "bias has dtype uint8 or bool"),
    ({"bias_before_scale": True}, "bias_before_scale is set, but there is no bias"),
    ({"alibi_slopes": torch.zeros(4)}, "alibi_slopes is given, but alibi is off"),
    ({"alibi": True, "alibi_slopes": torch.zeros(4).half()}, "alibi_slopes has dtype float16"),
    (
        {"alibi": True, "alibi_slopes": torch.zeros(1, 4)},
        "alibi_slopes has shape [1, 4]. Pass a tensor of shape [2, 4]",
    ),
    ({"sink_logits": torch.zeros(4)}, "sink_logits is given, but has_sink is off"),
    ({"has_sink": True, "sink_logits": torch.zeros(2)}, "sink_logits has shape [2]. Pass a tensor of shape [4]"),
]


@pytest.mark.parametrize(("options", "message"), BAD_OPTIONS, ids=[message for _, message in BAD_OPTIONS])
def test_a_bad_option_is_named_in_both_passes(options, message, device):
    problem = Problem.random(SHAPE, torch.float32, **options)
    with pytest.raises(ApiError, match=re.escape(f"ng_attention: {message}")) as caught:
        attention.forward(problem, device)
    assert caught.value.status == c_api.INVALID_ARGUMENT
    with pytest.raises(ApiError, match=re.escape(f"ng_attention_backward: {message}")):
        attention.backward(problem, attention.blank_results(problem), device)


@pytest.mark.parametrize(
    ("options", "max_logit", "message"),
    [
        ({"window_left": 3}, None, "options.window_left and window_right are 3 and 0, but options.mask is 0"),
        ({"backend": 3}, None, "options.backend is 3"),
        ({"alibi": 2}, None, "options.alibi is 2"),
        ({"dropout": 0.5}, None, "random_state is missing"),
        ({"key_extents": c_api.Extents(struct_size=8)}, None, "options.key_extents.struct_size is 8"),
        ({"wants_max_logit": 1}, None, "max_logit is missing"),
        ({}, [4], "max_logit is given, but wants_max_logit is off"),
        ({"wants_max_logit": 1}, [2], "max_logit has shape [2]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_members_of_the_options(options, max_logit, message, device):
    x = torch.zeros(2, 5, 4, 8)
    with pytest.raises(ApiError, match=re.escape(f"ng_attention: {message}")):
        Api(device).attention(
            x, x, x, AttentionOptions(**options), blank(x.shape), None, max_logit and blank(max_logit)
        )


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("bias", [1, 4, 5, 7], "grad_bias has shape [1, 4, 5, 7]. Pass a tensor of shape [1, 1, 5, 7]"),
        ("sink_logits", [4], "grad_sink_logits is given, but there is no sink_logits"),
        ("key", [2, 7, 4, 8], "grad_key has shape [2, 7, 4, 8]"),
    ],
)
def test_a_gradient_is_like_its_input(name, shape, message, device):
    problem = Problem.random(SHAPE, torch.float32, bias=torch.zeros(1, 1, 5, 7), has_sink=True)
    results = attention.blank_results(problem)
    setattr(results, name, blank(shape))
    with pytest.raises(ApiError, match=re.escape(message)):
        attention.backward(problem, results, device)


def test_a_length_past_the_limit(device):
    key = torch.zeros(1, 1, 2, 8).expand(2, 2**30, 2, 8)
    with pytest.raises(ApiError, match=r"key has a length of 1073741824\. The limit is 1073741823"):
        attention.forward(Problem.random(SHAPE, torch.float32, key=key, value=key, grad_out=None), device)


def test_paged_keys_have_no_gradient(device):
    with pytest.raises(ApiError, match="paged keys have no gradient") as caught:
        attention.run(Problem.random(SHAPE, torch.float32, page_table=TABLE), device)
    assert caught.value.status == c_api.UNSUPPORTED


def test_a_back_end_that_cannot_serve_says_why(device):
    with pytest.raises(ApiError, match="cuDNN needs a GPU" if device == "cpu" else "cuDNN has no float32") as caught:
        attention.run(Problem.random(SHAPE, torch.float32), device, CUDNN)
    assert caught.value.status == c_api.UNSUPPORTED
