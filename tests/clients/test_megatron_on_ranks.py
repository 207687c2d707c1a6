"""megatron-core, as published, on two ranks. They share a GPU, over gloo."""

import pytest

from support.megatron_runs import (
    DROPOUT,
    EXPERT_LAYERS,
    FULL_RECOMPUTE,
    GPT,
    LAYERS,
    MOE,
    MOE_FUSIONS,
    OFFLOAD,
    assert_follows,
    assert_resumes,
    fp8,
    is_before_0_19,
    needs_megatron,
    train,
)
from support.ranks import Ranks

pytestmark = needs_megatron

SPLIT = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
SHARDED = {"use_distributed_optimizer": True}


@pytest.fixture(scope="module")
def ranks():
    ranks = Ranks(2)
    yield ranks
    ranks.stop()


@pytest.mark.parametrize(
    ("run", "layout", "layers"),
    [
        (GPT, SPLIT, LAYERS),
        (GPT, {"context_parallel_size": 2}, LAYERS),
        (MOE, {"expert_model_parallel_size": 2, **MOE_FUSIONS}, EXPERT_LAYERS),
    ],
    ids=["tensor and sequence", "context", "expert"],
)
def test_model_parallelism_follows_the_local_spec_under_data_parallelism(ranks, run, layout, layers):
    run = run.but(portable=True)
    local, _ = ranks(train, run.but(local=True))
    for ours in ranks(train, fp8(run).having(**layout)):
        assert_follows(ours, local, 0.03)
        assert ours.quantized == layers


def test_recomputation_and_offload_change_nothing_under_tensor_parallelism(ranks):
    run = fp8(GPT).having(**SPLIT, **DROPOUT)
    plain, _ = ranks(train, run)
    recomputed, _ = ranks(train, run.having(**FULL_RECOMPUTE))
    offloaded, _ = ranks(train, run.having(**OFFLOAD))

    for outcome in (recomputed, offloaded):
        assert (outcome.losses, outcome.gradient_norms) == (plain.losses, plain.gradient_norms)
        assert outcome.quantized == LAYERS
    assert recomputed.passes.count("Linear") == 2 * plain.passes.count("Linear")
    assert offloaded.offloaded_bytes > 0


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "blockwise"])
def test_the_distributed_optimizer_gathers_fp8_parameters_and_resumes(ranks, recipe, tmp_path):
    run = fp8(GPT, recipe)
    unsharded, _ = ranks(train, run)
    sharded = run.having(fp8_param=True).but(optimizer=SHARDED, fuses_wgrad=True)
    if is_before_0_19():  # It cannot save our FP8 parameters.
        gathered, _ = ranks(train, sharded)
    else:  # Under delayed scaling, the checkpoint has only one rank's amaxes of the last backward pass.
        gathered = assert_resumes(ranks, sharded, tmp_path, 0.01 if recipe == "delayed" else 0)

    assert_follows(gathered, unsharded, 0.03)
    assert (gathered.quantized_parameters, unsharded.quantized_parameters) == (8, 0)
    assert "cast_master_weights_to_fp8" in gathered.passes


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
def test_the_precision_aware_optimizer_resumes(ranks, recipe, tmp_path):
    if recipe == "delayed" and is_before_0_19():
        pytest.skip("it loads its checkpoint's flag of padding as one of Adam's states")
    run = fp8(GPT, recipe)
    narrow = SHARDED | {"use_precision_aware_optimizer": True, "store_param_remainders": True}
    unsharded, _ = ranks(train, run)
    sharded = assert_resumes(ranks, run.but(optimizer=narrow, settles_scales=True), tmp_path)

    assert_follows(sharded, unsharded, 0.03)
    assert "FusedAdam" in sharded.passes
