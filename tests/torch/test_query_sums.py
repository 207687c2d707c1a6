"""On Hopper, RoPE's gradient reads the FP32 sums that attention's backward kernel leaves for the queries."""

import copy

import pytest
import torch
from layer_harness import CURRENT, RECIPES, Subject, assert_within, deterministic, noise, step
from ops_harness import planned_steps

from narrowgauge.recipe import Float8BlockScaling, NVFP4BlockScaling

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

# Enough for that kernel. Tiles of tokens straddle sequences, and fifteen heads of 64 end inside a tile.
LENGTH, BATCH, HIDDEN = 523, 7, 64
HEADS = {"hidden_size": HIDDEN, "num_attention_heads": 9, "num_gqa_groups": 3, "attn_mask_type": "no_mask"}
RECIPES = RECIPES | {"block": Float8BlockScaling()}


def attention(size, dtype=torch.bfloat16, **options):
    subject = Subject("MultiheadAttention", "cuda", dtype, kv_channels=size, **HEADS | options)
    tokens = (BATCH, LENGTH) if options.get("qkv_format") == "bshd" else (LENGTH, BATCH)
    return subject, subject.input((*tokens, HIDDEN))


def angles(channels):
    return 3 * noise((LENGTH, 1, 1, channels), 2, device="cuda")


@pytest.mark.parametrize(
    ("size", "channels", "options"),
    [
        (64, 64, {"fuse_qkv_params": True, "qkv_format": "bshd"}),
        (128, 128, {"fuse_qkv_params": True}),
        (128, 32, {"rotary_pos_interleaved": True, "qkv_format": "bshd", "dtype": torch.float16}),
        (64, 22, {}),
        (64, 0, {"fuse_qkv_params": True}),
        (64, 64, {"attn_mask_type": "causal", "num_gqa_groups": 9}),
    ],
    ids=["grouped", "sequence first", "interleaved", "narrow runs", "no angles", "causal"],
)
def test_against_float64(size, channels, options):
    subject, x = attention(size, **options)
    subject.check(None, x, rotary_pos_emb=angles(channels) if channels else None)


def test_queries_that_are_projected_alone():
    subject, x = attention(64, attention_type="cross")
    subject.check(None, x, rotary_pos_emb=angles(64), encoder_output=subject.input((LENGTH - 9, BATCH, HIDDEN), 3))


@pytest.mark.parametrize("recipe", ["delayed", "current", "block"])
def test_each_writer_against_float64(recipe):
    subject, x = attention(64, fuse_qkv_params=True)
    subject.check_steps(RECIPES[recipe], x, rotary_pos_emb=angles(64))


def test_nvfp4_against_the_kernels_that_repeat():
    (subject, x), recipe = attention(128), NVFP4BlockScaling(disable_stochastic_rounding=True)
    with deterministic():
        expected = step(copy.deepcopy(subject.module), x, recipe, rotary_pos_emb=angles(128))
    assert_within(step(subject.module, x, recipe, rotary_pos_emb=angles(128)), expected, 0.2)


def test_rope_saves_the_backward_pass_a_kernel(monkeypatch):
    subject, x = attention(64)
    plain = planned_steps(subject.module, x, CURRENT, monkeypatch)
    assert planned_steps(subject.module, x, CURRENT, monkeypatch, rotary_pos_emb=angles(64))[1] == plain[1] - 1
