"""The call of every pass that has products, or quantizes attention: src/layers/block.h, and its state.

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
from narrowgauge.jax import _scaling
from narrowgauge.jax._call import Call
from narrowgauge.jax._operands import Operands, Role
from narrowgauge.jax.quantize._quantizers import Quantizer
from narrowgauge.jax.quantize._sets import AttentionQuantizerSet, QuantizerSet

_WIDE = "float32", "float16", "bfloat16"


def compute_dtype(x: jax.Array) -> str | None:
    """That of `x`, to which a pass converts its parameters. For any other type, the pass says what is wrong."""
    return x.dtype.name if x.dtype.name in _WIDE else None


def allows_tf32(x: jax.Array) -> bool:
    """FP32 products follow `jax.default_matmul_precision`, as JAX's own do."""
    return x.dtype == jnp.float32 and jax.config.jax_default_matmul_precision not in (
        "highest",
        "float32",
        "F32_F32_F32",
    )


def add_norm(
    call: Call, gamma: Any, beta: Any, norm_type: str, zero_centered_gamma: bool, epsilon: float
) -> _specs.Norm:
    op = call.op
    kind = norm_type.lower().strip().replace("-", "").replace("_", "") if isinstance(norm_type, str) else None
    _arguments.choose(
        op, "norm_type", kind if kind in ("layernorm", "rmsnorm") else norm_type, ("layernorm", "rmsnorm")
    )
    if kind == "rmsnorm" and beta is not None:
        raise ValueError(f"{op}: beta is {_arguments.show(beta)}, but RMSNorm has none. Pass None.")
    epsilon = _arguments.number(op, "epsilon", epsilon, least=0)
    slots = call.add("gamma", gamma), call.add_optional("beta", beta)
    return _specs.Norm(kind == "rmsnorm", *slots, epsilon, bool(zero_centered_gamma))


class _Table:
    """A ScaleState, whose arrays are made once all its quantizers are known."""

    def __init__(self, operands: Operands) -> None:
        self._operands, self._index = operands, len(operands.arrays)
        unknown = jnp.zeros(0, jnp.float32)
        self.spec = _specs.ScaleState(
            operands.add("scale", unknown, role=Role.CONSTANT), operands.add("amax_history", unknown, role=Role.GAUGE)
        )
        self.entries: list[Sequence[Quantizer | None]] = []  # Each has a slot for each of these in every group.
        self.groups = 0

    def add(self, quantizers: Sequence[Quantizer | None], groups: int) -> int:
        self.entries.append([each if each and each.delayed else None for each in quantizers])
        self.groups += groups
        return self.groups - groups

    def fill(self, watched: dict[int, _scaling.Watched]) -> None:
        def slots(part: int) -> jax.Array:
            pieces = []
            for entry in self.entries:
                columns = [watched[id(each)][part] if each else None for each in entry]
                unused = jnp.zeros(next(column.shape for column in columns if column is not None), jnp.float32)
                pieces.append(jnp.stack([unused if column is None else column for column in columns], -1).ravel())
            return jnp.concatenate(pieces)

        self._operands.arrays[self._index : self._index + 2] = slots(0), slots(1)[None]


class Blocks(Call):
    """Add the linear stages in the order in which the blocks hold them."""

    def __init__(self, op: str, x: Any, name: str = "the input", checkpoint_name: str | None = None) -> None:
        super().__init__(op, checkpoint_name)
        self.x = self.add(name, x)
        self._tables: list[_Table] = []
        self._product_tables: tuple[_Table, _Table] | None = None

    def add_norm(self, gamma: Any, beta: Any, norm_type: str, zero_centered_gamma: bool, epsilon: float) -> _specs.Norm:
        return add_norm(self, gamma, beta, norm_type, zero_centered_gamma, epsilon)

    def add_dropout(self, name: str, rate: float, key: Any) -> _specs.Dropout | None:
        rate = _arguments.probability(self.op, name, rate)
        return _specs.Dropout(rate, self.add_random_state("the dropout's key", key)) if rate > 0 else None

    def add_linear(
        self, kernel: Any, bias: Any, quantizer_set: QuantizerSet, name: str = "kernel", transposed: bool = True
    ) -> _specs.Linear:
        """`kernel` is [in, out], or [out, in] unless `transposed`. It and its gradient stay as they lie."""
        weight = _specs.Weight((_specs.WeightPart(self.add(name, kernel), None),), transposed, False, None)
        return self._linear(weight, () if bias is None else (self.add("bias", bias),), quantizer_set, None)

    def add_experts(
        self, kernel: Any, bias: Any, quantizer_set: QuantizerSet, group_sizes: Any, transposed: bool = True
    ) -> _specs.Linear:
        """`kernel` is [experts, in, out], or [experts, out, in] unless `transposed`, and `bias` is [experts, out]."""
        slots = self.add_unstacked("kernel", kernel, (0, 2, 1) if transposed else None)
        weight = _specs.Weight(tuple(_specs.WeightPart(slot, None) for slot in slots), False, False, None)
        biases = () if bias is None else self.add_unstacked("bias", bias)
        return self._linear(weight, biases, quantizer_set, _specs.RowCounts(self.add("group_sizes", group_sizes)))

    def _linear(
        self, weight: _specs.Weight, biases: tuple[int, ...], given: QuantizerSet, row_counts: _specs.RowCounts | None
    ) -> _specs.Linear:
        quantizers = self._quantizers_of(given)
        self.checkpoint_name = self.checkpoint_name or given.checkpoint_name
        recipe = state = backward_state = noise = backward_noise = None
        index = 0
        if quantizers:
            x, kernel, dgrad = quantizers
            recipe = _specs.Recipe(x.spec, kernel.spec, dgrad.spec, *given.fast_accumulation)
            noise = self._add_noise(self, x if x.spec.stochastic else kernel)
            # Inference needs no key for the gradient, so its absence is left for the backward pass to report.
            backward_noise = self._add_noise(self.backward, dgrad) if dgrad.key is not None else None
            if dgrad.spec.stochastic and dgrad.key is None:
                self.backward_fault = self._lack_of_key()
            if x.delayed:
                groups = len(weight.parts) if row_counts else 1
                for name, quantizer in zip(("x", "kernel", "dgrad"), quantizers, strict=True):
                    _scaling.check_state(self.op, f"quantizer_set.{name}", quantizer, groups)
                forward, backward = self._product_tables = self._product_tables or self._new_tables()
                index = forward.add((x, kernel, None), groups)
                backward.add((dgrad, None), groups)
                state, backward_state = forward.spec, backward.spec
        linears = *self.backward_spec.linears, _specs.LinearBackward(backward_state, (), False, backward_noise)
        self.backward_spec = self.backward_spec._replace(linears=linears)
        return _specs.Linear(weight, biases, state, index, False, False, noise, recipe, row_counts)

    def _quantizers_of(self, given: QuantizerSet) -> tuple[Quantizer, Quantizer, Quantizer] | None:
        if not isinstance(given, QuantizerSet):
            raise TypeError(
                f"{self.op}: quantizer_set is {_arguments.show(given)}. Pass one from QuantizerFactory.create_set, or "
                "noop_quantizer_set."
            )
        kinds = [each.spec.scaling if each else None for each in (given.x, given.kernel, given.dgrad)]
        if len(set(kinds)) > 1:
            raise ValueError(
                f"{self.op}: quantizer_set has the scalings {kinds} for x, kernel and dgrad. Make all three with one "
                "recipe."
            )
        return (given.x, given.kernel, given.dgrad) if given.x and given.kernel and given.dgrad else None

    def _lack_of_key(self) -> str:
        return (
            f"{self.op}: the recipe rounds stochastically, but quantizer_set has no key. Pass a new one in each step, "
            "as QuantizerFactory.create_set(key=...), or use NVFP4BlockScaling(disable_stochastic_rounding=True)."
        )

    def _add_noise(self, operands: Operands, quantizer: Quantizer) -> _specs.Slot | None:
        if not quantizer.spec.stochastic:
            return None
        if quantizer.key is None:
            raise ValueError(self._lack_of_key())
        return operands.add_random_state("the quantizer's key", quantizer.key)

    def _new_tables(self) -> tuple[_Table, _Table]:
        tables = _Table(self), _Table(self.backward)
        self._tables += tables
        return tables

    def add_fp8_attention(self, given: AttentionQuantizerSet | None) -> _specs.Fp8Attention | None:
        """For the field `fp8` of an attention. src/layers/fp8_attention.h has the slots."""
        if given is None:
            return None
        spec = _specs.Fp8Attention(given.query.spec, given.dout.spec, given.fuses)
        if not given.query.delayed:
            return spec
        for name in ("query", "key", "value", "out", "dout"):
            _scaling.check_state(self.op, f"quantizer_set.{name}", getattr(given, name), 1)
        forward, backward = self._new_tables()
        forward.add((given.query, given.key, given.value, given.out), 1)
        backward.add((None, None, None, given.dout), 1)
        states = self.backward_spec.attention_states
        self.backward_spec = self.backward_spec._replace(attention_states=(*states, backward.spec))
        return spec._replace(state=forward.spec, state_index=len(states))

    def __call__(self, spec: tuple[Any, ...]) -> list[jax.Array]:
        if self._tables:
            found = {id(each): each for table in self._tables for entry in table.entries for each in entry if each}
            watched = dict(zip(found, _scaling.watch(list(found.values())), strict=True))
            for table in self._tables:
                table.fill(watched)
        return super().__call__(spec)

    def run(self, blocks: Sequence[_specs.Block]) -> list[jax.Array]:
        """The last block's output, and then what src/layers/block.h lists."""
        x = self.arrays[0]
        return self(_specs.BlocksPass(self.x, tuple(blocks), None, compute_dtype(x), allows_tf32(x)))
