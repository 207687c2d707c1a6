"""Casting shards of master weights into quantized weights. As a script, this is one rank of two."""

import math
import os
import subprocess
import sys

import pytest
import torch
from quantized_harness import E4M3, QUANTIZERS, assert_holds, rounded

import narrowgauge.torch as ng
from narrowgauge.torch.tensor.utils import cast_master_weights_to_fp8, post_all_gather_processing, replace_raw_data
from support import blocks, fp8

SHAPE = (136, 144)


def blank_weight(name, device="cpu", **usage):
    return QUANTIZERS[name][0](**usage).make_empty(SHAPE, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.parametrize("manual", [False, True])
def test_one_rank_gives_the_bits_of_quantizing_the_rounded_master(name, manual, device):
    kind, weight, master = QUANTIZERS[name][1], blank_weight(name, device), blocks.uneven(*SHAPE, torch.float32)
    memory = weight._columnwise_data

    cast_master_weights_to_fp8([weight], [master.to(device)], [0], None, manual_post_all_gather_processing=manual)
    assert weight._columnwise_data is (memory if manual else None)
    post_all_gather_processing(weight)

    values = weight.float()
    assert_holds(values, rounded(master.bfloat16(), kind))
    assert (weight._columnwise_data is memory) == manual
    square = kind is None or kind.square
    assert_holds(weight.dequantize_columnwise(dtype=torch.float32), values if square else rounded(values, kind, True))


def test_a_given_scale_is_used_and_amax_is_raised(device):
    scale, amax, master = torch.tensor([64.0], device=device), torch.zeros(1, device=device), torch.randn(SHAPE)
    weight = ng.Float8Quantizer(scale, amax, E4M3).make_empty(SHAPE, device=device)
    cast_master_weights_to_fp8([weight], [master.to(device)], [0], None)
    assert_holds(weight, fp8.decode(fp8.encode(master, 64, E4M3)) / 64)
    assert amax.item() == master.abs().max().item()


def test_codes_can_go_to_a_fragment():
    weight, master, fragment = blank_weight("mx"), torch.randn(SHAPE).bfloat16(), torch.empty(288, dtype=torch.uint8)
    cast_master_weights_to_fp8([weight], [master[1:3]], [144], None, [fragment])
    assert torch.equal(fragment, blocks.quantized(master[1:3], QUANTIZERS["mx"][1]).data.view(torch.uint8).flatten())
    assert not weight._rowwise_data.any()


def test_a_layer_reads_codes_that_were_moved_to_an_unaligned_buffer(device):
    with ng.quantized_model_init(recipe=(recipe := ng.recipe.Float8CurrentScaling())):
        layer = ng.Linear(32, 16, bias=False, device=device)
    x, buffer = torch.eye(32, device=device), torch.zeros(515, dtype=torch.uint8, device=device)
    with ng.autocast(recipe=recipe):
        before = layer(x)
        replace_raw_data(layer.weight, buffer[3:])
        buffer ^= 0x80
        torch.testing.assert_close(layer(x), -before)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model_weights": torch.ones(SHAPE)}, TypeError, r"model_weights\[1\] is a Tensor"),
        ({"model_weights": blank_weight("mx", rowwise=False)}, ValueError, "has no rowwise codes"),
        ({"master_weights": torch.ones(8).double()}, ValueError, r"master_weights\[1\] is torch.float64"),
        ({"start_offsets": None}, ValueError, r"start_offsets\[1\] is None"),
        ({"start_offsets": math.prod(SHAPE) - 2}, ValueError, "8 elements from offset 19582"),
        ({"start_offsets": 3}, ValueError, "NVFP4 packs two to a byte"),
        ({"fsdp_shard_model_weights": torch.ones(8)}, ValueError, "Pass 4 contiguous uint8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_item_is_named_and_no_weight_changes(change, error, message):
    sound = {"model_weights": blank_weight("fp4"), "master_weights": torch.ones(8), "start_offsets": 0}
    sound["fsdp_shard_model_weights"] = None
    with pytest.raises(error, match=f"cast_master_weights_to_fp8: .*{message}"):
        cast_master_weights_to_fp8(group=None, **{name: [item, change.get(name, item)] for name, item in sound.items()})
    assert not sound["model_weights"].any()


def run_rank(rank, store):
    """The cuts fall inside blocks, and the first rank has no part of one weight."""
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    weights = [blank_weight(name, columnwise=False) for name in QUANTIZERS]
    masters = [blocks.uneven(*SHAPE, torch.float32) for _ in weights]
    masters[3][5, 7] = math.nan
    cuts = [5001, 0, 130 * 144 + 7, 5 * 144 + 9, 77 * 144 + 6, 20 * 144 + 2]
    shards = [
        master.flatten()[cut:] if rank else master.flatten()[:cut] for master, cut in zip(masters, cuts, strict=True)
    ]

    offsets = [(cut if rank else 0) if len(shard) else None for cut, shard in zip(cuts, shards, strict=True)]
    cast_master_weights_to_fp8(weights, [shard if len(shard) else None for shard in shards], offsets, None)

    for weight, master, (_, kind) in zip(weights, masters, QUANTIZERS.values(), strict=True):
        torch.distributed.all_reduce(weight._rowwise_data)  # The other rank's bytes are still zero.
        expected = rounded(master.bfloat16(), kind)
        assert torch.equal(weight.isnan(), expected.isnan())
        assert_holds(weight.float().nan_to_num(), expected.nan_to_num())
    torch.distributed.destroy_process_group()


def test_two_ranks_give_the_bits_of_one(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"], env=environment) for rank in (0, 1)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
