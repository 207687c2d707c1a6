"""Depthwise convolutions and the Hyena mixers, with the arguments and meanings of those in `narrowgauge.torch`.

`x` is [batch, channels, length]. A filter is [groups, taps] in `tap_order`, with a row for every channel or for each
of some equal groups of them. With `return_state` the result is `(y, state)`, and passing that state as the next call's
`initial_state` continues the sequence. Gradients flow through both.

`cu_seqlens` stays on the device. Invalid offsets raise on the CPU, and on a GPU make every result NaN.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax

from narrowgauge import _arguments
from narrowgauge._conv import TapOrder, is_correlation, is_silu, modal_state
from narrowgauge._specs.conv import B2bConvPass, ConvPass, ConvUpdatePass
from narrowgauge._specs.fft_conv import CausalFftConvPass, CentredFftConvPass, PackedFftConvPass
from narrowgauge._specs.modal import ImplicitFilterPass, ModalMixerPass
from narrowgauge._specs.rearrange import RearrangePass
from narrowgauge.jax._call import Call
from narrowgauge.jax._depthwise import sharded
from narrowgauge.jax._operands import Role, as_array

__all__ = [
    "b2b_causal_conv1d",
    "causal_conv",
    "causal_conv1d",
    "causal_conv1d_update",
    "fft_causal_conv1d",
    "fft_conv1d",
    "fft_conv2d",
    "implicit_filter",
    "modal_mixer",
    "packed_fft_causal_conv1d",
    "rearrange",
]

# Which of the two it is depends on `return_state`.
_Results = jax.Array | Any


def _run(call: Call, spec: ConvPass | B2bConvPass) -> _Results:
    results = call(spec)
    return tuple(results) if spec.return_state else results[0]


def _signal(given: Mapping[str, Any]) -> str:
    return "b.c" if given.get("channels_last") else "bc."


def _step(given: Mapping[str, Any]) -> str:
    """Rows of a pool of states may serve any sequence, so the batch is then whole."""
    return ("bc." if given.get("state_indices") is None else ".c.")[: getattr(given["x"], "ndim", 0)]


def _packed(given: Mapping[str, Any]) -> str:
    return ".c." if getattr(given["x"], "ndim", 0) == 3 else "c."


def _reversible(is_result: bool, given: Mapping[str, Any]) -> str:
    return ".bc" if bool(given["bhl_to_lbh"]) == is_result else "bc."


@sharded(_signal, x=_signal, weight="c.", bias="c", seq_idx="b.", initial_state="bc.")
def causal_conv1d(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    tap_order: TapOrder,
    activation: str | None = None,
    seq_idx: jax.Array | None = None,
    cu_seqlens: jax.Array | None = None,
    initial_state: jax.Array | None = None,
    return_state: bool = False,
    channels_last: bool = False,
) -> _Results:
    """activation(conv(x, weight) + bias), as a direct sum. The state is [batch, channels, taps - 1].

    Packed sequences are given by `seq_idx`, integers [batch, length], or by `cu_seqlens` for a batch of 1. With
    `channels_last`, `x` and `y` are [batch, length, channels], and neither is copied.
    """
    op = "causal_conv1d"
    call = Call(op)
    swaps = bool(channels_last) and as_array(op, "x", x).ndim == 3  # The pass refuses any other rank.
    spec = ConvPass(
        call.add("x", x, (0, 2, 1) if swaps else None),
        call.add("weight", weight),
        call.add_optional("initial_state", initial_state),
        is_correlation(op, tap_order),
        bool(return_state),
        call.add_optional("bias", bias),
        call.add_optional("seq_idx", seq_idx),
        call.add_optional("cu_seqlens", cu_seqlens),
        is_silu(op, activation),
    )
    y, *state = call(spec)
    y = y.mT if swaps else y
    return (y, *state) if return_state else y


@sharded("bc.", x="bc.", weight="c.", initial_state="bc.")
def causal_conv(
    x: jax.Array,
    weight: jax.Array,
    *,
    tap_order: TapOrder,
    initial_state: jax.Array | None = None,
    return_state: bool = False,
) -> _Results:
    """conv(x, weight), by the fastest algorithm for its width and length. The state is [batch, channels, taps - 1]."""
    call = Call("causal_conv")
    slots = call.add("x", x), call.add("weight", weight), call.add_optional("initial_state", initial_state)
    return _run(call, ConvPass(*slots, is_correlation(call.op, tap_order), bool(return_state), any_width=True))


@sharded("bc.", x="bt.", projection_weight="c.", mixer_weight="c.", skip="c", initial_state="bc.")
def b2b_causal_conv1d(
    x: jax.Array,
    projection_weight: jax.Array,
    mixer_weight: jax.Array,
    skip: jax.Array | None = None,
    *,
    tap_order: TapOrder,
    initial_state: jax.Array | None = None,
    return_state: bool = False,
) -> _Results:
    """The short and medium Hyena mixers, from [batch, 3 * channels, length] to [batch, channels, length]."""
    call = Call("b2b_causal_conv1d")
    spec = B2bConvPass(
        call.add("x", x),
        call.add("projection_weight", projection_weight),
        call.add("mixer_weight", mixer_weight),
        call.add_optional("skip", skip),
        call.add_optional("initial_state", initial_state),
        is_correlation(call.op, tap_order),
        bool(return_state),
    )
    return _run(call, spec)


@sharded(_step, x=_step, state="bc.", weight="c.", bias="c", positions="b")
def causal_conv1d_update(
    x: jax.Array,
    state: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    tap_order: TapOrder,
    activation: str | None = None,
    positions: jax.Array | None = None,
    state_indices: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`causal_conv1d` for decoding, without a gradient.

    It returns `y` and the new state, which takes the old one's memory wherever XLA can give that up.
    """
    call = Call("causal_conv1d_update")
    spec = ConvUpdatePass(
        call.add_constant("x", x),
        call.add("state", state, role=Role.STATE),
        call.add_constant("weight", weight),
        call.add_optional("bias", bias, role=Role.CONSTANT),
        call.add_optional("positions", positions),
        call.add_optional("state_indices", state_indices),
        is_correlation(call.op, tap_order),
        is_silu(call.op, activation),
    )
    y, new_state = call(spec)
    return y, new_state


@sharded("bc.", x="bc.", weight="c.")
def fft_causal_conv1d(x: jax.Array, weight: jax.Array, *, tap_order: TapOrder) -> jax.Array:
    """The causal convolution by FFT, for long filters."""
    call = Call("fft_causal_conv1d")
    return call(CausalFftConvPass(call.add("x", x), call.add("weight", weight), is_correlation(call.op, tap_order)))[0]


@sharded(_packed, x=_packed, weight="c.")
def packed_fft_causal_conv1d(
    x: jax.Array, weight: jax.Array, cu_seqlens: jax.Array, max_seqlen: int | None = None, *, tap_order: TapOrder
) -> jax.Array:
    """`fft_causal_conv1d` of each sequence of `x`, [channels, tokens] or [1, channels, tokens], by itself.

    `max_seqlen` bounds the lengths, and so the size of the transforms.
    """
    call = Call("packed_fft_causal_conv1d")
    slots = call.add("x", x), call.add("weight", weight), call.add("cu_seqlens", cu_seqlens)
    most_length = None if max_seqlen is None else _arguments.count(call.op, "max_seqlen", max_seqlen)
    return call(PackedFftConvPass(*slots, most_length, is_correlation(call.op, tap_order)))[0]


@sharded("bc.", x="bc.", weight="bc.")
def fft_conv1d(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The centred convolution. `weight` is [groups, taps], or [batch, groups, taps] for a filter for each sample."""
    call = Call("fft_conv1d")
    return call(CentredFftConvPass(call.add("x", x), call.add("weight", weight), 1))[0]


@sharded("bc..", x="bc..", weight="bc..")
def fft_conv2d(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`fft_conv1d` along both axes of `x`, [batch, channels, height, width]."""
    call = Call("fft_conv2d")
    return call(CentredFftConvPass(call.add("x", x), call.add("weight", weight), 2))[0]


@sharded("bc.", x="bt.", projection_weight="c.", log_poles="c.", residues="c.", skip="c", initial_state="bc.")
def modal_mixer(
    x: jax.Array,
    projection_weight: jax.Array,
    log_poles: jax.Array,
    residues: jax.Array,
    skip: jax.Array | None = None,
    *,
    tap_order: TapOrder,
    initial_state: tuple[jax.Array, jax.Array] | None = None,
    return_state: bool = False,
) -> _Results:
    """The long Hyena mixer, whose filter is `implicit_filter(log_poles, residues, length)` and is never stored.

    A state is a pair: the last samples of `x`, and the modes' values.
    """
    call = Call("modal_mixer")
    spec = ModalMixerPass(
        call.add("x", x),
        call.add("projection_weight", projection_weight),
        call.add("log_poles", log_poles),
        call.add("residues", residues),
        call.add_optional("skip", skip),
        *modal_state(call, initial_state),
        is_correlation(call.op, tap_order),
        bool(return_state),
    )
    y, *state = call(spec)
    return (y, tuple(state)) if return_state else y


@sharded("c.", log_poles="c.", residues="c.")
def implicit_filter(log_poles: jax.Array, residues: jax.Array, length: int) -> jax.Array:
    """h[d, t] = sum over s of residues[d, s] * exp(log_poles[d, s] * t), for t from 0 to length - 1."""
    call = Call("implicit_filter")
    slots = call.add("log_poles", log_poles), call.add("residues", residues)
    return call(ImplicitFilterPass(*slots, _arguments.count(call.op, "length", length)))[0]


@sharded(functools.partial(_reversible, True), x=functools.partial(_reversible, False))
def rearrange(x: jax.Array, bhl_to_lbh: bool) -> jax.Array:
    """From [batch, channels, length] to [length, batch, channels], or else the reverse."""
    call = Call("rearrange")
    _arguments.choose(call.op, "bhl_to_lbh", bhl_to_lbh, (True, False))
    return call(RearrangePass(call.add("x", x), bool(bhl_to_lbh)))[0]
