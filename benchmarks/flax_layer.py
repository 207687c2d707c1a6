"""Times the large layer under Flax, forward and backward, on a GPU. docs/performance.md has the results.

The baseline is the same layer in plain jitted BF16 Flax, with fused QKV and gate/up kernels and cuDNN attention.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

import narrowgauge.jax as ng

HIDDEN, FFN, HEADS, KV_HEADS, SIZE = 4096, 14336, 32, 8, 128
BATCH, LENGTH, LAYERS = 2, 4096, 4
BF16 = jnp.bfloat16
# Each with the relative error that its results may have, after four layers.
RECIPES = {
    "delayed": (ng.recipe.DelayedScaling(), 0.3),
    "current": (ng.recipe.Float8CurrentScaling(), 0.3),
    "bf16": (None, 0.03),
}

Tree = dict[str, Any]


class PlainLayer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, use_bias=False, param_dtype=BF16)
        norm = functools.partial(nn.RMSNorm, param_dtype=BF16)
        heads = dense((HEADS + 2 * KV_HEADS) * SIZE, name="qkv")(norm()(x)).reshape(BATCH, LENGTH, -1, SIZE)
        query, key, value = jnp.split(heads, [HEADS, HEADS + KV_HEADS], 2)
        mixed = jax.nn.dot_product_attention(rotate(query), rotate(key), value, is_causal=True, implementation="cudnn")
        x += dense(HIDDEN, name="out")(mixed.reshape(x.shape))
        gate, up = jnp.split(dense(2 * FFN, name="wi")(norm()(x)), 2, -1)
        return x + dense(HIDDEN, name="wo")(nn.silu(gate) * up)


def rotate(x: jax.Array) -> jax.Array:
    angles = jnp.arange(LENGTH)[:, None, None] * 10000 ** -(jnp.arange(0, SIZE, 2) / SIZE)
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


OUR_LAYER = ng.flax.TransformerLayer(
    HIDDEN,
    FFN,
    HEADS,
    KV_HEADS,
    layernorm_type="rmsnorm",
    hidden_dropout=0.0,
    attention_dropout=0.0,
    mlp_activations=("silu", "linear"),
    enable_relative_embedding=False,
    enable_rotary_pos_emb=True,
    rotary_pos_emb_group_method="alternate",
    scale_attn_logits=True,
    dtype=BF16,
)


@jax.jit
def as_ours(params: Tree) -> Tree:
    query, kv = jnp.split(params["qkv"]["kernel"], [HEADS * SIZE], 1)
    attention = {
        "query": {"scale": params["RMSNorm_0"]["scale"], "kernel": query},
        "kv": {"kernel": kv.reshape(HIDDEN, 2, -1)},
        "out": params["out"],
    }
    wi, wo = params["wi"]["kernel"].reshape(HIDDEN, 2, FFN), params["wo"]["kernel"]
    return {"attention": attention, "mlp": {"scale": params["RMSNorm_1"]["scale"], "wi_kernel": wi, "wo_kernel": wo}}


def step(layer: nn.Module, variables: list[Tree], x: jax.Array, upstream: jax.Array) -> Any:
    """The stack's output, and the gradients of its variables and its input."""
    y, pull = jax.vjp(
        lambda variables, x: functools.reduce(lambda x, own: layer.apply(own, x), variables, x), variables, x
    )
    return y, *pull(upstream)


@jax.jit
def relative_error(ours: jax.Array, theirs: jax.Array) -> jax.Array:
    ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
    return jnp.sqrt(((ours - theirs) ** 2).sum() / (theirs**2).sum())


def milliseconds_per_layer(run: Callable[[], Any], calls: int = 3) -> float:
    """The clock starts with a step under way, as it is in training."""
    first = run()[0]
    last = run()[0]
    first.block_until_ready()
    start = time.perf_counter()
    for _ in range(calls - 1):
        last = run()[0]
    last.block_until_ready()
    return 1e3 * (time.perf_counter() - start) / calls / LAYERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.error("JAX has no GPU. Run `pip install 'jax[cuda13]'` on a machine that has one.")
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__, flush=True)

    key, *keys = jax.random.split(jax.random.key(0), 1 + LAYERS)
    x, upstream = jax.random.normal(key, (2, BATCH, LENGTH, HIDDEN), BF16)
    plain = [jax.jit(PlainLayer().init)(own, x) for own in keys]
    params = [as_ours(own["params"]) for own in plain]
    baseline = functools.partial(jax.jit(functools.partial(step, PlainLayer())), plain, x, upstream)
    expected = baseline()[::2]

    for name in options.recipes:
        recipe, tolerance = RECIPES[name]
        with ng.autocast(enabled=recipe is not None, recipe=recipe):
            state = jax.jit(lambda: OUR_LAYER.init(key, x).get("fp8_metas", {}))()
            variables = [{"params": own, "fp8_metas": state} for own in params]
            ours = functools.partial(jax.jit(functools.partial(step, OUR_LAYER)), variables, x, upstream)
            for _ in range(2):  # The scales settle.
                for own, gradients in zip(variables, ours()[1], strict=True):
                    own["fp8_metas"] = gradients["fp8_metas"]
            errors = [float(error) for error in map(relative_error, ours()[::2], expected)]
            if not all(error < tolerance for error in errors):
                raise SystemExit(f"{name}: the output and the input's gradient are off by {errors}.")
            rounds = [[milliseconds_per_layer(run) for run in (ours, baseline)] for _ in range(options.rounds)]
        own_time, its_time = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{name:8} {own_time:6.2f} ms, plain Flax {its_time:6.2f} ms, ratio {its_time / own_time:.2f}, "
            f"error {max(errors):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
