"""Seeded combinations of all of attention's options, against float64 on each back end."""

import math
import random

import pytest
import torch

from support import attention
from support.attention import CUDNN, TILED, Extents, Problem, Shape, assert_right, int32, running_sum
from support.layouts import laid_out

# On a GPU each of these takes kernels of its own: dtype, and the sizes of key and value.
FAMILIES = {
    "bf16": (torch.bfloat16, 64, 64),
    "fp16": (torch.float16, 128, 128),
    "fp32": (torch.float32, 20, 36),
    "bf16-unequal": (torch.bfloat16, 192, 128),
}
LENGTHS = [1, 2, 17, 63, 64, 65, 100, 128, 129, 200, 270]
SEEDS = 40


class Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def lengths(self, sequences, most):
        return [self.choice([0, 1, most, most, *[self.randint(1, most)] * 4]) for _ in range(sequences)]


def draw_side(draw, form, sequences, most):
    """The extents, and the batch and length of the tensors."""
    lengths = draw.lengths(sequences, most)
    longest = draw.choice([0, max(lengths), most, 1])
    if form == "whole":
        return Extents(), sequences, most
    if form == "lengths":
        return Extents(lengths=int32(lengths), longest=longest), sequences, most
    if form == "cumulative":
        return Extents(cumulative=running_sum(lengths), longest=longest), sequences, most
    if form == "padding":
        padding = torch.arange(most) >= torch.tensor(lengths)[:, None]
        padding = padding.flip(1) if draw.chance(0.4) else padding
        return Extents(padding=padding | (torch.rand(sequences, most) < draw.choice([0, 0.2]))), sequences, most
    gaps = [draw.choice([0, 3, 70]) * (form == "spaced") for _ in lengths]
    starts = running_sum([length + gap for length, gap in zip(lengths, gaps, strict=True)])
    counts = {"lengths": int32(lengths)} if draw.chance(0.3) else {"cumulative": running_sum(lengths)}
    return Extents(**counts, starts=starts, longest=longest), 1, int(starts[-1]) + draw.choice([0, 0, 5])


def draw_scores(draw, full):
    return torch.randn([size if draw.chance(0.7) else 1 for size in full])


def draw_problem(seed, family, rarity=1.0):
    """`rarity` scales the chance of each of the options that few programs use."""
    draw = Draw(f"{family} {seed}")
    torch.manual_seed(draw.getrandbits(32))
    dtype, key_size, value_size = FAMILIES[family]
    sequences, groups = draw.randint(1, 3), draw.randint(1, 2)
    heads = groups * draw.randint(1, 3)
    keys = draw.choice(LENGTHS)
    queries = keys if draw.chance(0.4) else draw.choice(LENGTHS)

    forms = ["whole", "whole", "lengths", "cumulative", "padding", "packed", "spaced"]
    query_form = draw.choice(forms)
    key_form = draw.choice(forms) if draw.chance(0.4 * rarity) else query_form
    query_side = draw_side(draw, query_form, sequences, queries)
    is_self = (key_form, keys) == (query_form, queries) and draw.chance(0.7)
    key_side = query_side if is_self else draw_side(draw, key_form, sequences, keys)
    of_keys = Problem.random(Shape(key_side[1], 0, key_side[2], heads, groups, key_size, value_size), dtype)

    reach = [-1, 0, 1, 7, 64, 150]
    options = {
        "key": of_keys.key,
        "value": of_keys.value,
        "query_extents": query_side[0],
        "key_extents": key_side[0],
        "window": draw.choice([(-1, -1), (-1, 0), (draw.choice(reach), 0), tuple(draw.choices(reach, k=2))]),
        "bottom_right": draw.chance(0.5),
        "scale": draw.choice([None, None, 0.3]),
        "dropout": draw.choice([0.0, 0.0, 0.0, 0.25]),
        "deterministic": draw.chance(0.3),
        "wants_max_logit": draw.chance(0.4 * rarity),
    }
    full = sequences, heads, queries, keys
    if draw.chance(0.25 * rarity):
        options["hidden"] = draw_scores(draw, full) > draw.choice([-1.5, 0.5])
    if draw.chance(0.4 * rarity):
        bias = 2 * draw_scores(draw, full)
        bias = bias.masked_fill(bias < draw.choice([-math.inf, -math.inf, -1, 3]), -math.inf)
        options["bias"] = bias.to(draw.choice([dtype, dtype, torch.float32]))
        options |= {"bias_before_scale": draw.chance(0.3), "wants_grad_bias": draw.chance(0.8)}
    if draw.chance(0.3 * rarity):
        options |= {"alibi": True, "alibi_slopes": draw.choice([None, torch.rand(heads), torch.rand(full[:2])])}
    if draw.chance(0.35 * rarity):
        logits = (3 * torch.randn(heads)).to(draw.choice([dtype, torch.float32]))
        options |= {"has_sink": True, "sink_logits": draw.choice([None, logits, logits])}
    problem = Problem.random(Shape(*query_side[1:], 0, heads, groups, key_size, value_size), dtype, **options)

    if draw.chance(0.25):
        problem = problem.but(grad_out=None, splits=draw.choice([0, 0, 1, 3]))
        if key_form in ("whole", "lengths", "cumulative") and draw.chance(0.7 * rarity):
            problem = problem.paged(draw.choice([1, 5, 16, 64, 256]))
    problem = problem.with_nan_in_padding()
    layout = draw.choice(["dense", "dense", "pitched", "transposed"])
    tensors = {name: getattr(problem, name) for name in ("query", "key", "value", "grad_out", "bias", "hidden")}
    return problem.but(**{name: laid_out(x, layout) for name, x in tensors.items() if x is not None}), layout


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", FAMILIES)
def test_the_tiled_kernels_match_float64(family, seed, device):
    problem, layout = draw_problem(seed, family)
    assert_right(problem, attention.run(problem, device, TILED, layout))


def cudnn_serves(problem):
    passes = [False] if problem.grad_out is None else [False, True]
    return [attention.backend_of(problem, "cuda", backward) == "cuDNN" for backward in passes]


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("family", ["bf16", "fp16"])
def test_cudnn_matches_float64_and_serves_a_good_share(family, part):
    """Without dropout, the tiled kernels and cuDNN also take each other's results into backward."""
    seeds = range(part * 12, (part + 1) * 12)
    served = 0
    for seed in seeds:
        problem, layout = draw_problem(seed, family, rarity=0.3)
        forward, *backward = cudnn_serves(problem)
        served += forward and all(backward)
        try:
            if forward:
                kept = attention.recovered_kept(problem, "cuda", CUDNN) if problem.dropout else None
                assert_right(problem, attention.run(problem, "cuda", layout=layout), kept)
            for first, second in [(CUDNN, TILED)] * forward + [(TILED, CUDNN)] * any(backward):
                if backward and not problem.dropout:
                    results = attention.forward(problem, "cuda", first)
                    assert_right(problem, attention.backward(problem, results, "cuda", second))
        except Exception as error:
            error.add_note(f"in draw_problem({seed}, {family!r}, rarity=0.3)")
            raise
    assert served >= len(seeds) // 4
