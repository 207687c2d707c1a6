"""Variables for the Flax tests, and the modules' formulas in plain jax.numpy."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn


def shapes_of(module, *arguments, **options):
    """The boxed variables that `init` would make."""
    return jax.eval_shape(lambda: module.init(jax.random.key(0), *arguments, **options))


def random_params(module, *arguments, **options):
    """Made on the host, so that nothing is compiled. None is left at zero or one, where faults could hide."""
    generator = np.random.default_rng(5)

    def draw(path, shaped):
        values = generator.standard_normal(shaped.shape) * (0.15 if "kernel" in path[-1].key else 0.3)
        return (values + (path[-1].key == "scale")).astype(shaped.dtype)

    return jax.tree.map_with_path(draw, nn.unbox(shapes_of(module, *arguments, **options))["params"])


def first_state(module, *arguments, **options):
    """Delayed scaling's collection as `init` makes it, or an empty one."""
    shapes = shapes_of(module, *arguments, **options).get("fp8_metas", {})
    return jax.tree.map_with_path(lambda path, each: np.full(each.shape, "scale" in path[-1].key, each.dtype), shapes)


def norm(params, x, epsilon=1e-6, zero_centered=False):
    if "scale" not in params:
        return x
    centred = x - x.mean(-1, keepdims=True) if "ln_bias" in params else x
    normed = centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + epsilon)
    return normed * (params["scale"] + zero_centered) + params.get("ln_bias", 0)


def dense(params, x, prefix="", lora_factor=1.0, contracted=1):
    y = jnp.tensordot(x, params[f"{prefix}kernel"], contracted) + params.get(f"{prefix}bias", 0)
    if f"{prefix}lora_a_kernel" not in params:
        return y
    narrow = jnp.tensordot(x, params[f"{prefix}lora_a_kernel"], contracted)
    return y + lora_factor * (narrow[..., None] * params[f"{prefix}lora_b_kernel"]).sum(-2)


def mlp(params, normed, functions, lora_factor=1.0):
    hidden = dense(params, normed, "wi_", lora_factor)
    product = math.prod(function(hidden[..., index, :]) for index, function in enumerate(functions))
    return dense(params, product, "wo_", lora_factor)


def rotate(x, windows, method):
    """As complex numbers. `x` is [batch, length, heads, size]."""
    half = x.shape[-1] // 2
    timescales = windows[0] * (windows[1] / windows[0]) ** (np.arange(half) / half)
    turns = np.exp(1j * np.arange(x.shape[1])[:, None, None] / timescales)
    if method == "alternate":
        turned = (x[..., :half] + 1j * x[..., half:]) * turns
        return jnp.concatenate([turned.real, turned.imag], -1)
    turned = (x[..., ::2] + 1j * x[..., 1::2]) * turns
    return jnp.stack([turned.real, turned.imag], -1).reshape(x.shape)


def attend(query, key, value, scale, hidden=False, bias=0, offset=-np.inf):
    """`hidden` and `bias` broadcast to the scores. A query that sees nothing gives zeros."""
    key, value = (each.repeat(query.shape[2] // each.shape[2], 2) for each in (key, value))
    weights = jnp.where(hidden, 0, jnp.exp(jnp.einsum("bqhd,bkhd->bhqk", query, key) * scale + bias))
    totals = weights.sum(-1, keepdims=True) + jnp.exp(offset)
    return jnp.einsum("bhqk,bkhd->bqhd", weights / jnp.where(totals == 0, 1, totals), value)


def band(length, left=-1, right=0):
    """What a window hides."""
    ahead = np.arange(length) - np.arange(length)[:, None]
    return (ahead > right) & (right >= 0) | (-ahead > left) & (left >= 0)


def t5_bucket(ahead, count, farthest, bidirectional):
    """In exact integers: the bucket is the last whose start the distance has reached."""
    count //= 2 if bidirectional else 1
    exact, distance = count // 2, abs(ahead) if bidirectional else max(-ahead, 0)
    wide = count - exact
    reached = [step for step in range(wide) if distance**wide * exact**step >= farthest**step * exact**wide]
    return (exact + reached[-1] if reached else distance) + (count if bidirectional and ahead > 0 else 0)


def t5_bias(table, queries, keys, bidirectional, farthest=128):
    bucket = functools.partial(t5_bucket, count=table.shape[1], farthest=farthest, bidirectional=bidirectional)
    return table[:, np.array([[bucket(key - query) for key in range(keys)] for query in range(queries)])][None]


def transformer_layer(layer, params, x, encoded=None, hidden=False, encoded_hidden=False, functions=(jax.nn.gelu,)):
    """What `layer` computes, without dropout. `hidden` is all that self-attention must not see."""
    if layer.transpose_batch_sequence:
        x, encoded = x.swapaxes(0, 1), None if encoded is None else encoded.swapaxes(0, 1)
    size, alpha = layer.hidden_size // layer.num_attention_heads, layer.low_rank_adaptation_alpha
    project = functools.partial(dense, lora_factor=alpha / layer.low_rank_adaptation_dim if alpha else 1.0)
    normalize = functools.partial(norm, epsilon=layer.layernorm_epsilon, zero_centered=layer.zero_centered_gamma)

    def residual(x, normed):
        return normed if layer.apply_residual_connection_post_layernorm else x

    def attention(own, x, source, hidden, bias):
        normed = normalize(own.get("qkv") or own["query"], x)
        source = normed if source is None else source
        if "qkv" in own:
            parts = jnp.unstack(project(own["qkv"], normed), axis=2)
        elif "kv" in own:
            parts = project(own["query"], normed), *jnp.unstack(project(own["kv"], source), axis=2)
        else:
            parts = project(own["query"], normed), project(own["key"], source), project(own["value"], source)
        query, key, value = (each.reshape(*each.shape[:2], -1, size) for each in parts)
        if layer.enable_rotary_pos_emb:
            options = layer.rotary_pos_emb_windows, layer.rotary_pos_emb_group_method
            query, key = rotate(query, *options), rotate(key, *options)
        offset = {"vanilla": -np.inf, "off_by_one": 0.0}.get(layer.softmax_type)
        offset = own["DotProductAttention_0"]["softmax_offset"] if offset is None else offset
        scale = size**-0.5 if layer.scale_attn_logits else 1
        bias = bias * scale if layer.self_attn_bias_type == "pre_scale_bias" else bias
        heads = attend(query, key, value, scale, hidden, bias, offset)
        return residual(x, normed) + project(own["out"], heads.reshape(*x.shape[:2], -1))

    bias = 0
    if "relpos_bias" in params:
        bias = t5_bias(params["relpos_bias"]["rel_embedding"], x.shape[1], x.shape[1], encoded is None)
    x = attention(params["attention" if encoded is None else "self_attention"], x, None, hidden, bias)
    if encoded is not None:
        x = attention(params["encoder_decoder_attention"], x, encoded, encoded_hidden, 0)
    normed = normalize(params["mlp"], x)
    x = residual(x, normed) + mlp(params["mlp"], normed, functions, project.keywords["lora_factor"])
    x = normalize(params.get("output_layernorm", {}), x)
    return x.swapaxes(0, 1) if layer.transpose_batch_sequence else x
