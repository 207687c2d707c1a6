"""Draws the keywords of an attention module's `forward` from a seed: masks, windows, sequences and biases."""

from itertools import accumulate

import pytest
import torch
from layer_harness import BATCH, HEADS, LENGTH, noise

LAYOUTS = ["sbhd", "bshd", "thd"]
MASK_TYPES = [
    "no_mask",
    "causal",
    "causal_bottom_right",
    "padding",
    "padding_causal",
    "padding_causal_bottom_right",
    "arbitrary",
]
OTHER_LENGTH = 24  # That of the keys in cross-attention.


def sweep(seeds, on_the_gpu):
    """Parametrizes a test by `seed` and `device`. A GPU compiles kernels for each case, so it takes the first few."""
    cases = [(seed, "cpu") for seed in range(seeds)]
    cases += [pytest.param(seed, "cuda", marks=pytest.mark.gpu) for seed in range(on_the_gpu)]
    return pytest.mark.parametrize(("seed", "device"), cases)


def token_axes(layout, length=LENGTH):
    return {"sbhd": (length, BATCH), "bshd": (BATCH, length), "thd": (BATCH * length,)}[layout]


def offsets(lengths, device="cpu", dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype, device=device)


def padding_mask(lengths, length, device="cpu", on_the_left=False):
    mask = torch.arange(length) >= torch.tensor(lengths)[:, None]
    return (mask.flip(1) if on_the_left else mask)[:, None, None].to(device)


def draw_window(random):
    return random.choice([None, None, (3, 0), (4, 2), (-1, 3), (2, -1)])


def draw_sequences(random, layout, sides, device):
    """`cu_seqlens_*` and what goes with them. `sides` has the length of the queries, and that of other keys."""
    keywords, has_gaps = {}, layout == "thd" and random.random() < 0.5
    for side, length in zip(("q", "kv"), sides, strict=False):
        lengths = [random.choice([0, 1, length - 3, length - 5, length]) for _ in range(BATCH - 1)] + [length - 2]
        where = random.choice([device, "cpu"])
        keywords[f"cu_seqlens_{side}"] = offsets(lengths, where, random.choice([torch.int32, torch.int64]))
        if has_gaps:
            keywords[f"cu_seqlens_{side}_padded"] = offsets([min(n + 2, length) for n in lengths], where)
        if random.random() < 0.5:
            keywords[f"max_seqlen_{side}"] = max(lengths)
    if has_gaps and random.random() < 0.5:
        keywords["pad_between_seqs"] = True
    return keywords


def draw_mask(random, mask_type, sides, device):
    """The tensor that a mask of this type takes, if any."""
    if mask_type == "arbitrary":
        shape = random.choice([1, BATCH]), random.choice([1, HEADS]), sides[0], sides[-1]
        mask = noise(shape, random.getrandbits(16)) > 0.5
        mask[..., 2, :] = True
        return mask.to(device)
    if "padding" not in mask_type:
        return None
    on_the_left = random.random() < 0.3
    masks = [padding_mask([random.randint(0, n), n, random.randint(1, n)], n, device, on_the_left) for n in sides]
    return tuple(masks) if len(masks) > 1 else masks[0]


def draw_bias(random, sides, device, dtype):
    kind = random.choice(["no_bias", "no_bias", "pre_scale_bias", "post_scale_bias", "alibi"])
    keywords, seed = {"core_attention_bias_type": kind}, random.getrandbits(16)
    if kind.endswith("scale_bias"):
        shape = (random.choice([1, BATCH]), random.choice([1, HEADS]), sides[0], sides[-1])
        bias = noise(shape[1:] if shape[0] == 1 and random.random() < 0.5 else shape, seed, dtype, device)
        keywords["core_attention_bias"] = bias.requires_grad_(random.random() < 0.7)
    elif kind == "alibi" and random.random() < 0.6:
        keywords["alibi_slopes"] = noise(random.choice([(HEADS,), (BATCH, HEADS)]), seed, device=device).abs() / 4
    return keywords


def draw_keywords(random, layout, mask_type, sides, device, dtype):
    keywords = draw_bias(random, sides, device, dtype)
    if layout == "thd" or ("padding" in mask_type and random.random() < 0.4):
        keywords |= draw_sequences(random, layout, sides, device)
    if mask_type == "arbitrary" or "cu_seqlens_q" not in keywords:
        keywords["attention_mask"] = draw_mask(random, mask_type, sides, device)
    return keywords
