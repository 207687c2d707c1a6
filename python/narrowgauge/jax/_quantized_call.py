"""A call whose pass quantizes, and so needs delayed scaling's state and the noise of stochastic rounding."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from narrowgauge import _specs
from narrowgauge._specs import chain
from narrowgauge.jax import _scaling, _sole_use
from narrowgauge.jax._call import Call
from narrowgauge.jax._operands import Operands, Role
from narrowgauge.jax.quantize._quantizers import Quantizer, checked_quantizer, usable_scale
from narrowgauge.jax.quantize._sets import AttentionQuantizerSet


class Table:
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

    def fill(self, watched: Iterator[_scaling.Watched]) -> None:
        """Takes one for each of its quantizers, in order."""
        entries = [[next(watched) if each else None for each in entry] for entry in self.entries]

        def slots(part: int) -> jax.Array:
            pieces = []
            for entry in entries:
                columns = [each[part] if each else None for each in entry]
                unused = jnp.zeros(next(column.shape for column in columns if column is not None), jnp.float32)
                pieces.append(jnp.stack([unused if column is None else column for column in columns], -1).ravel())
            return jnp.concatenate(pieces)

        self._operands.arrays[self._index : self._index + 2] = usable_scale(slots(0)), slots(1)[None]


class QuantizedCall(Call):
    def __init__(self, op: str, checkpoint_name: str | None = None) -> None:
        super().__init__(op, checkpoint_name)
        self._tables: list[Table] = []

    def lack_of_key(self) -> str:
        return (
            f"{self.op}: the recipe rounds stochastically, but the quantizer has no key. Pass a new one in each step, "
            "as QuantizerFactory.create_set(key=...) or a Flax module's rngs={'sr_rng': ...}, or use "
            "NVFP4BlockScaling(disable_stochastic_rounding=True)."
        )

    def add_noise(self, operands: Operands, quantizer: Quantizer) -> _specs.Slot | None:
        if not quantizer.spec.stochastic:
            return None
        if quantizer.key is None:
            raise ValueError(self.lack_of_key())
        return operands.add_random_state("the quantizer's key", quantizer.key)

    def new_table(self, operands: Operands) -> Table:
        self._tables.append(Table(operands))
        return self._tables[-1]

    def add_rounding(self, quantizer: Quantizer | None) -> list[chain.Stage]:
        """The stage of a chain, if any, that rounds to the values which `quantizer` keeps. Gradients pass through."""
        if quantizer is None:
            return []
        state = None
        if checked_quantizer(self.op, quantizer).delayed:
            _scaling.check_state(self.op, "quantizer", quantizer, 1)
            table = self.new_table(self)
            table.add((quantizer,), 1)
            state = table.spec
        self.checkpoint_names.append(quantizer.checkpoint_name)
        options = chain.Quantize(quantizer.spec, _specs.UNQUANTIZED, state, self.add_noise(self, quantizer))
        return [chain.stage(self.op, options)]

    def add_fp8_attention(self, given: AttentionQuantizerSet | None) -> _specs.Fp8Attention | None:
        """For the field `fp8` of an attention. src/layers/fp8_attention.h has the slots."""
        if given is None:
            return None
        if not isinstance(given, AttentionQuantizerSet):
            raise TypeError(
                f"{self.op}: quantizer_set is of type {type(given).__name__}. Pass one from "
                "QuantizerFactory.create_attention_set, or None."
            )
        self.checkpoint_names += [getattr(given, name).checkpoint_name for name in given._NAMES]
        spec = _specs.Fp8Attention(given.query.spec, given.dout.spec, given.fuses)
        if not given.query.delayed:
            return spec
        for name in ("query", "key", "value", "out", "dout"):
            _scaling.check_state(self.op, f"quantizer_set.{name}", getattr(given, name), 1)
        forward, backward = self.new_table(self), self.new_table(self.backward)
        forward.add((given.query, given.key, given.value, given.out), 1)
        backward.add((None, None, None, given.dout), 1)
        states = self.backward_spec.attention_states
        self.backward_spec = self.backward_spec._replace(attention_states=(*states, backward.spec))
        return spec._replace(state=forward.spec, state_index=len(states))

    def __call__(self, spec: tuple[Any, ...]) -> list[jax.Array]:
        if self._tables:
            found = [each for table in self._tables for entry in table.entries for each in entry if each]
            watched = iter(_scaling.watch(_sole_use.guarded(self.op, found)))
            for table in self._tables:
                table.fill(watched)
        return super().__call__(spec)
