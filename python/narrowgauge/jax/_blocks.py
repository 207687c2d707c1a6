"""The call of every pass that has products: src/layers/block.h.

For example:

    blocks = Blocks("layernorm_dense", x)
    norm = blocks.add_norm(gamma, beta, "layernorm", False, 1e-6)
    linear = blocks.add_linear(kernel, bias, quantizer_set)
    (y,) = blocks.run([Block((linear,), norm)])
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from narrowgauge import _arguments, _specs
from narrowgauge.jax import _manual, _norms, _scaling, _shared_scales
from narrowgauge.jax._quantized_call import QuantizedCall, Table
from narrowgauge.jax.quantize._quantizers import Quantizer
from narrowgauge.jax.quantize._sets import QuantizerSet
from narrowgauge.jax.quantize._tensors import ScaledTensor

_WIDE = "float32", "float16", "bfloat16"
_FULL_PRECISION = "highest", "float32", "F32_F32_F32"


def compute_dtype(x: jax.Array) -> str | None:
    """That of `x`, to which a pass converts its parameters. For any other type, the pass says what is wrong."""
    return x.dtype.name if x.dtype.name in _WIDE else None


def allows_tf32(x: jax.Array) -> bool:
    """FP32 products follow `jax.default_matmul_precision`, as JAX's own do."""
    return x.dtype == jnp.float32 and jax.default_matmul_precision.value not in _FULL_PRECISION


class Blocks(QuantizedCall):
    """Add the linear stages in the order in which the blocks hold them."""

    def __init__(self, op: str, x: Any, name: str = "the input", checkpoint_name: str | None = None) -> None:
        super().__init__(op, checkpoint_name)
        self.x = self.add(name, x)
        self._product_tables: tuple[Table, Table] | None = None
        self._has_norm = False

    def add_norm(self, gamma: Any, beta: Any, norm_type: str, zero_centered_gamma: bool, epsilon: float) -> _specs.Norm:
        self._has_norm = True
        return _norms.describe(self, gamma, beta, norm_type, zero_centered_gamma, epsilon)

    def add_linear(
        self, kernel: Any, bias: Any, quantizer_set: QuantizerSet, name: str = "kernel", transposed: bool = True
    ) -> _specs.Linear:
        """`kernel` is [in, out], or [out, in] unless `transposed`. It and its gradient stay as they lie.

        A `ScaledTensor` counts as its matrix.
        """
        is_scaled = isinstance(kernel, ScaledTensor)
        part = kernel._describe_weight(self, name) if is_scaled else _specs.WeightPart(self.add(name, kernel), None)
        weight = _specs.Weight((part,), transposed, False, None)
        return self._linear(weight, () if bias is None else (self.add("bias", bias),), quantizer_set, [kernel])

    def add_side_by_side(
        self, kernels: Sequence[jax.Array], biases: Sequence[jax.Array], quantizer_set: QuantizerSet
    ) -> _specs.Linear:
        """Kernels of [in, out] that are quantized and multiplied as one. Each has a bias, or none has."""
        parts = tuple(_specs.WeightPart(self.add("kernel", kernel), None) for kernel in kernels)
        slots = tuple(self.add("bias", bias) for bias in biases)
        return self._linear(_specs.Weight(parts, True, False, None), slots, quantizer_set, kernels)

    def add_experts(
        self, kernel: Any, bias: Any, quantizer_set: QuantizerSet, group_sizes: Any, transposed: bool = True
    ) -> _specs.Linear:
        """`kernel` is [experts, in, out], or [experts, out, in] unless `transposed`, and `bias` is [experts, out]."""
        slots = self.add_unstacked("kernel", kernel)
        weight = _specs.Weight(tuple(_specs.WeightPart(slot, None) for slot in slots), transposed, False, None)
        biases = () if bias is None else self.add_unstacked("bias", bias)
        return self._linear(weight, biases, quantizer_set, (), _specs.RowCounts(self.add("group_sizes", group_sizes)))

    def _linear(
        self,
        weight: _specs.Weight,
        biases: tuple[int, ...],
        given: QuantizerSet,
        kernels: Sequence[Any],
        row_counts: _specs.RowCounts | None = None,
    ) -> _specs.Linear:
        quantizers = self._quantizers_of(given, row_counts is not None)
        self.checkpoint_names += [each.checkpoint_name for each in (given, *(quantizers or ()))]
        recipe = state = backward_state = noise = backward_noise = None
        index = 0
        if quantizers:
            x, kernel, dgrad = quantizers
            recipe = _specs.Recipe(x.spec, kernel.spec, dgrad.spec, *given.fast_accumulation)
            noise = self.add_noise(self, x if x.spec.stochastic else kernel)
            # Inference needs no key for the gradient, so its absence is left for the backward pass to report.
            backward_noise = self.add_noise(self.backward, dgrad) if dgrad.key is not None else None
            if dgrad.spec.stochastic and dgrad.key is None:
                self.backward_fault = self.lack_of_key()
            if given.amax_axes and "current" in given._scalings():
                if row_counts or self.backward_spec.linears or self._has_norm:
                    raise NotImplementedError(
                        f"{self.op}: quantizer_set has amax_axes {given.amax_axes}, but devices cannot join the amaxes "
                        "that arise inside a pass. Use dense, or leave them out."
                    )
                _manual.check_bound(self.op, "quantizer_set.amax_axes", given.amax_axes)
                recipe, state, backward_state = _shared_scales.add_product(self, self.backward, given, recipe, kernels)
            elif x.delayed:
                groups = len(weight.parts) if row_counts else 1
                for name, quantizer in zip(("x", "kernel", "dgrad"), quantizers, strict=True):
                    _scaling.check_state(self.op, f"quantizer_set.{name}", quantizer, groups)
                self._product_tables = self._product_tables or (self.new_table(self), self.new_table(self.backward))
                forward, backward = self._product_tables
                index = forward.add((x, kernel, None), groups)
                backward.add((dgrad, None), groups)
                state, backward_state = forward.spec, backward.spec
        linears = *self.backward_spec.linears, _specs.LinearBackward(backward_state, (), False, backward_noise)
        self.backward_spec = self.backward_spec._replace(linears=linears)
        return _specs.Linear(weight, biases, state, index, False, False, noise, recipe, row_counts)

    def _quantizers_of(self, given: QuantizerSet, is_grouped: bool) -> tuple[Quantizer, Quantizer, Quantizer] | None:
        if not isinstance(given, QuantizerSet):
            raise TypeError(
                f"{self.op}: quantizer_set is {_arguments.show(given)}. Pass one from QuantizerFactory.create_set, or "
                "noop_quantizer_set."
            )
        kinds = given._scalings()
        if len(set(kinds)) > 1 and (is_grouped or None in kinds or "delayed" in kinds):
            remedy = "one scaling, as grouped products need" if is_grouped else "delayed scaling for all or for none"
            raise ValueError(
                f"{self.op}: quantizer_set has the scalings {kinds} for x, kernel and dgrad. Make all three with one "
                f"recipe, and use {remedy}."
            )
        return (given.x, given.kernel, given.dgrad) if given.x and given.kernel and given.dgrad else None

    def run(self, blocks: Sequence[_specs.Block], sm_margin: _norms.SmMargin = None) -> list[jax.Array]:
        """The last block's output, and then what src/layers/block.h lists."""
        x, (forward, backward) = self.arrays[0], _norms.sm_margins(self.op, sm_margin)
        blocks = [block._replace(forward_sm_margin=forward, backward_sm_margin=backward) for block in blocks]
        return self(_specs.BlocksPass(self.x, tuple(blocks), None, compute_dtype(x), allows_tf32(x)))
