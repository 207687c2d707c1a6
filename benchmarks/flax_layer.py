"""Times the large layer under Flax, forward and backward, on a GPU. docs/performance.md has the results.

The baseline is the same layer in plain jitted BF16 Flax, with fused QKV and gate/up kernels and cuDNN attention.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

import narrowgauge.jax as ng

HIDDEN, FFN, HEADS, KV_HEADS, SIZE = 4096, 14336, 32, 8, 128
BATCH, LENGTH, LAYERS = 2, 4096, 4
BF16 = jnp.bfloat16
# Each with the relative L2 distance from the baseline that its output and input gradient may have.
RECIPES = {
    "delayed": (ng.recipe.DelayedScaling(), 0.3),
    "current": (ng.recipe.Float8CurrentScaling(), 0.3),
    "bf16": (None, 0.03),
}

Tree = dict[str, Any]


class PlainLayer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, use_bias=False, dtype=BF16)
        heads = dense((HEADS + 2 * KV_HEADS) * SIZE, name="qkv")(nn.RMSNorm()(x)).reshape(BATCH, LENGTH, -1, SIZE)
        query, key, value = jnp.split(heads, [HEADS, HEADS + KV_HEADS], 2)
        mixed = jax.nn.dot_product_attention(rotate(query), rotate(key), value, is_causal=True, implementation="cudnn")
        x += dense(HIDDEN, name="out")(mixed.reshape(x.shape))
        gate, up = jnp.split(dense(2 * FFN, name="wi")(nn.RMSNorm()(x)), 2, -1)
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


def step(layer: nn.Module, variables: Sequence[Tree], x: jax.Array, upstream: jax.Array) -> Any:
    """The stack's output, and the gradients of its variables and its input."""
    y, pull = jax.vjp(
        lambda variables, x: functools.reduce(lambda x, own: layer.apply(own, x), variables, x), variables, x
    )
    return y, *pull(upstream)


@jax.jit
def distance(ours: jax.Array, theirs: jax.Array) -> jax.Array:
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


@jax.jit
def random_inputs(key: jax.Array) -> tuple[Tree, jax.Array, jax.Array]:
    """A plain layer's variables, an input and an incoming gradient. JAX draws without bias only in FP32."""
    x, upstream = jax.random.normal(key, (2, BATCH, LENGTH, HIDDEN))
    return jax.tree.map(lambda each: each.astype(BF16), (PlainLayer().init(key, x), x, upstream))  # type: ignore[no-any-return]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.error("JAX has no GPU. Run `pip install 'jax[cuda13]'` on a machine that has one.")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print("| Recipe | Our time | Plain Flax | Ratio | Distance |\n|---|---|---|---|---|", flush=True)

    keys = jax.random.split(jax.random.key(0, impl="rbg"), LAYERS)
    plain, (x, *_), (upstream, *_) = zip(*map(random_inputs, keys), strict=True)
    params = [as_ours(own["params"]) for own in plain]
    baseline = functools.partial(jax.jit(functools.partial(step, PlainLayer())), plain, x, upstream)
    expected, wrong = baseline()[::2], []

    for name in options.recipes:
        recipe, tolerance = RECIPES[name]
        with ng.autocast(enabled=recipe is not None, recipe=recipe):
            state = jax.jit(lambda key, x: OUR_LAYER.init(key, x).get("fp8_metas", {}))(keys[0], x)
            variables = [{"params": own, "fp8_metas": state} for own in params]
            ours = functools.partial(jax.jit(functools.partial(step, OUR_LAYER)), variables, x, upstream)
            for _ in range(2):  # The scales settle.
                for own, gradients in zip(variables, ours()[1], strict=True):
                    own["fp8_metas"] = gradients["fp8_metas"]
            distances = [float(each) for each in map(distance, ours()[::2], expected)]
            wrong += [] if all(each < tolerance for each in distances) else [name]
            rounds = [[milliseconds_per_layer(run) for run in (ours, baseline)] for _ in range(options.rounds)]
        our_time, its_time = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"| {name} | {our_time:.2f} | {its_time:.2f} | {its_time / our_time:.2f} | {max(distances):.3f} |",
            flush=True,
        )
    if wrong:
        raise SystemExit(f"These are too far from the baseline, so their times mean nothing: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
