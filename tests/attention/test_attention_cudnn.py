"""Each way in which a pass reaches cuDNN, against float64. tests/cpp/cudnn_rules_test.cpp has the choice itself."""

import math
import random

import pytest
import torch

from narrowgauge import _native
from narrowgauge.torch import get_cudnn_version
from support import attention
from support.attention import CAUSAL, CUDNN, Extents, Problem, Shape, assert_right, int32, run

pytestmark = [pytest.mark.gpu, pytest.mark.unsanitized]


@pytest.fixture(autouse=True)
def _needs_ragged_graphs():
    if "Hopper" in attention.backend_of(problem_of(Shape(), Extents(lengths=int32([9, 9]))), "cuda"):
        pytest.skip("cuDNN's ragged graphs are not used on this GPU")
    if get_cudnn_version() < (9, 15, 1):
        pytest.skip("older versions of cuDNN are avoided for some of these")


def problem_of(shape, extents=Extents(), **options):  # noqa: B008
    both = {"query_extents": extents, "key_extents": extents}
    return Problem.random(shape, torch.bfloat16, **both | options).with_nan_in_padding()


def padding_of(*rows):
    """Each row is a list of the runs that are real, among 200 rows."""
    padding = torch.ones(len(rows), 200, dtype=torch.bool)
    for mask, runs in zip(padding, rows, strict=True):
        for first, end in runs:
            mask[first:end] = False
    return Extents(padding=padding)


def reordered(problem, *axes):
    """The same values, with these two axes swapped in memory."""
    names = "query", "key", "value", "grad_out"
    return problem.but(**{x: getattr(problem, x).transpose(*axes).contiguous().transpose(*axes) for x in names})


def fused(problem):
    """The same values, as parts of one tensor."""
    parts = problem.query, problem.key, problem.value
    query, key, value = torch.cat(parts, 2).split([x.shape[2] for x in parts], 2)
    return problem.but(query=query, key=key, value=value)


def cached_keys():
    cache = Problem.random(Shape(5, 0, 300), torch.bfloat16)
    return {"key": cache.key, "value": cache.value, "key_extents": Extents(lengths=int32([130, 7, 300, 200, 0]))}


def far_below_zero(problem):
    """Every score is near -128, where exp(0 - log_sum_exp) overflows."""
    problem.query[..., 0], problem.key[..., 0] = 32, -32
    return problem


def bias_with_blind_rows(length):
    bias = torch.randn(1, 4, length, length)
    bias[:, :, 5] = bias[:, :, 70:, :140] = -math.inf
    return bias.bfloat16()


SELF = Shape(4, 200, 200)
PACKED = Shape(1, 500, 500)
LENGTHS = Extents(lengths=int32([200, 0, 1, 131]))
SEQUENCES = Extents.packed([100, 0, 1, 257, 64], gap=9)
MASKS = padding_of([(0, 150)], [(70, 200)], [(3, 60), (61, 190)], [])
CASES = {
    "window": lambda: problem_of(SELF, window=(40, 0)),
    "band": lambda: problem_of(SELF, window=(0, 17)),
    "unseen keys": lambda: problem_of(Shape(2, 130, 500), window=(50, 0), bottom_right=True),
    "unseen keys, with lengths": lambda: problem_of(
        SELF, query_extents=Extents(lengths=int32([9, 200, 70, 0])), window=CAUSAL
    ),
    "blind queries": lambda: problem_of(Shape(2, 300, 70), window=CAUSAL, bottom_right=True),
    "lengths": lambda: problem_of(SELF, LENGTHS),
    "lengths, time first": lambda: reordered(problem_of(SELF, LENGTHS, window=CAUSAL), 0, 1),
    "keys' lengths": lambda: problem_of(SELF, key_extents=LENGTHS, window=(30, 0), bottom_right=True),
    "hostile lengths": lambda: problem_of(SELF, Extents(lengths=int32([-1, 201, 2**31 - 1, -(2**31)]))),
    "hostile starts": lambda: problem_of(
        PACKED, Extents(lengths=int32([900] * 5), starts=int32([-7, 200, 100, 450, 2**31 - 1, 0])), window=CAUSAL
    ),
    "masks with a hole": lambda: problem_of(SELF, MASKS),
    "masks and dropout": lambda: problem_of(SELF, MASKS, dropout=0.25),
    "packed": lambda: problem_of(PACKED, SEQUENCES, window=CAUSAL),
    "packed, with sinks": lambda: problem_of(PACKED, SEQUENCES, has_sink=True, sink_logits=torch.randn(4) + 3),
    "packed, with ALiBi": lambda: problem_of(PACKED, SEQUENCES, window=CAUSAL, alibi=True),
    "ALiBi": lambda: problem_of(SELF, window=CAUSAL, alibi=True, alibi_slopes=torch.rand(4)),
    "fused": lambda: fused(problem_of(SELF, LENGTHS, window=CAUSAL)),
    "fused and packed": lambda: fused(problem_of(PACKED, SEQUENCES, window=CAUSAL)),
    "fused and packed, no groups": lambda: fused(problem_of(PACKED._replace(groups=4), SEQUENCES, window=CAUSAL)),
    "packed queries": lambda: problem_of(
        Shape(1, 500, 1), SEQUENCES, **cached_keys(), window=CAUSAL, bottom_right=True
    ),
    "bias and lengths": lambda: problem_of(SELF, LENGTHS, bias=torch.randn(1, 4, 200, 200).bfloat16(), window=CAUSAL),
    "bias": lambda: problem_of(SELF, bias=bias_with_blind_rows(200)),
    "bias and masks": lambda: problem_of(SELF, MASKS, bias=torch.randn(4, 1, 200, 200), wants_grad_bias=False),
    "low scores": lambda: far_below_zero(problem_of(Shape(2, 192, 192))),
    "low scores and bias": lambda: far_below_zero(problem_of(Shape(2, 192, 192), bias=bias_with_blind_rows(192))),
}


@pytest.mark.parametrize("case", CASES)
def test_cudnn_gives_our_meaning(case):
    problem = CASES[case]()
    kept = attention.recovered_kept(problem, "cuda", CUDNN) if problem.dropout else None
    assert_right(problem, run(problem, "cuda", CUDNN), kept)


@pytest.mark.parametrize("form", ["batch first", "time first", "packed"])
def test_changing_shapes_soon_stop_building_graphs(form):
    """The first four lengths may get graphs of their own. Later steps share those of a rounded shape."""
    draw = random.Random(0)
    lengths = iter(draw.sample(range(129, 256), 17))

    def step(batch):
        length = next(lengths)
        shape = Shape(batch, length, length, 1, 1, 48, 48)  # No other test has these heads.
        if form == "packed":
            extents = Extents.packed([draw.randint(0, 8) for _ in range(batch)] + [length - 90])
            problem = problem_of(shape._replace(batch=1), extents, window=CAUSAL)
        else:
            problem = problem_of(shape, window=CAUSAL)
        problem = reordered(problem, 0, 1) if form == "time first" else problem
        assert_right(problem, run(problem, "cuda", CUDNN))

    for batch in (3, 9, 10, 11, 7):
        step(batch)
    built = _native.library.cudnn_graphs_built()
    assert built > 0
    for _ in range(12):
        step(draw.randint(5, 7))
    assert _native.library.cudnn_graphs_built() == built
