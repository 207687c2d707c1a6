"""Dropout of attention's probabilities. The sweep combines it with the other options."""

import math

import pytest
import torch

from support.attention import FASTEST, TILED, Problem, Shape, assert_right, philox_kept, recovered_kept, run

SHAPE = Shape(queries=130, keys=136)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_tiled_kernels_draw_the_documented_mask(dtype, device):
    problem = Problem.random(SHAPE._replace(keys=75), dtype, dropout=0.3)
    assert torch.equal(recovered_kept(problem, device, TILED)[..., :75], philox_kept(problem))


@pytest.mark.parametrize("backend", [TILED, FASTEST], ids=["tiled", "fastest"])
def test_dropout_draws_independently_at_its_rate(backend, device):
    rate = 0.1
    problem = Problem.random(SHAPE, torch.bfloat16, dropout=rate)

    def draw(*state):
        return ~recovered_kept(problem.but(random_state=state), device, backend)[..., : SHAPE.keys]

    def assert_rate(events, expected, what):
        # Five standard deviations, and the step of a generator that compares bytes.
        tolerance = 5 * math.sqrt(expected / events.numel()) + expected / rate * 2**-8
        assert events.double().mean().item() == pytest.approx(expected, abs=tolerance), what

    dropped = draw(1, 0)
    assert_rate(dropped, rate, "the rate")
    assert_rate(dropped & draw(2, 0), rate**2, "two seeds")
    assert_rate(dropped & draw(1, 2**20), rate**2, "two offsets")
    for axis, step in [(0, 1), (1, 1), (2, 1), (2, 64), (3, 1), (3, 8), (3, 64)]:
        assert_rate(dropped & dropped.roll(step, axis), rate**2, f"{step} apart on axis {axis}")


def test_inference_forward_and_backward_have_one_mask(device):
    problem = Problem.random(SHAPE, torch.bfloat16, dropout=0.1)
    assert_right(problem, run(problem, device), recovered_kept(problem.but(grad_out=None), device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_of_one_gives_zeros(dtype, device):
    results = run(Problem.random(Shape(), dtype, dropout=1.0), device)
    assert all((x == 0).all() for x in (results.out, results.query, results.key, results.value))
