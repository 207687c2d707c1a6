"""Norms, activations, softmax, RoPE, routing and the fused layers, against jax.numpy in float64."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from narrowgauge import recipe
from narrowgauge.jax.activation import activation
from narrowgauge.jax.dense import dense
from narrowgauge.jax.layernorm import layernorm
from narrowgauge.jax.layernorm_dense import layernorm_dense
from narrowgauge.jax.layernorm_mlp import layernorm_mlp
from narrowgauge.jax.permutation import sort_chunks_by_index, token_combine, token_dispatch
from narrowgauge.jax.quantize import QuantizerFactory
from narrowgauge.jax.rope import apply_rotary_pos_emb
from narrowgauge.jax.softmax import SoftmaxFusionType, softmax
from support.jax_arrays import assert_close, assert_equal, assert_matches_float64, normal, requests, with_gradients

CURVES = {
    "gelu": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "squared_relu": lambda x: jax.nn.relu(x) ** 2,
    "silu": jax.nn.silu,
    "linear": lambda x: x,
    "clamped_silu": lambda x: jnp.minimum(x, 0.75) * jax.nn.sigmoid(2 * jnp.minimum(x, 0.75)),
    "clamped_linear": lambda x: x.clip(-0.75, 0.75) + 1,
}


def plain_norm(x, gamma, beta=None, epsilon=1e-6):
    centred = x if beta is None else x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + epsilon) * gamma + (0 if beta is None else beta)


def plain_activation(x, kinds):
    return functools.reduce(jnp.multiply, [CURVES[kind](x[..., row, :]) for row, kind in enumerate(kinds)])


def test_norms(device):
    assert_matches_float64(
        lambda x, gamma, beta: (
            layernorm(x, gamma, beta, "LayerNorm", True, 0.1),
            layernorm(x, gamma, None, "rmsnorm"),
        ),
        lambda x, gamma, beta: (plain_norm(x, 1 + gamma, beta, 0.1), plain_norm(x, gamma)),
        *normal(0, (2, 3, 9), (9,), (9,)),
    )


def test_activations(device):
    kinds = [(name, *gate) for name in list(CURVES)[:5] for gate in ((), ("linear",))] + [tuple(CURVES)[-2:]]
    params = {kinds[-1]: {"limit": 0.75, "alpha": 2}}
    assert_matches_float64(
        lambda x: [activation(x[:, : len(kind)], kind, act_params=params.get(kind)) for kind in kinds],
        lambda x: [plain_activation(x, kind) for kind in kinds],
        *normal(0, (3, 2, 9)),
    )


def test_layernorm_dense_and_mlp(device):
    kind = "silu", "linear"

    def ours(x, gamma, beta, kernels, biases):
        mlp = layernorm_mlp(x, gamma, None, kernels, biases, "rmsnorm", activation_type=kind)
        return layernorm_dense(x, kernels[0], gamma, beta, biases[0]), mlp

    def plain(x, gamma, beta, kernels, biases):
        first = [jnp.tensordot(plain_norm(x, gamma, shift), kernels[0], 1) + biases[0] for shift in (beta, None)]
        return first[0], plain_activation(first[1], kind) @ kernels[1] + biases[1]

    kernels, biases = normal(1, (9, 2, 5), (5, 9)), normal(2, (2, 5), (9,))
    assert_matches_float64(ours, plain, *normal(0, (2, 3, 9), (9,), (9,)), kernels, biases)


def rounded_by_amax(x):
    scale = np.float32(448) / np.abs(x).max()
    return (x * scale).astype(jnp.float8_e4m3fn).astype(np.float32) / scale


def test_current_scaling_takes_its_amax_in_the_norm_and_the_activation(device):
    """One pass, in which nothing else could measure it, has the values of the separate ones."""
    sets = QuantizerFactory.create_set(2, fp8_recipe=recipe.Float8CurrentScaling())
    x, gamma, first, second = normal(0, (512, 64), (64,), (64, 1, 64), (64, 16))

    def fused(x):
        return layernorm_mlp(x, gamma, None, (first, second), (None, None), "rmsnorm", quantizer_sets=sets)

    @jax.jit
    def stages(x):
        normed = layernorm(x, gamma, None, "rmsnorm")
        hidden = dense(normed, first, quantizer_set=sets[0])
        active = activation(hidden, ("gelu",))
        rounded = layernorm(x, gamma, None, "rmsnorm", quantizer=sets[0].x), activation(hidden, ("gelu",), sets[1].x)
        return (normed, active), rounded, dense(active, second, quantizer_set=sets[1]), fused(x)

    wide, rounded, separate, together = jax.tree.map(np.asarray, stages(x))
    assert_close(rounded, tuple(map(rounded_by_amax, wide)), 1e-6)
    assert_close(together, separate, 1e-6)
    assert len(requests(fused, x)) == 1


def test_a_quantizers_state_follows_a_norm(device):
    x, gamma = normal(0, (3, 9), (9,))
    quantizer = QuantizerFactory.create_set(fp8_recipe=recipe.DelayedScaling(amax_history_len=2)).x
    _, (after,) = with_gradients(lambda own: layernorm(x, gamma, None, "rmsnorm", quantizer=own), quantizer)
    assert_close(after.amax_history, np.float32([0, np.abs(plain_norm(x, gamma)).max()]))


def test_sm_margins_reach_the_plan_and_change_no_value(monkeypatch, device):
    arrays = normal(0, (300, 16), (16,), (16, 4))

    def both(x, gamma, kernel, **options):
        fused = layernorm_dense(x, kernel, gamma, None, norm_type="rmsnorm", **options)
        return layernorm(x, gamma, None, "rmsnorm", **options), fused

    def margins(**options):
        fused, alone = (json.loads(text)["spec"] for text in requests(functools.partial(both, **options), *arrays))
        found = fused["blocks"][0], alone["stages"][0]["options"]
        return {(each["forward_sm_margin"], each["backward_sm_margin"]) for each in found}

    expected = with_gradients(both, *arrays)
    assert (margins(), margins(sm_margin=3)) == ({(0, 0)}, {(3, 3)})
    monkeypatch.setenv("NVTE_FWD_LAYERNORM_SM_MARGIN", "8")
    monkeypatch.setenv("NVTE_BWD_LAYERNORM_SM_MARGIN", "1000")
    assert (margins(), margins(sm_margin={"forward": 0})) == ({(8, 1000)}, {(0, 1000)})
    assert_close(with_gradients(functools.partial(both), *arrays), expected)
    monkeypatch.setenv("NVTE_BWD_LAYERNORM_SM_MARGIN", "-1")
    with pytest.raises(ValueError, match=r"NVTE_BWD_LAYERNORM_SM_MARGIN is '-1'. Pass an integer of 0 or more"):
        margins()


def test_softmax(device):
    """Transformer Engine's causal softmax left probability above the diagonal for this shape."""
    logits, offset = normal(0, (1, 2, 7, 7), (2,))
    mask, above = np.arange(7).reshape(1, 1, 1, 7) % 3 == 1, ~np.tri(7, dtype=bool)

    def ours(logits, offset):
        return (
            softmax(logits, softmax_offset=offset),
            softmax(logits, mask.astype(np.uint8), 0.5, SoftmaxFusionType.SCALED_MASKED),
            softmax(logits, None, 2.0, SoftmaxFusionType.SCALED_UPPER_TRIANG_MASKED),
        )

    def plain(logits, offset):
        sunk = jnp.exp(logits) / (jnp.exp(logits).sum(-1, keepdims=True) + jnp.exp(offset)[:, None, None])
        return sunk, jax.nn.softmax(0.5 * logits, where=~mask), jax.nn.softmax(2 * logits, where=~above)

    results, _ = assert_matches_float64(ours, plain, logits, offset)
    assert not np.asarray(results[2])[..., above].any()


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(interleaved, device):
    t, angles = normal(0, (2, 5, 3, 8), (7, 3))
    freqs = (angles.repeat(2, 1) if interleaved else np.tile(angles, 2))[:, None, None]
    starts = np.int32([0, 2])
    first, second = (np.s_[0:6:2], np.s_[1:6:2]) if interleaved else (np.s_[0:3], np.s_[3:6])

    def plain(t):
        turned = (t[..., first] + 1j * t[..., second]) * np.exp(1j * angles[starts[:, None] + np.arange(5), None])
        return t.at[..., first].set(turned.real).at[..., second].set(turned.imag)

    assert_matches_float64(lambda t: apply_rotary_pos_emb(t, freqs, "bshd", starts, interleaved), plain, t)


def test_dispatch_and_combine(device):
    routes = np.array([[1, 0, 1], [0, 1, 1], [0, 0, 0], [1, 1, 0]], np.int32)
    experts, tokens = routes.T.nonzero()

    def ours(x, probs):
        out, moved, row_id_map = token_dispatch(x, routes.reshape(2, 2, 3), 6, probs)
        return out, moved, token_combine(out**2, row_id_map, probs)

    def plain(x, probs):
        out, moved = x.reshape(4, 5)[tokens], probs.reshape(4, 3)[tokens, experts]
        return out, moved, jnp.zeros((4, 5)).at[tokens].add(out**2 * moved[:, None])

    assert_matches_float64(ours, plain, *normal(0, (2, 2, 5), (2, 2, 3)))


def test_sorted_chunks_can_be_put_back(device):
    def ours(x):
        out, row_id_map = sort_chunks_by_index(x, np.int32([2, 0, 3, 1]), np.int32([2, 3, 1, 0]))
        return out, token_combine(out, row_id_map)

    (x,) = normal(0, (6, 5))
    results, _ = assert_matches_float64(ours, lambda x: (x[np.array([2, 3, 4, 5, 0, 1])], x), x)
    assert_equal(results[1], x)
