"""The convolutions and mixers, against sums in jax.numpy and float64."""

import jax
import jax.numpy as jnp
import numpy as np

from narrowgauge.jax import conv
from support.jax_arrays import assert_close, assert_equal, assert_matches_float64, normal

OFFSETS = np.int32([0, 4, 4, 11])
IDS = np.repeat(np.arange(3, dtype=np.int32), np.diff(OFFSETS))


def toeplitz(length, taps, shift=0):
    """[taps, outputs, inputs]"""
    return np.stack([np.eye(length, k=shift - tap) for tap in range(taps)])


def fir(x, weight, shift=0, together=1):
    weight = jnp.repeat(weight, x.shape[1] // len(weight), 0)
    return jnp.einsum("dj,jts,bds->bdt", weight, toeplitz(x.shape[-1], weight.shape[1], shift) * together, x)


def mixer(x, projection, weight, skip):
    projected = fir(x, projection)
    product = projected[:, 1::3] * projected[:, 2::3]
    return projected[:, ::3] * (fir(product, weight) + skip[:, None] * product)


def modes(log_poles, residues, length):
    return (residues[..., None] * jnp.exp(log_poles[..., None] * np.arange(length))).sum(1)


def test_direct_convolutions(device):
    def ours(x, weight, bias, state):
        return (
            conv.causal_conv1d(x, weight, bias, tap_order="correlation", activation="silu"),
            conv.causal_conv1d(x.mT, weight, tap_order="fir", channels_last=True).mT,
            conv.causal_conv1d(x, weight, tap_order="fir", cu_seqlens=OFFSETS),
            conv.causal_conv1d(x, weight, tap_order="fir", seq_idx=IDS[None]),
            conv.causal_conv(x, weight, tap_order="fir", initial_state=state, return_state=True),
            conv.rearrange(x, True),
        )

    def plain(x, weight, bias, state):
        packed = fir(x, weight, together=IDS[:, None] == IDS)
        continued = fir(jnp.concatenate([state, x], -1), weight)[..., 2:], x[..., -2:]
        activated = jax.nn.silu(fir(x, weight[:, ::-1]) + bias[:, None])
        return activated, fir(x, weight), packed, packed, continued, x.transpose(2, 0, 1)

    assert_matches_float64(ours, plain, *normal(0, (1, 4, 11), (4, 3), (4,), (1, 4, 2)))


def test_channels_last_is_not_copied():
    layer = jax.jit(lambda x, weight: conv.causal_conv1d(x, weight, tap_order="fir", channels_last=True))
    text = layer.lower(*normal(0, (2, 11, 4), (4, 3))).compile().as_text()
    assert not {"copy", "transpose", "fusion"} & {word.split("(")[0] for word in text.split()}


def test_fft_convolutions(device):
    def ours(x, weight, image, patch):
        return (
            conv.fft_causal_conv1d(x, weight, tap_order="fir"),
            conv.packed_fft_causal_conv1d(x, weight, OFFSETS, 8, tap_order="correlation"),
            conv.fft_conv1d(x, weight),
            conv.fft_conv2d(image, patch),
        )

    def plain(x, weight, image, patch):
        packed = fir(x, weight[:, ::-1], together=IDS[:, None] == IDS)
        blurred = jnp.einsum("dij,ihy,jwx,bdyx->bdhw", patch, toeplitz(5, 3, 1), toeplitz(6, 4, 2), image)
        return fir(x, weight), packed, fir(x, weight, 3), blurred

    assert_matches_float64(ours, plain, *normal(0, (1, 4, 11), (2, 7), (1, 2, 5, 6), (2, 3, 4)))


def test_mixers(device):
    x, projection, weight, skip, rates, residues = normal(0, (2, 6, 11), (6, 3), (2, 5), (2,), (2, 4), (2, 4))

    def ours(x, projection, weight, skip, log_poles, residues):
        rest = projection, log_poles, residues, skip
        start, state = conv.modal_mixer(x[..., :4], *rest, tap_order="fir", return_state=True)
        end = conv.modal_mixer(x[..., 4:], *rest, tap_order="fir", initial_state=state)
        short = conv.b2b_causal_conv1d(x, projection, weight, skip, tap_order="fir")
        return short, jnp.concatenate([start, end], -1), conv.implicit_filter(log_poles, residues, 11)

    def plain(x, projection, weight, skip, log_poles, residues):
        long = modes(log_poles, residues, 11)
        return mixer(x, projection, weight, skip), mixer(x, projection, long, skip), long

    assert_matches_float64(ours, plain, x, projection, weight, skip, -np.abs(rates), residues)


def test_decoding_carries_its_state_through_a_scan_and_leaves_the_callers(device):
    x, weight = normal(0, (2, 4, 11), (4, 3))
    first = jnp.zeros((2, 4, 2))

    def step(state, sample):
        return conv.causal_conv1d_update(sample, state, weight, tap_order="fir")[::-1]

    last, y = jax.lax.scan(step, first, np.moveaxis(x, -1, 0))
    assert_close(np.moveaxis(np.asarray(y), 0, -1), jax.jit(fir)(x, weight))
    assert_equal([last, step(first, x[..., 0])[0][..., 1], first], [x[..., -2:], x[..., 0], np.zeros((2, 4, 2))])
