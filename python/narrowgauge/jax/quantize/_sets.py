"""The quantizers of a product or of an attention, and where they come from."""

import dataclasses
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NoReturn, Self

import jax
import jax.numpy as jnp

from narrowgauge import _arguments, _specs
from narrowgauge._delayed_scaling import VERSION_KEY
from narrowgauge._modes import checked_recipe
from narrowgauge.jax import _autocast
from narrowgauge.jax.quantize import _custom
from narrowgauge.jax.quantize._quantizers import Quantizer, ScalingMode
from narrowgauge.recipe import CustomRecipe, DelayedScaling, Recipe

_STATE = "scale", "amax_history"


def refuse_version(op: str, name: str) -> NoReturn:
    """Version 1 has Transformer Engine's tree, and so no such entry. Under `jit` a later one's value cannot be read."""
    raise ValueError(
        f"{op}: the state has {name}, so its version is newer than 1, which this release reads. Upgrade narrowgauge."
    )


class _Named:
    """Gives the state of a set's quantizers the names that it has in a Flax collection."""

    _NAMES: ClassVar[Mapping[str, str]]  # By attribute.

    def _stateful(self) -> dict[str, Quantizer]:
        return {name: each for name in self._NAMES if (each := getattr(self, name)) is not None and each.delayed}

    def state(self, postfix: str = "") -> dict[str, jax.Array]:
        """Such as `x{postfix}_scale` and `x{postfix}_amax_history`. Only delayed scaling has any."""
        return {
            f"{self._NAMES[name]}{postfix}_{part}": getattr(quantizer, part)
            for name, quantizer in self._stateful().items()
            for part in _STATE
        }

    def with_state(self, state: Mapping[str, Any], postfix: str = "") -> Self:
        """The same quantizers with the arrays of `state`, which is named as by `state()`."""
        if VERSION_KEY in state:
            refuse_version("with_state", VERSION_KEY)
        if missing := [name for name in self.state(postfix) if name not in state]:
            raise ValueError(f"with_state: state has {sorted(state)}, and lacks {missing}. Start from state().")
        changed = {
            name: dataclasses.replace(each, **{part: state[f"{self._NAMES[name]}{postfix}_{part}"] for part in _STATE})
            for name, each in self._stateful().items()
        }
        return dataclasses.replace(self, **changed)  # type: ignore[type-var]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizerSet(_Named):
    """For a product's input, its kernel, and the gradient of its output. With none, it is unquantized."""

    _NAMES: ClassVar = {"x": "x", "kernel": "kernel", "dgrad": "grad"}

    x: Quantizer | None = None
    kernel: Quantizer | None = None
    dgrad: Quantizer | None = None
    _: KW_ONLY
    # Whether the forward product, the input's gradient and the kernel's go without a split accumulator.
    fast_accumulation: tuple[bool, bool, bool] = field(default=(False, False, False), metadata={"static": True})
    checkpoint_name: str | None = field(default=None, metadata={"static": True})
    # Of an enclosing `shard_map` or `vmap`, the axes along which `dense` gives current scaling the amax of all.
    amax_axes: tuple[Any, ...] = field(default=(), metadata={"static": True})

    def _scalings(self) -> list[str | None]:
        return [each.spec.scaling if each else None for each in (self.x, self.kernel, self.dgrad)]


noop_quantizer_set = QuantizerSet()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionQuantizerSet(_Named):
    """For attention under a recipe with `fp8_dpa` or `fp8_mha`."""

    _NAMES: ClassVar = {"query": "query", "key": "key", "value": "value", "out": "out", "dout": "out_grad"}

    query: Quantizer
    key: Quantizer
    value: Quantizer
    out: Quantizer
    dout: Quantizer
    fuses: bool = field(default=False, metadata={"static": True})


def _recipe_or_current(op: str, recipe: Recipe | None) -> Recipe | None:
    return _autocast.current_recipe() if recipe is None else checked_recipe(op, "fp8_recipe", recipe)


class QuantizerFactory:
    """Makes quantizers in their first state. Without `fp8_recipe`, sets follow the enclosing `autocast`."""

    @staticmethod
    def create(n_quantizers: int = 1, *, scaling_mode: ScalingMode, q_dtype: Any = None) -> Any:
        """One quantizer, or a tuple of them. NO_SCALING gives None. `q_dtype` is E4M3 by default, or NVFP4's own."""
        op = "QuantizerFactory.create"
        count = _arguments.count(op, "n_quantizers", n_quantizers, least=1)
        _arguments.choose(op, "scaling_mode", scaling_mode, tuple(ScalingMode))
        scaling, square = scaling_mode.value
        formats = ("float4_e2m1fn",) if scaling == "nvfp4" else ("float8_e4m3fn", "float8_e5m2")
        dtype = formats[0] if q_dtype is None else jnp.dtype(q_dtype).name
        _arguments.choose(op, "q_dtype", dtype, formats)
        spec = _specs.Quantizer(scaling, dtype, power_of_two=scaling == "block", square=square)
        current = _autocast.current_recipe()
        delayed = (
            (current if isinstance(current, DelayedScaling) else DelayedScaling()) if scaling == "delayed" else None
        )
        made = tuple(None if scaling == "none" else Quantizer._new(spec, delayed) for _ in range(count))
        return made[0] if count == 1 else made

    @staticmethod
    def create_set(
        n_quantizer_sets: int = 1,
        *,
        fp8_recipe: Recipe | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
        key: jax.Array | None = None,
    ) -> Any:
        """One set, or a tuple of them. `n_groups` is for `grouped_dense`, and `key` for stochastic rounding."""
        op = "QuantizerFactory.create_set"
        count = _arguments.count(op, "n_quantizer_sets", n_quantizer_sets, least=1)
        groups = None if n_groups is None else _arguments.count(op, "n_groups", n_groups, least=1)
        recipe = _recipe_or_current(op, fp8_recipe)

        def new_set(recipe: Recipe, index: int) -> QuantizerSet:
            if isinstance(recipe, CustomRecipe):
                models = _custom.quantizers_of(recipe)
                spec = recipe._product_spec(*(model.spec for model in models))
            else:
                spec = recipe._spec()
                delayed = recipe if isinstance(recipe, DelayedScaling) else None
                models = [Quantizer(operand, delayed) for operand in spec[:3]]

            def new(role: int) -> Quantizer:
                model = models[role]
                own = model.key
                if model.spec.stochastic and key is not None:
                    own = jax.random.fold_in(key, 3 * index + role)
                made = Quantizer._new(model.spec, model.delayed, groups, own)
                return dataclasses.replace(made, checkpoint_name=model.checkpoint_name)

            return QuantizerSet(new(0), new(1), new(2), fast_accumulation=spec[3:], checkpoint_name=checkpoint_name)

        sets = tuple(new_set(recipe, index) if recipe else noop_quantizer_set for index in range(count))
        return sets[0] if count == 1 else sets

    @staticmethod
    def create_attention_set(fp8_recipe: Recipe | None = None) -> AttentionQuantizerSet | None:
        """None unless the recipe has `fp8_dpa` or `fp8_mha`."""
        recipe = _recipe_or_current("QuantizerFactory.create_attention_set", fp8_recipe)
        spec = recipe._attention_spec() if recipe else None
        if spec is None:
            return None
        query, key, value, out = (Quantizer._new(spec.input, recipe) for _ in range(4))
        return AttentionQuantizerSet(query, key, value, out, Quantizer._new(spec.grad_output, recipe), spec.fuses)
