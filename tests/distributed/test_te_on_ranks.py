"""What only Transformer Engine's import paths have on ranks: user buffers, and attention's own recipe."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from narrowgauge import compat
from support.ranks import Ranks, afresh

ROWS, HIDDEN, FEATURES = 8, 16, 6


@pytest.fixture(scope="module")
def ranks():
    """Processes of their own, since these import paths cannot be taken back."""
    started = Ranks(2)
    started(compat.enable)
    yield started
    started.stop()


def overlapped_products(device):
    import transformer_engine.pytorch as te
    from transformer_engine.pytorch.cpp_extensions import general_gemm
    from transformer_engine.pytorch.module.base import get_ub
    from transformer_engine_torch import CommOverlapType

    def assert_close(actual, exact):
        torch.testing.assert_close(actual.double(), exact, rtol=1e-4, atol=1e-4)

    rank, (x, other) = dist.get_rank(), torch.randn(2, ROWS, HIDDEN, device=device)
    weights, own = torch.randn(2, FEATURES, HIDDEN, device=device), slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4)
    product = x.double() @ weights[rank].double().T
    te.initialize_ub([ROWS, HIDDEN], 2, dtype=torch.float32)
    ub, gather, scatter = get_ub("fc1_fprop", False), CommOverlapType.AG, CommOverlapType.RS

    ub.copy_into_buffer(x[own], local_chunk=True)
    assert_close(general_gemm(weights[rank], ub.get_buffer(), ub=ub, ub_type=gather)[0], product)

    total = torch.empty(ROWS // 2, FEATURES, device=device)
    assert general_gemm(weights[rank], x, ub=ub, ub_type=scatter, extra_output=total)[3] is total
    assert_close(total, x[own].double() @ weights.double().sum(0).T)

    ub.copy_into_buffer(other[own], local_chunk=True)
    assert_close(general_gemm(weights[rank], x, ub=ub, ub_type=gather, bulk_overlap=True)[0], product)
    assert torch.equal(ub.get_buffer(), other)

    ub.copy_into_buffer(other * (1 + rank))
    assert_close(general_gemm(weights[rank], x, ub=ub, ub_type=scatter, bulk_overlap=True)[0], product)
    assert_close(ub.get_buffer(local_chunk=True), 3 * other[own].double())

    quantizer, codes = (
        te.Float8CurrentScalingQuantizer(torch.float8_e4m3fn, columnwise=False),
        get_ub("qkv_fprop", True),
    )
    whole, weight = quantizer(x), quantizer(weights[rank])
    exact = whole.dequantize().double() @ weight.dequantize().double().T
    codes.copy_into_buffer(whole._data[own], local_chunk=True)
    whole._data = codes.get_buffer()
    gathered = general_gemm(weight, whole, ub=codes, ub_type=gather)[0]
    torch.testing.assert_close(gathered.double(), exact, rtol=0, atol=0.02)

    with pytest.raises(ValueError, match="general_gemm: ub_type is AG, but B is not in ub's memory"):
        general_gemm(weights[rank], x, ub=ub, ub_type=gather)
    with pytest.raises(ValueError, match=r"general_gemm: extra_output is None. Pass a contiguous tensor of 24"):
        general_gemm(weights[rank], x, ub=ub, ub_type=scatter)
    te.destroy_ub()


def test_general_gemm_gathers_and_scatters(ranks, device):
    ranks(overlapped_products, device)


def attention_scale(device, reduces):
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8CurrentScaling

    attention, heads = te.DotProductAttention(2, 16), torch.full((3, 4, 1, 2, 16), 1.0 + dist.get_rank(), device=device)
    variables = {"NVTE_DPA_FP8_RECIPE": "DelayedScaling", "NVTE_DPA_FP8DS_REDUCE_AMAX": reduces}
    with mock.patch.dict(os.environ, variables), te.autocast(recipe=Float8CurrentScaling(fp8_dpa=True)):
        attention(*heads)
    return attention.fp8_meta["scaling_fwd"].scale[0].item()


@pytest.mark.parametrize(("reduces", "scales"), [("1", [224, 224]), ("0", [448, 224])])
def test_attentions_own_delayed_scaling_reduces_amax(reduces, scales, ranks, device):
    assert ranks(afresh, attention_scale, device, reduces) == scales
