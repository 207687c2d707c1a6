"""Trains the model of task.py in FP8 under JAX and Flax.

python examples/genome/with_flax.py --recipe delayed
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import task
from flax import linen as nn

import narrowgauge.jax as ng

Tree = dict[str, Any]


class Model(nn.Module):
    @nn.compact
    def __call__(self, bases: jax.Array) -> jax.Array:
        x = nn.Embed(task.BASES, task.HIDDEN, name="embedding")(bases)
        for index in range(task.LAYERS):
            x = ng.flax.TransformerLayer(
                task.HIDDEN,
                task.FFN,
                task.HEADS,
                layernorm_type="rmsnorm",
                layernorm_epsilon=task.EPSILON,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                mlp_activations=("silu", "linear"),
                enable_relative_embedding=False,
                enable_rotary_pos_emb=True,
                rotary_pos_emb_group_method="alternate",
                scale_attn_logits=True,
                name=f"layers.{index}",
            )(x)
        x = ng.flax.LayerNorm(task.EPSILON, "rmsnorm", name="norm")(x)
        return nn.Dense(task.BASES, use_bias=False, name="head")(x)


def initial_params() -> Tree:
    """The task's weights by Flax's names. A kernel is [inputs, *outputs]."""
    weights = task.initial_weights()
    params: Tree = {
        "embedding": {"embedding": weights["embedding.weight"]},
        "norm": {"scale": weights["norm.weight"]},
        "head": {"kernel": weights["head.weight"].T},
    }
    for index in range(task.LAYERS):
        attention, mlp = f"layers.{index}.self_attention", f"layers.{index}.layernorm_mlp"
        params[f"layers.{index}"] = {
            "attention": {
                "qkv": {
                    "scale": weights[f"{attention}.layernorm_qkv.layer_norm_weight"],
                    "kernel": weights[f"{attention}.layernorm_qkv.weight"].T.reshape(task.HIDDEN, 3, -1),
                },
                "out": {"kernel": weights[f"{attention}.proj.weight"].T},
            },
            "mlp": {
                "scale": weights[f"{mlp}.layer_norm_weight"],
                "wi_kernel": weights[f"{mlp}.fc1_weight"].T.reshape(task.HIDDEN, 2, -1),
                "wo_kernel": weights[f"{mlp}.fc2_weight"].T,
            },
        }
    return params


def loss_on(params: Tree, scales: Tree, bases: jax.Array, key: jax.Array) -> jax.Array:
    """`key` is for NVFP4's stochastic rounding."""
    logits = Model().apply({"params": params, "fp8_metas": scales}, bases[:, :-1], rngs={"sr_rng": key})
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, bases[:, 1:]))


def main() -> None:
    options = task.parse_options(__doc__)
    recipe, adam, key = task.RECIPES[options.recipe], optax.scale_by_adam(), jax.random.key(0)

    @jax.jit
    def update(params: Tree, scales: Tree, moments: Any, bases: jax.Array, rate: float) -> tuple[Any, ...]:
        # The gradient of delayed scaling's state is its next value.
        loss, (gradients, scales) = jax.value_and_grad(loss_on, (0, 1))(
            params, scales, bases, jax.random.fold_in(key, moments.count)
        )
        directions, moments = adam.update(gradients, moments)
        return loss, optax.tree.add_scale(params, -rate, directions), scales, moments

    def train_step(batch: np.ndarray, learning_rate: float) -> float:
        nonlocal params, scales, moments
        loss, params, scales, moments = update(params, scales, moments, batch, learning_rate)
        return float(loss)

    with ng.autocast(enabled=recipe is not None, recipe=recipe):
        params = initial_params()
        scales = jax.jit(lambda: Model().init(key, jnp.zeros((1, 1), int)).get("fp8_metas", {}))()
        moments = jax.jit(adam.init)(params)
        evaluate = jax.jit(loss_on)
        task.run(options, train_step, lambda batch: float(evaluate(params, scales, batch, key)))


if __name__ == "__main__":
    main()
