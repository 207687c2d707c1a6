"""The block formats against gfloat and torchao, wherever those define the same rule."""

import importlib

import numpy as np
import pytest
import torch

from support import blocks
from support.blocks import FP4, KINDS, MX, uneven
from support.bounds import assert_same_bits, bits
from support.layouts import blank


def library(name):
    """Both are in the test group, and a machine that only lends its GPU may lack them."""
    return pytest.importorskip(name) if torch.cuda.is_available() else importlib.import_module(name)


@pytest.mark.parametrize(("kind", "name"), [(MX, "e4m3"), (KINDS["mx-e5m2"], "e5m2")])
def test_gfloat_decodes_and_rounds_mxfp8_alike(ng, kind, name):
    """Its own choice of scale rounds down, as the OCP's does, so it is given ours."""
    gfloat, formats = library("gfloat"), library("gfloat.formats")
    info, x, y = getattr(formats, f"format_info_mxfp8_{name}"), uneven(24, 32), blank([24, 32])
    codes, _ = blocks.quantize(ng, x, kind)
    ng.dequantize(codes.operand(), y)
    for row, data, (byte,), values in zip(
        x.tolist(), bits(codes.data).tolist(), codes.scale_inv.tolist(), y, strict=True
    ):
        scale = 2.0 ** (byte - 127)
        assert list(gfloat.encode_block(info, scale, [value / scale for value in row])) == [byte, *data]
        assert list(gfloat.decode_block(info, [byte, *data])) == values.tolist()


def test_gfloat_rounds_to_e2m1_alike(ng):
    gfloat, formats = library("gfloat"), library("gfloat.formats")
    x = torch.linspace(-6, 6, 15 * 64 + 1)[1:].reshape(64, 15)
    x = torch.cat([torch.cat([x, torch.full([64, 1], 6.0)], 1), torch.full([1, 16], 2688.0)])  # All scales are one.
    expected = gfloat.round_ndarray(formats.format_info_ocp_e2m1, x[:64].double().numpy(), sat=True)
    assert np.array_equal(blocks.quantize(ng, x, FP4)[0].values()[:64], expected)


@pytest.mark.parametrize("kind", [MX, KINDS["mx-e5m2"]], ids=["e4m3", "e5m2"])
def test_torchao_quantizes_and_swizzles_mxfp8_alike(ng, kind):
    mx, utilities = library("torchao.prototype.mx_formats.mx_tensor"), library("torchao.prototype.mx_formats.utils")
    x = uneven(160, 224)
    for codes, lines in zip(blocks.quantize(ng, x, kind), (x, x.T.contiguous()), strict=True):
        scales, data = mx.to_mx(lines, kind.dtype, 32, mx.ScaleCalculationMode.RCEIL)
        assert_same_bits(codes.scale_inv, bits(scales))
        assert_same_bits(codes.data, data)
        swizzled = blank([256, 8], torch.uint8)
        ng.swizzle_scales(codes.operand(), swizzled)
        assert_same_bits(swizzled.flatten(), utilities.to_blocked(bits(scales)).flatten())


def test_torchao_quantizes_nvfp4_alike(ng):
    """It keeps scales normal and orders its products otherwise. Neither matters to these blocks and this amax."""
    nvfp4 = library("torchao.prototype.mx_formats.nvfp4_tensor")
    x = torch.randn(160, 224).bfloat16()
    x[0, 0] = 2688 / 256
    for codes, lines in zip(blocks.quantize(ng, x, FP4), (x, x.T.contiguous()), strict=True):
        scales, data = nvfp4.nvfp4_quantize(lines, 16, torch.tensor(1 / 256))
        assert_same_bits(codes.scale_inv, scales)
        assert_same_bits(codes.data, bits(data))
