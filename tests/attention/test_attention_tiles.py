"""The edges of the tiled CUDA kernels: where tiles end, and each width and shape that they take."""

import pytest
import torch

from support.attention import CAUSAL, TILED, Extents, Problem, Shape, assert_equal, assert_right, int32, run

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def check(problem, device):
    assert_right(problem, run(problem, device, TILED))


@pytest.mark.parametrize("window", [(-1, -1), CAUSAL, (64, 0), (63, 1), (31, 128)], ids=str)
def test_lengths_and_windows_around_the_ends_of_tiles(window, device):
    queries, keys = [1, 63, 64, 65, 127, 128, 129, 257], [129, 64, 63, 193, 128, 127, 65, 256]
    problem = Problem.random(
        Shape(1, sum(queries), sum(keys), 1, 1, 128, 128),
        BF16,
        window=window,
        bottom_right=True,
        query_extents=Extents.packed(queries),
        key_extents=Extents.packed(keys),
    )
    check(problem, device)


@pytest.mark.parametrize("group", [3, 130])
def test_a_tile_may_end_between_the_heads_of_a_group(group, device):
    shape = Shape(1, 300 // group, 70, 2 * group, 2, 128, 128)
    check(Problem.random(shape, BF16, window=(40, 0), bottom_right=True, wants_max_logit=True), device)


@pytest.mark.parametrize(
    ("dtype", "key_size", "value_size"),
    [(BF16, 72, 56), (F16, 256, 256), (BF16, 576, 264), (F16, 3, 259), (F32, 128, 128), (F32, 133, 32)],
    ids=str,
)
def test_each_width_of_head(dtype, key_size, value_size, device):
    check(Problem.random(Shape(1, 70, 70, 2, 1, key_size, value_size), dtype, window=CAUSAL), device)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 128), (F16, 256), (F32, 128)], ids=str)
def test_tiles_fit_a_lesser_gpu(dtype, size, lesser_gpu):
    check(Problem.random(Shape(1, 150, 150, 2, 1, size, size), dtype, window=CAUSAL), "cuda")


@pytest.mark.parametrize("rise", [-0.3, 0.05, 0.3])
def test_scores_that_drift_along_the_keys(rise, device):
    """Sums are rescaled only when weights outgrow a bound: here never, in every other tile, and in each."""
    problem = Problem.random(Shape(1, 80, 400, 1, 1, 128, 128), BF16, scale=0.05, wants_max_logit=True)
    problem.query[..., 0] = 20
    problem.key[..., 0] = rise * torch.arange(400)[:, None]
    check(problem, device)


def test_lanes_that_do_not_fill_their_last_section(device):
    """Blocks go through the heads in sections of 16 MiB of keys and values. These have 3 MiB each."""
    problem = Problem.random(Shape(1, 130, 6144, 7, 7, 128, 128), BF16, window=(50, 0), grad_out=None)
    keys = slice(130)
    start = problem.but(key=problem.key[:, keys], value=problem.value[:, keys])
    assert_right(start, run(problem, device, TILED))


@pytest.mark.parametrize("bias_shape", [(1, 1, 90, 90), (2, 1, 1, 90), (1, 4, 90, 1)], ids=str)
def test_the_bias_gradient_of_spans_that_start_inside_a_tile(bias_shape, device):
    """Tiles of the bias go by row, and dropout's draws by position."""
    extents = Extents(padding=torch.arange(90) < int32([[3], [69]]))
    problem = Problem.random(
        Shape(2, 90, 90),
        BF16,
        bias=torch.randn(bias_shape),
        query_extents=extents,
        key_extents=extents,
        dropout=0.3,
        has_sink=True,
    ).with_nan_in_padding()
    results = run(problem, device, TILED)
    assert_right(problem, results)
    assert_equal(results, run(problem, device, TILED))


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_a_busy_gpu_repeats_every_bit():
    problem = Problem.random(Shape(2, 2048, 2048, 8, 2, 128, 128), BF16, window=CAUSAL)
    assert_equal(run(problem, "cuda", TILED), run(problem, "cuda", TILED))
