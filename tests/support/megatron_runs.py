"""What a test asks of Megatron, and what it gets back. Only the ranks import Megatron, whose state is global."""

import importlib.metadata
import importlib.util
from dataclasses import dataclass, field, replace

import pytest
from packaging.version import Version

needs_megatron = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core"),
]

STEPS = 8
LAYERS = {"LayerNormLinear", "Linear"}
EXPERT_LAYERS = LAYERS | {"GroupedLinear"}


@dataclass(frozen=True)
class Run:
    """A small GPT's training. The dictionaries go to Megatron's configurations, and to its layer spec."""

    model: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=dict)
    spec: dict = field(default_factory=dict)
    local: bool = False  # Megatron's own layers, in place of Transformer Engine's.
    portable: bool = False  # The initial weights depend on neither the layers nor how ranks share them.
    fuses_wgrad: bool = False
    te_rng_tracker: bool = False
    save_at: int | None = None  # Before this step,
    resume_at: int | None = None
    folder: str | None = None  # and here.
    settles_scales: bool = False  # Before saving, it reduces the amaxes of the last backward pass.

    def having(self, **model):
        return replace(self, model=self.model | model)

    def but(self, **fields):
        return replace(self, **fields)


@dataclass
class Outcome:
    losses: list = field(default_factory=list)
    gradient_norms: list = field(default_factory=list)
    passes: list = field(default_factory=list)  # The op of each of our native passes, apart from backward ones.
    quantized: set = field(default_factory=set)  # The ops among those that had a recipe.
    quantized_parameters: int = 0
    offloaded_bytes: int = 0


def is_before_0_19():
    """Python 3.11 gets 0.16."""
    return Version(importlib.metadata.version("megatron-core")) < Version("0.19")


def train(run):
    from support import megatron_training

    return megatron_training.train(run)


GPT = Run()
MOE = GPT.having(
    num_moe_experts=4,
    moe_router_topk=2,
    moe_grouped_gemm=True,
    moe_token_dispatcher_type="alltoall",
    moe_aux_loss_coeff=0.01,
    moe_router_dtype="fp32",
)
MOE_FUSIONS = {"moe_permute_fusion": True, "moe_router_fusion": True}
DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
OFFLOAD = {"cpu_offloading": True, "cpu_offloading_num_layers": 1}


def fp8(run, recipe="delayed"):
    return run.having(fp8="hybrid", fp8_recipe=recipe, fp8_amax_history_len=4, fp8_amax_compute_algo="max")


def _assert_near(outcome, losses, norms, tolerance):
    """Adam hides a gradient's wrong scale from the loss, so the gradients' norms are compared too."""
    for got, expected, bound in ((outcome.losses, losses, tolerance), (outcome.gradient_norms, norms, 5 * tolerance)):
        assert got == pytest.approx(expected, rel=bound, abs=0), f"{got} is not within {bound} of {expected}"


def assert_follows(outcome, reference, tolerance):
    assert reference.losses[-1] < 0.8 * reference.losses[0], f"the reference does not learn: {reference.losses}"
    _assert_near(outcome, reference.losses, reference.gradient_norms, tolerance)


def assert_resumes(ranks, run, folder, tolerance=0):
    """Returns the outcome of the run that was not interrupted."""
    whole = ranks(train, run.but(save_at=STEPS // 2, folder=str(folder)))[0]
    resumed = ranks(train, run.but(resume_at=STEPS // 2, folder=str(folder)))[0]
    _assert_near(resumed, whole.losses[STEPS // 2 :], whole.gradient_norms[STEPS // 2 :], tolerance)
    return whole
