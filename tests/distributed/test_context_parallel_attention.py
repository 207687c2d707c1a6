"""DotProductAttention on ranks that share its sequences, against float64."""

import math
from itertools import accumulate
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import narrowgauge.torch as ng
from narrowgauge import recipe
from narrowgauge.torch import _ranks
from narrowgauge.torch.attention import _sequences
from support.attention_sequence import alibi_slopes
from support.context import SCHEMES, share, shared_by, summed
from support.sharding import assert_near, noise
from support.traffic import Traffic

HEADS, GROUPS, SIZE, LENGTH = 8, 4, 16, 48
ON = [(2, "p2p"), (2, "all_gather"), (2, "a2a"), *[(4, scheme) for scheme in SCHEMES]]


class Case(NamedTuple):
    layout: str = "sbhd"
    causal: bool = True
    window: tuple = (-1, -1)
    lengths: tuple | None = None  # Without padding.
    keys: int = LENGTH
    key_lengths: tuple | None = None
    alibi: bool = False
    softmax: str = "vanilla"
    bias: tuple | None = None  # Its shape.
    hidden: int = 0  # The heads of an arbitrary mask.
    padding: tuple | None = None  # For each side, each sequence's runs of real rows.
    value_size: int = SIZE
    recompute: bool = False
    max_logit: bool = False


RAGGED = 13, 0, 40, 1, 8
CASES = {
    "causal": Case(),
    "no mask": Case("bshd", False, softmax="learnable", max_logit=True, value_size=24),
    "window": Case("bshd", window=(7, 0), recompute=True),
    "wide window": Case(window=(29, 0), softmax="off-by-one"),
    "both sides": Case(causal=False, window=(3, 14), softmax="learnable"),
    "right side": Case(causal=False, window=(-1, 2), value_size=5),
    "padded": Case("bshd", lengths=(31, 5), max_logit=True),
    "padded, no mask": Case(causal=False, lengths=(0, 9), softmax="learnable"),
    "padded window": Case(causal=False, window=(9, 4), lengths=(20, 43)),
    "alibi": Case(alibi=True),
    "padded alibi": Case("bshd", False, (-1, 11), (48, 17), alibi=True),
    "cross": Case(causal=False, keys=16, lengths=(48, 20), key_lengths=(3, 16), softmax="learnable"),
    "packed": Case("thd", lengths=RAGGED, softmax="learnable", max_logit=True),
    "packed, no mask": Case("thd", False, lengths=RAGGED, recompute=True),
    "packed window": Case("thd", window=(6, 0), lengths=RAGGED),
    "packed alibi": Case("thd", False, (11, 3), RAGGED, alibi=True),
    "packed cross": Case("thd", False, lengths=RAGGED, key_lengths=(3, 9, 17, 0, 8)),
}
# Each rank has its own queries' rows of these.
SCORES = {
    "bias": Case(bias=(1, HEADS, LENGTH, LENGTH), softmax="learnable"),
    "bias of keys": Case("bshd", False, lengths=(48, 22), bias=(2, 1, 1, LENGTH)),
    "mask": Case(causal=False, hidden=1),
}
# These differ from those above only where ranks trade heads.
TRADED_SCORES = {
    "bias for all heads": Case(window=(29, 0), bias=(2, 1, LENGTH, LENGTH), recompute=True),
    "bias of each head's keys": Case(bias=(1, HEADS, 1, LENGTH)),
    "mask of each head": Case(causal=False, hidden=HEADS),
}
# One sequence is padded at both ends, and the other has holes, of which one is a whole chunk.
RUNS = ((9, 40),), ((0, 3), (4, 11), (25, 48))
MASKED = {
    "masked": Case(padding=(RUNS, RUNS), softmax="learnable", max_logit=True),
    "masked window": Case("bshd", False, (9, 4), padding=(RUNS, RUNS), alibi=True),
    "masked cross": Case(causal=False, keys=16, padding=(RUNS, (((5, 7),), ())), bias=(2, 1, 1, 16)),
}


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


class Side(NamedTuple):
    """The queries or the keys."""

    layout: str
    rows: int
    lengths: tuple | None

    @property
    def starts(self):
        return offsets(-(-length // 8) * 8 for length in self.lengths) if self.layout == "thd" else None

    def noise(self, heads, size, seed, dtype):
        tokens = {"sbhd": (self.rows, 2), "bshd": (2, self.rows)}.get(self.layout) or (int(self.starts[-1]) + 4,)
        return noise((*tokens, heads, size), seed, "cpu", dtype) / 2

    def sequence(self, tensor, index):
        """[length, ...]"""
        length = self.rows if self.lengths is None else self.lengths[index]
        if self.layout == "thd":
            return tensor.narrow(0, self.starts[index], length)
        return tensor.select(int(self.layout == "sbhd"), index)[:length]

    def share(self, tensor):
        return share(tensor, int(self.layout == "bshd"), self.starts)

    def keywords(self, name):
        return {f"cu_seqlens_{name}": self.lengths and offsets(self.lengths), f"cu_seqlens_{name}_padded": self.starts}


def padding_mask(runs, rows):
    mask = torch.ones(len(runs), 1, 1, rows, dtype=torch.bool)
    for own, of_sequence in zip(mask, runs, strict=True):
        for start, end in of_sequence:
            own[..., start:end] = False
    return mask


def exact(case, sides, q, k, v, bias, hidden, sinks):
    """The output, and each head's largest score."""
    out, largest = q.new_zeros(*q.shape[:-1], v.shape[-1]), torch.full((HEADS,), -math.inf, dtype=q.dtype)
    for index in range(2 if case.lengths is None else len(case.lengths)):
        query = sides[0].sequence(q, index)
        key, value = (sides[1].sequence(x, index).repeat_interleave(HEADS // GROUPS, 1) for x in (k, v))
        if not (len(query) and len(key)):
            continue
        scores = torch.einsum("qhd,khd->hqk", query, key) / SIZE**0.5
        ahead = torch.arange(len(key)) - torch.arange(len(query))[:, None]
        if case.alibi:
            scores = scores - torch.as_tensor(alibi_slopes(HEADS)).view(-1, 1, 1) * ahead.abs()
        if bias is not None:
            scores = scores + bias[index % len(bias), :, : len(query), : len(key)]
        left, right = case.window[0], 0 if case.causal else case.window[1]
        unseen = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        scores = scores.masked_fill(unseen if hidden is None else unseen | hidden[index], -math.inf)
        largest = largest.maximum(scores.detach().amax((1, 2)))
        weights = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(query), 1)], -1).softmax(-1)[..., :-1]
        sides[0].sequence(out, index).copy_(torch.einsum("hqk,khd->qhd", weights, value))
    return out.flatten(-2), largest


def check(name, case, scheme, device, dtype, group=None):
    sides = Side(case.layout, LENGTH, case.lengths), Side(case.layout, case.keys, case.key_lengths or case.lengths)
    shapes = (sides[0], HEADS, SIZE), (sides[1], GROUPS, SIZE), (sides[1], GROUPS, case.value_size)
    whole = [side.noise(*shape, seed, dtype).double().requires_grad_() for seed, (side, *shape) in enumerate(shapes)]
    upstream = sides[0].noise(HEADS, case.value_size, 3, dtype).flatten(-2)
    bias = hidden = None
    if case.bias:  # It hides whole chunks.
        bias = noise(case.bias, 4, "cpu", dtype).double()
        bias[..., 6 : case.keys // 2] = -1e9
        bias.requires_grad_()
    if case.hidden:
        hidden = (noise((2, case.hidden, LENGTH, LENGTH), 5, "cpu") > 0) | (torch.arange(LENGTH) >= 24)
    if case.padding:
        masks = [padding_mask(runs, side.rows) for runs, side in zip(case.padding, sides, strict=True)]
        hidden = masks[0].mT | masks[1]
    logits = {"vanilla": -1e30, "off-by-one": 0}.get(case.softmax)
    sinks = (torch.linspace(-1, 2, HEADS) if logits is None else torch.full((HEADS,), logits)).double().requires_grad_()
    expected, largest = exact(case, sides, *whole, bias, hidden, sinks)
    expected.backward(upstream.double())

    mask = "_".join(["padding"] * bool(case.lengths or case.padding) + ["causal"] * case.causal) or "no_mask"
    module = ng.DotProductAttention(
        HEADS,
        (SIZE, case.value_size),
        GROUPS,
        qkv_format=case.layout,
        attn_mask_type="arbitrary" if case.hidden else mask,
        window_size=case.window,
        attention_type="cross" if case.key_lengths or case.keys != LENGTH else "self",
        softmax_type=case.softmax,
        return_max_logit=case.max_logit,
    ).to(device)
    if case.softmax == "learnable":
        module.softmax_offset.data.copy_(sinks)
    given = [x.detach().clone() for x in whole]
    if case.padding:  # What it holds must reach no result.
        for x, padded in zip(given, (*masks, masks[1]), strict=True):
            x[padded[:, 0, 0] if case.layout == "bshd" else padded[:, 0, 0].T] = math.nan
    own = [side.share(x).to(device, dtype).requires_grad_() for x, (side, *_) in zip(given, shapes, strict=True)]
    keywords = sides[0].keywords("q") | (sides[1].keywords("kv") if case.key_lengths else {})
    rows = (lambda x: share(x, 2)) if case.bias and case.bias[2] > 1 else (lambda x: x)
    if case.bias:
        own_bias = rows(bias.detach()).to(device, dtype).requires_grad_()
        keywords |= {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": own_bias}
    if case.alibi:
        keywords["core_attention_bias_type"] = "alibi"
    if case.hidden:
        keywords["attention_mask"] = share(hidden, 2).to(device)
    if case.padding:
        masks = [each.to(device) for each in masks]
        keywords["attention_mask"] = masks[0] if case.keys == LENGTH else masks
    out = shared_by(module, scheme, group)(*own, checkpoint_core_attention=case.recompute, **keywords)

    def near(actual, wanted, what, slack=1):
        tolerance = slack * (2e-5 if dtype is torch.float32 else 2e-2)
        assert_near(actual.detach().cpu(), wanted.detach(), tolerance, f"{name}: {what}")

    if case.max_logit:
        out, max_logit = out
        near(max_logit, largest, "the largest scores")
    out.backward(sides[0].share(upstream).to(device))
    near(out, sides[0].share(expected), "the output")
    for what, actual, x, (side, *_) in zip(("query", "key", "value"), own, whole, shapes, strict=True):
        near(actual.grad, side.share(x.grad), f"the gradient of {what}")
    if case.softmax == "learnable":
        near(summed(module.softmax_offset.grad), sinks.grad, "the gradient of the sinks", 4)
    if case.bias:
        near(own_bias.grad if case.bias[2] > 1 else summed(own_bias.grad), rows(bias.grad), "the gradient of the bias")


def every_case(scheme, device, dtype):
    for name, case in (CASES | SCORES).items():
        check(name, case, scheme, device, dtype)
    for shape in ((0, 2, 4, SIZE), (4, 0, 4, SIZE)):
        x = torch.zeros(shape, device=device, dtype=dtype, requires_grad=True)
        out, largest = shared_by(ng.DotProductAttention(4, SIZE, return_max_logit=True), scheme)(x, x, x)
        assert torch.autograd.grad(out.sum(), x)[0].shape == shape
        assert largest.tolist() == [-math.inf] * 4


@pytest.mark.parametrize(("size", "scheme"), ON)
def test_it_matches_float64(ranks, device, size, scheme):
    ranks(size)(every_case, scheme, device, torch.float32 if size == 4 else torch.bfloat16)


def masks_and_traded_scores(scheme, device, dtype):
    for name, case in (MASKED | TRADED_SCORES if "a2a" in scheme else MASKED).items():
        check(name, case, scheme, device, dtype)


@pytest.mark.parametrize(("size", "scheme"), [(2, "p2p"), (2, "a2a"), (4, "p2p"), (4, "all_gather"), (4, "a2a+p2p")])
def test_padding_masks_and_traded_scores_match_float64(ranks, device, size, scheme):
    ranks(size)(masks_and_traded_scores, scheme, device, torch.float32 if size == 4 else torch.bfloat16)


def dropped(scheme, device):
    """With equal scores and one-hot values, the output is the mask. Backward must draw the same."""
    module = shared_by(ng.DotProductAttention(4, 32, attention_dropout=0.25, attn_mask_type="no_mask"), scheme)
    value = share(torch.eye(32, device=device).view(32, 1, 1, 32).expand(32, 1, 4, 32)).requires_grad_()
    zeros, upstream = torch.zeros_like(value), share(noise((32, 1, 4, 32), 1, device))
    weights = module(zeros, zeros, value).view_as(value)
    weights.backward(upstream)
    assert_near(value.grad, share(summed(torch.einsum("qbhk,qbhd->kbhd", weights, upstream))), 1e-5, "the gradient")
    kept = weights.detach().cpu() * 32 * 0.75
    assert torch.allclose(kept, kept.round(), atol=1e-4)
    return kept.round().bool().view(2, 4, 4, 8, 4).permute(0, 2, 3, 1, 4).reshape(-1, 16).tolist()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_part_draws_its_own_mask_from_one_seed(ranks, device, scheme):
    tiles = torch.tensor(ranks(4)(dropped, scheme, device)).view(256, 16)  # One for each head and pair of chunks.
    assert abs(tiles.float().mean() - 0.75) < 0.03  # 4.4 standard deviations.
    # Independent ones give about 225 different tiles, and two ranks or parts with one stream 128 at the most.
    assert len(tiles.unique(dim=0)) > 190


def bytes_of(scheme, device, mask, window, fp8):
    module = shared_by(ng.DotProductAttention(HEADS, SIZE, GROUPS, attn_mask_type=mask, window_size=window), scheme)
    own = [share(noise((LENGTH, 2, heads, SIZE), 0, device, torch.bfloat16)) for heads in (HEADS, GROUPS, GROUPS)]
    with Traffic() as forward, ng.autocast(enabled=fp8, recipe=recipe.Float8CurrentScaling(fp8_dpa=True)):
        out = module(*[x.requires_grad_() for x in own])
    with Traffic() as backward:
        out.backward(out.detach())
    # The others are shapes and amaxes.
    return [sum(m.bytes for m in traffic.messages if m.bytes > 32) for traffic in (forward, backward)]


@pytest.mark.parametrize("fp8", [False, True])
def test_the_bytes_of_a_step(ranks, device, fp8):
    """The formulas of docs/context-parallelism.md, for P = 4. Q, K and V are one rank's elements."""
    size, tokens, wide, sent = 4, 2 * LENGTH // 4, 2, 1 if fp8 else 2
    q, kv = tokens * HEADS * SIZE, 2 * tokens * GROUPS * SIZE

    def counted(scheme, mask="no_mask", window=None):
        return ranks(size)(bytes_of, scheme, device, mask, window, fp8)

    def ring(elements):
        return [elements * sent, elements * (sent + wide)]

    trades = [(q + kv) * sent + q * wide, q * sent + (q + kv) * wide]
    assert counted("p2p") == [ring((size - 1) * kv)] * size
    assert counted("all_gather") == [[kv * sent, kv * sent + size * kv * wide]] * size
    assert counted("a2a") == [trades] * size
    assert counted("a2a+p2p") == [[a + b for a, b in zip(trades, ring(kv), strict=True)]] * size
    # Later ranks see only a rank's first chunk, and a window within a chunk only its neighbours' last rows.
    causal, window = counted("p2p", "causal"), counted("p2p", "causal", (5, 0))
    assert [forward for forward, _ in causal] == [(size - 1 + rank) * kv // 2 * sent for rank in range(size)]
    assert [*map(sum, zip(*causal, strict=True))] == ring(size * (size - 1) * kv * 3 // 4)
    halo = 5 * 2 * 2 * GROUPS * SIZE
    assert window == [ring(halo), ring(2 * halo), ring(2 * halo), ring(halo)]


def refusals(device):
    def call(scheme, rows, options=None, keys=None, **keywords):
        tokens = (rows,) if keywords.get("qkv_format") == "thd" else (rows, 2)
        x = torch.zeros(*tokens, 4, SIZE, device=device)
        other = x if keys is None else x[:keys]
        return shared_by(ng.DotProductAttention(4, SIZE, **options or {}), scheme)(x, other, other, **keywords)

    def raises(message, kind=ValueError):
        return pytest.raises(kind, match=f"^DotProductAttention: {message}")

    last, world = dist.get_rank() == 3, dist.group.WORLD
    for scheme in SCHEMES:
        with raises("the queries have a length of 3 on each of the 4 ranks.* multiple of 8"):
            call(scheme, 3)
        for rows in (3, 6):  # Only the last rank can tell that the first is wrong.
            with raises(rf"the share of .* has sizes \[4, 4, 4, {rows}\]"):
                call(scheme, rows if last else 4)
        with raises("by cu_seqlens_q, sequence 1 has 12 tokens.* multiple of 8"):
            call(scheme, 6, qkv_format="thd", cu_seqlens_q=offsets([8, 12]))
    with raises("num_gqa_groups leaves this rank 2 heads, which cp_comm_type 'a2a' cannot divide among 4"):
        call("a2a", 4, {"num_gqa_groups": 2})
    with raises("queries and keys have other lengths"):
        call("p2p", 4, keys=2)
    with raises("queries and keys have other lengths"):
        call("all_gather", 4, cu_seqlens_q=offsets([8, 12]), cu_seqlens_kv=offsets([8, 11]))
    with raises("core_attention_bias is .* but cp_group is set and the format is 'thd'", NotImplementedError):
        call("a2a", 4, qkv_format="thd", core_attention_bias=torch.zeros(4, 16))
    with raises(r"core_attention_bias has shape \[4, 4\].* \[2, 4, 4, 16\]"):
        call("p2p", 4, core_attention_bias_type="post_scale_bias", core_attention_bias=torch.zeros(4, 4, device=device))
    padding = torch.zeros(2, 1, 1, 16, dtype=torch.bool, device=device)
    with raises(r"attention_mask has shape \[2, 1, 1, 4\], but the ranks of cp_group share 16 queries"):
        call("p2p", 4, attn_mask_type="padding", attention_mask=padding[..., :4])
    with raises("queries and keys have other lengths, cu_seqlens or padding masks"):
        call("p2p", 4, attn_mask_type="padding_causal", attention_mask=(padding, ~padding))
    with raises("inference_params is given", NotImplementedError):
        call("p2p", 4, inference_params=object())
    with (
        raises("attention is in FP8, but DelayedScaling does not reduce"),
        ng.autocast(recipe=recipe.DelayedScaling(fp8_dpa=True, reduce_amax=False)),
    ):
        call("p2p", 4)
    for message, options in {
        "cp_comm_type is 'ring'": {"cp_comm_type": "ring"},
        r"cp_comm_type is 'a2a\+p2p', but cp_group is one group": {"cp_comm_type": "a2a+p2p"},
        "cp_group has the ranks": {"cp_group": [world, world], "cp_comm_type": "a2a+p2p"},
        r"cp_global_ranks is \[0, 1\]": {"cp_global_ranks": [0, 1]},
    }.items():
        with raises(message):
            ng.DotProductAttention(4, SIZE, **{"cp_group": world} | options)
    check("after them", Case(), "p2p", device, torch.float32)


def test_every_rank_refuses_and_none_hangs(ranks, device):
    ranks(4)(refusals, device)


def unseen_offsets(device):
    """A GPU's offsets are not read, so a sequence that does not divide becomes NaN."""
    x, starts = torch.ones(10, 4, SIZE, device=device), offsets([8, 6, 6]).to(device)
    for scheme in SCHEMES[:3]:
        with mock.patch.object(_sequences, "_check_chunks"):
            out = shared_by(ng.DotProductAttention(4, SIZE, qkv_format="thd"), scheme)(x, x, x, cu_seqlens_q=starts)
        assert out[4:6].isnan().all(), scheme


def test_unread_offsets_that_do_not_divide_give_nan(ranks, device):
    ranks(2)(unseen_offsets, device)


def alone(device, backend):
    """A group of one rank, made to send every message all the same."""
    group = dist.new_group([0], backend=backend)
    _ranks.LEAST_RANKS = 1
    try:
        for scheme in SCHEMES:
            groups = [group, group] if scheme == "a2a+p2p" else group
            for name in ("window", "padded", "packed window"):
                check(name, CASES[name], scheme, device, torch.bfloat16, groups)
    finally:
        _ranks.LEAST_RANKS = 2


@pytest.mark.unsanitized  # Memcheck counts the failed calls by which NCCL looks for its kernels.
def test_at_world_size_one_with_nccl_on_a_gpu(ranks, device):
    ranks(1)(alone, device, "gloo" if torch.device(device).type == "cpu" else "nccl")
