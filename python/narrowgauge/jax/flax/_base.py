"""Quantizers whose state is a Flax collection."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import linen as nn

from narrowgauge._delayed_scaling import VERSION_KEY
from narrowgauge._modes import checked_recipe
from narrowgauge.jax._autocast import NVTE_FP8_COLLECTION_NAME
from narrowgauge.jax.dense import dense
from narrowgauge.jax.quantize import AttentionQuantizerSet, QuantizerFactory, QuantizerSet
from narrowgauge.jax.quantize._sets import refuse_version
from narrowgauge.recipe import Recipe

_ROUNDING_STREAM = "sr_rng"

Set = TypeVar("Set", QuantizerSet, AttentionQuantizerSet)


def with_variables(module: nn.Module, quantizers: Set, postfix: str = "", collection: str | None = None) -> Set:
    """The quantizers with the state that `module` holds. It gains what it lacks, if the collection is mutable."""
    collection, state = collection or NVTE_FP8_COLLECTION_NAME, {}
    if module.has_variable(collection, VERSION_KEY):
        refuse_version(type(module).__name__, "/".join((collection, *module.path, VERSION_KEY)))
    for name, first in quantizers.state(postfix).items():
        if not (module.has_variable(collection, name) or module.is_mutable_collection(collection)):
            raise ValueError(
                f"{type(module).__name__}: the recipe is DelayedScaling, but the variables lack "
                f"{'/'.join((collection, *module.path, name))}. Call init under the same autocast, and pass all the "
                "collections that it returns."
            )
        state[name] = module.variable(collection, name, jax.numpy.asarray, first).value
    return quantizers.with_state(state, postfix)


class TransformerEngineBase(nn.Module):
    """The base of modules that have quantized products."""

    def generate_quantizer_set(
        self,
        postfix: str = "",
        variable_collection: str | None = None,
        quantization_checkpoint_name: str | None = None,
        fp8_recipe: Recipe | None = None,
        n_groups: int | None = None,
    ) -> QuantizerSet:
        """The quantizers of one product, under `fp8_recipe` or else the enclosing `autocast`.

        Delayed scaling's state becomes this module's variables, such as `x{postfix}_scale`, in `variable_collection`
        or "fp8_metas". Their gradient is their next value. Stochastic rounding draws from the stream "sr_rng",
        or without one from "params", as Flax's own modules do.
        """
        # A draw from "params" during `init` would change the parameters that follow.
        has_key = self.has_rng(_ROUNDING_STREAM) or (self.has_rng("params") and not self.is_initializing())
        quantizers: QuantizerSet = QuantizerFactory.create_set(
            fp8_recipe=fp8_recipe,
            n_groups=n_groups,
            checkpoint_name=quantization_checkpoint_name,
            key=self.make_rng(_ROUNDING_STREAM) if has_key else None,
        )
        return with_variables(self, quantizers, postfix, variable_collection)


def make_dot_general_cls(quantization_recipe: Recipe | None = None) -> Callable[[], nn.Module]:
    """For `dot_general_cls` of Flax's own `Dense` and `DenseGeneral`, whose products it quantizes.

    Without a recipe they follow the enclosing `autocast`.
    """
    if quantization_recipe is not None:
        checked_recipe("make_dot_general_cls", "quantization_recipe", quantization_recipe)

    class DotGeneral(TransformerEngineBase):
        @nn.compact
        def __call__(
            self,
            x: jax.Array,
            kernel: jax.Array,
            dimension_numbers: Any,
            precision: Any = None,
            preferred_element_type: Any = None,
        ) -> jax.Array:
            contracted, batched = dimension_numbers
            for name, value, is_met in (
                ("the batch in dimension_numbers", batched, not any(map(len, batched))),
                ("precision", precision, precision is None),
                ("preferred_element_type", preferred_element_type, preferred_element_type in (None, x.dtype)),
            ):
                if not is_met:
                    raise NotImplementedError(f"DotGeneral: {name} is {value!r}, which is not supported. Leave it out.")
            quantizers = self.generate_quantizer_set(fp8_recipe=quantization_recipe)
            return dense(x, kernel, contracting_dims=contracted, quantizer_set=quantizers)

    return DotGeneral
