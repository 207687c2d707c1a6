"""Hopper's own kernels for dense attention, against float64. Backward serves only many heads with many keys."""

import pytest
import torch

from support.attention import CAUSAL, Problem, Results, Shape, assert_equal, assert_right, backend_of, forward, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

PIPELINED = "pipelined CUDA kernel"


def shape_of(size, queries=200, keys=1200, group=1):
    return Shape(3, queries, keys, 8 * group, 8, size, size)


def check(problem, layout="dense"):
    assert backend_of(problem, "cuda", backward=True) == PIPELINED
    assert_right(problem, run(problem, "cuda", layout=layout))


CASES = {
    "causal groups": ({"group": 2}, {"window": CAUSAL, "bottom_right": True}),
    "long walks": ({"queries": 520, "keys": 1030, "group": 2}, {"window": (1000, 200), "bottom_right": True}),
    "whole tiles": ({"queries": 256, "keys": 1024}, {}),
    "one more": ({"queries": 129, "keys": 1025}, {"scale": -0.1}),
    "keys that no query sees": ({"keys": 1700}, {"window": (1100, 33), "bottom_right": True}),
    "sink": ({}, {"has_sink": True, "sink_logits": torch.linspace(-2, 2, 8)}),
}


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("case", CASES)
def test_masks_and_edges(case, size):
    sizes, options = CASES[case]
    check(Problem.random(shape_of(size, **sizes), torch.bfloat16, **options))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (Shape(4, 1000, 900, 8, 8), {"window": CAUSAL, "bottom_right": True}),
        (Shape(3, 1500, 1300, 8, 8, 128, 128), {"window": CAUSAL, "bottom_right": True}),
        (Shape(3, 1700, 1200, 8, 8), {"window": (300, -1)}),
    ],
    ids=["part of a tile", "the first tiles", "the last tiles"],
)
def test_queries_that_see_no_key(shape, options):
    """The run before leaves NaN in all the sums."""
    problem = Problem.random(shape, torch.bfloat16, **options)
    run(problem.but(window=(-1, -1), grad_out=problem.grad_out * torch.nan), "cuda")
    check(problem)


@pytest.mark.parametrize("size", [64, 128])
def test_float16_heads_of_one_tensor_with_the_sequence_first(size):
    problem = Problem.random(shape_of(size), torch.float16)
    key, value = torch.cat([problem.key, problem.value], 2).transpose(0, 1).contiguous().transpose(0, 1).chunk(2, 2)
    check(problem.but(key=key, value=value), layout="pitched")


def test_keys_past_the_end_stay_out_where_every_score_is_far_below_zero():
    problem = Problem.random(shape_of(64), torch.bfloat16)
    problem.query[..., 0], problem.key[..., 0] = 32, -32
    check(problem)


def test_a_nan_query_reaches_all_gradients_of_its_own_head_alone():
    problem = Problem.random(shape_of(64), torch.bfloat16)
    problem.query[1, 7, 2, 0] = torch.nan
    results = run(problem, "cuda")
    for gradient in (results.query, results.key, results.value):
        assert gradient.isnan().any(3).any(1).nonzero().tolist() == [[1, 2]]


def test_it_leaves_repeatable_gradients_and_few_heads_to_the_others():
    problem = Problem.random(shape_of(64), torch.bfloat16)
    assert backend_of(problem.but(deterministic=True), "cuda", backward=True) != PIPELINED
    assert backend_of(Problem.random(Shape(1, 2048, 2048, 8, 1), torch.bfloat16), "cuda", backward=True) != PIPELINED


def problem_of(shape, dtype=torch.bfloat16, **options):
    return Problem.random(shape, dtype, **options)


def forward_alone(problem, layout="dense"):
    assert backend_of(problem, "cuda") == PIPELINED
    results = forward(problem, "cuda", layout=layout)
    return Results(results.out, results.log_sum_exp, results.max_logit)


def check_forward(problem, layout="dense"):
    assert_right(problem.but(grad_out=None), forward_alone(problem, layout))


# All but the last have more jobs than the GPU has multiprocessors. Sizes are (batch, queries, keys, heads, key heads).
FORWARD_CASES = {
    "causal": ((5, 512, 512, 12, 12), {"window": CAUSAL}),
    "causal groups": ((3, 333, 777, 24, 4), {"window": CAUSAL, "bottom_right": True}),
    "one step a job": ((40, 128, 100, 16, 2), {}),
    "one more": ((5, 385, 385, 8, 8), {"scale": 0.3}),
    "window": ((2, 1000, 1000, 12, 3), {"window": (300, 45)}),
    "queries that see no key": ((6, 700, 300, 8, 8), {"window": CAUSAL, "bottom_right": True}),
    "sink and largest logit": (
        (10, 250, 300, 8, 4),
        {"has_sink": True, "sink_logits": torch.linspace(-2, 6, 8), "wants_max_logit": True},
    ),
    "one key": ((1, 200, 1, 2, 1), {}),
}


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("case", FORWARD_CASES)
def test_forward(case, size):
    sizes, options = FORWARD_CASES[case]
    check_forward(problem_of(Shape(*sizes, size, size), **options))


@pytest.mark.parametrize("size", [64, 128])
def test_forward_in_float16_with_scores_that_keep_outgrowing_the_last(size):
    """Steps go from the last key to the first. The heads are views of one tensor with the sequence first."""
    problem = problem_of(Shape(6, 256, 640, 12, 6, size, size), torch.float16, scale=1 / 8)
    problem.query[..., 0], problem.key[..., 0] = 8, torch.linspace(20, -20, 640)[:, None]
    key, value = torch.cat([problem.key, problem.value], 2).transpose(0, 1).contiguous().transpose(0, 1).chunk(2, 2)
    check_forward(problem.but(key=key, value=value), layout="pitched")


def test_forward_repeats_and_keeps_a_nan_to_its_own_query():
    problem = problem_of(Shape(8, 512, 512, 16, 16), window=CAUSAL)
    assert_equal(forward_alone(problem), forward_alone(problem))
    problem.query[1, 300, 2, 0] = torch.nan
    assert forward_alone(problem).out.isnan().any(3).nonzero().tolist() == [[1, 300, 2]]


@pytest.mark.unsanitized
def test_forward_in_sections_of_unequal_size():
    """The keys outgrow L2. The heads repeat, so that three of them need a reference."""
    few = problem_of(Shape(1, 1024, 1024, 3, 3, 128, 128), window=CAUSAL)
    many = few.but(**{name: getattr(few, name).repeat(7, 1, 7, 1) for name in ("query", "key", "value")})
    results = forward_alone(many)
    assert torch.equal(results.out, results.out[:1, :, :3].repeat(7, 1, 7, 1))
    results.out, results.log_sum_exp = results.out[-1:, :, -3:], results.log_sum_exp[-1:, -3:]
    assert_right(few.but(grad_out=None), results)


def test_forward_leaves_few_queries_and_a_negative_scale_to_the_others():
    assert backend_of(problem_of(Shape(40, 64, 512, 16, 16)), "cuda") != PIPELINED
    assert backend_of(problem_of(Shape(40, 128, 128, 16, 16), scale=-1.0), "cuda") != PIPELINED


@pytest.mark.parametrize(("queries", "splits"), [(128, 1), (128, 4), (64, 1), (256, 0)])
def test_a_sequences_bits_do_not_depend_on_its_batch(queries, splits):
    problem = problem_of(Shape(20, queries, 1024, 8, 8), splits=splits, grad_out=None)
    alone = problem.but(query=problem.query[:1], key=problem.key[:1], value=problem.value[:1])
    assert torch.equal(forward(problem, "cuda").out[:1], forward(alone, "cuda").out)
    assert (backend_of(problem, "cuda") == PIPELINED) == (queries >= 128 and splits <= 1)


def test_forward_reads_broadcast_heads():
    problem = problem_of(Shape(2, 256, 200, 4, 4))
    check_forward(problem.but(key=problem.key[:1, :, :1].expand(2, -1, 4, -1)))
