"""megatron-core, as published, on one rank."""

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


@pytest.fixture(scope="module")
def rank():
    ranks = Ranks(1, backend="nccl")
    yield ranks
    ranks.stop()


@pytest.mark.parametrize(
    ("run", "fusions", "ops"),
    [
        (GPT, {}, LAYERS),
        (
            GPT.having(normalization="LayerNorm", add_bias_linear=True).but(spec={"use_te_op_fuser": True}),
            {"apply_rope_fusion": True, "cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"},
            {"Sequential", "apply_rotary_pos_emb", "parallel_cross_entropy"},
        ),
        (MOE, MOE_FUSIONS, EXPERT_LAYERS | {"general_gemm", "moe_unpermute", "fused_topk_with_score_function"}),
    ],
    ids=["gpt", "fused gpt", "moe"],
)
def test_unquantized_training_follows_the_local_spec(rank, run, fusions, ops):
    if is_before_0_19():  # Its router may need a name that 2.10 removed.
        ops = ops - {"general_gemm"}
    run = run.having(bf16=False).but(portable=True)
    (local,) = rank(train, run.but(local=True))
    (ours,) = rank(train, run.having(**fusions))

    assert_follows(ours, local, 1e-3)
    assert ops | {"DotProductAttention", "FusedAdam", "multi_tensor_l2norm"} <= set(ours.passes)
    assert not EXPERT_LAYERS & set(local.passes)


@pytest.mark.parametrize(
    ("run", "recipe", "layers"),
    [(GPT, "delayed", LAYERS), (MOE, "delayed", EXPERT_LAYERS), (MOE, "blockwise", EXPERT_LAYERS)],
    ids=["gpt", "moe", "blockwise moe"],
)
def test_fp8_training_follows_the_local_spec_and_resumes(rank, run, recipe, layers, tmp_path):
    run = run.but(portable=True)
    (local,) = rank(train, run.but(local=True))
    ours = assert_resumes(rank, fp8(run, recipe).but(fuses_wgrad=True), tmp_path)

    assert_follows(ours, local, 0.03)
    assert ours.quantized == layers


def test_recomputation_and_offload_change_nothing(rank):
    run = fp8(GPT).having(**DROPOUT).but(te_rng_tracker=True)
    (plain,) = rank(train, run)
    (full,) = rank(train, run.having(**FULL_RECOMPUTE))
    (selective,) = rank(train, run.having(recompute_granularity="selective", recompute_modules=["core_attn", "mlp"]))
    (offloaded,) = rank(train, run.having(**OFFLOAD))

    for outcome in (full, selective, offloaded):
        assert (outcome.losses, outcome.gradient_norms) == (plain.losses, plain.gradient_norms)
        assert outcome.quantized == LAYERS
    for outcome in (full, selective):
        assert outcome.passes.count("DotProductAttention") == 2 * plain.passes.count("DotProductAttention")
    assert offloaded.offloaded_bytes > plain.offloaded_bytes == 0
