"""Seeded combinations of all of attention's options, against float64 on each back end."""

import contextlib
import math
import random
from typing import NamedTuple

import pytest
import torch

from support import attention, c_api
from support.attention import CUDNN, TILED, Extents, Problem, Shape, assert_right, int32, running_sum
from support.layouts import laid_out

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
LENGTHS = [1, 2, 17, 63, 64, 65, 100, 128, 129, 200]


class Kind(NamedTuple):
    """What the CUDA kernels are specialised on. A seed draws everything else, so a kind costs few compilations."""

    dtype: torch.dtype
    key_size: int = 64
    value_size: int = 64
    bias: torch.dtype | None = None
    alibi: bool = False
    hidden: bool = False
    padding_mask: bool = False
    dropout: bool = False
    paged: bool = False


KINDS = {
    "plain": Kind(BF16),
    "dropout": Kind(F16, 128, 128, dropout=True),
    "bias": Kind(BF16, bias=BF16),
    "alibi": Kind(F16, 128, 128, alibi=True),
    "padding": Kind(BF16, 192, 128, padding_mask=True),
    "all": Kind(BF16, bias=F32, alibi=True, hidden=True, padding_mask=True, dropout=True),
    "all-fp32": Kind(F32, 20, 36, bias=F32, alibi=True, hidden=True, padding_mask=True, dropout=True),
    "odd": Kind(F16, 7, 33, hidden=True),
    "paged": Kind(BF16, 128, 128, paged=True),
    "paged-fp32": Kind(F32, 20, 36, bias=F16, alibi=True, hidden=True, paged=True),
}


class Draw(random.Random):
    """`for_cudnn` makes the options that cuDNN never takes rare."""

    def __init__(self, seed, for_cudnn=False):
        super().__init__(seed)
        self.for_cudnn = for_cudnn
        torch.manual_seed(self.getrandbits(32))

    def chance(self, probability):
        return self.random() < probability

    def rare(self, probability):
        return self.chance(probability / 5 if self.for_cudnn else probability)

    def kind(self):
        sizes = self.choice([(8, 8), (20, 36), (33, 7), (64, 64)])
        bias = self.choice([None, None, None, F32, F16, BF16])
        return Kind(self.choice([F32, F32, F16, BF16]), *sizes, bias, *(self.chance(0.3) for _ in range(5)))

    def length(self):
        return self.choice(LENGTHS[:2] if self.rare(0.2) else LENGTHS[2:])

    def side(self, form, sequences, most):
        """The extents, and the batch size and length of the tensors."""
        lengths = [self.choice([0, 1, most, most, *[self.randint(1, most)] * 4]) for _ in range(sequences)]
        longest = self.choice([0, max(lengths), most, 1])
        if form == "whole":
            return Extents(), sequences, most
        if form == "padding":
            padding = torch.arange(most) >= torch.tensor(lengths)[:, None]
            padding = padding.flip(1) if self.chance(0.4) else padding
            return Extents(padding=padding | (torch.rand(sequences, most) < self.choice([0, 0.2]))), sequences, most
        counts = {"lengths": int32(lengths)} if self.chance(0.5) else {"cumulative": running_sum(lengths)}
        if form == "counted":
            return Extents(**counts, longest=longest), sequences, most
        gaps = self.choice([[0], [0, 3, 70]])
        starts = running_sum([length + self.choice(gaps) for length in lengths])
        return Extents(**counts, starts=starts, longest=longest), 1, int(starts[-1]) + self.choice([0, 0, 5])

    def sides(self, kind, sequences, queries, keys):
        forms = ["whole", "counted", "packed"]
        query_form = "padding" if kind.padding_mask else self.choice(forms)
        key_form = self.choice(forms) if self.rare(0.4) else query_form
        if kind.paged:
            key_form = self.choice(forms[:2])
        elif self.chance(0.5):
            query_form, key_form = key_form, query_form
        query_side = self.side(query_form, sequences, queries)
        is_self = (key_form, keys) == (query_form, queries) and self.chance(0.7)
        return query_side, query_side if is_self else self.side(key_form, sequences, keys)

    def scores(self, full):
        broadcast = self.chance(0.4), self.chance(0.4), self.rare(0.25), self.rare(0.25)
        return torch.randn([1 if is_one else size for is_one, size in zip(broadcast, full, strict=True)])

    def options(self, kind, full):
        reach, heads = [-1, 0, 1, 7, 64, 150], full[1]
        options = {
            "window": self.choice([(-1, -1), (-1, 0), (self.choice(reach), 0), tuple(self.choices(reach, k=2))]),
            "bottom_right": self.chance(0.4),
            "scale": self.choice([None, None, 0.3]),
            "dropout": 0.25 * kind.dropout,
            "deterministic": self.chance(0.3),
            "wants_max_logit": self.rare(0.5),
        }
        if kind.hidden:
            options["hidden"] = self.scores(full) > self.choice([-1.5, 0.5, 1.5])
        if kind.bias:
            bias = 2 * self.scores(full)
            options["bias"] = bias.masked_fill(bias < self.choice([-9, -9, -1, 3]), -math.inf).to(kind.bias)
            options |= {"bias_before_scale": self.rare(0.4), "wants_grad_bias": self.chance(0.8)}
        if kind.alibi:
            options |= {"alibi": True, "alibi_slopes": self.choice([None, torch.rand(heads), torch.rand(full[:2])])}
            if self.for_cudnn and self.chance(0.8):
                options |= {"window": (options["window"][0], 0), "bottom_right": False}
                options["alibi_slopes"] = self.choice([None, torch.rand(heads)])
        if self.chance(0.4):
            logits = (3 * torch.randn(heads)).to(self.choice([kind.dtype, F32]))
            options |= {"has_sink": True, "sink_logits": self.choice([None, logits, logits])}
        return options

    def problem(self, kind):
        """With NaN in all of its padding. Also returns a layout for the results."""
        sequences, groups = self.randint(1, 3), self.randint(1, 2)
        heads, keys = groups * self.randint(1, 3), self.length()
        queries = keys if self.chance(0.4) else self.length()
        (query_extents, *query_rows), (key_extents, *key_rows) = self.sides(kind, sequences, queries, keys)
        problem = Problem.random(
            Shape(*query_rows, 0, heads, groups, kind.key_size, kind.value_size),
            kind.dtype,
            key=torch.randn(*key_rows, groups, kind.key_size).to(kind.dtype),
            value=torch.randn(*key_rows, groups, kind.value_size).to(kind.dtype),
            query_extents=query_extents,
            key_extents=key_extents,
            **self.options(kind, (sequences, heads, queries, keys)),
        )
        if kind.paged or self.chance(0.15):
            problem = problem.but(grad_out=None, splits=self.choice([1, 3]) if self.rare(0.5) else 0)
        if kind.paged:
            problem = problem.paged(self.choice([1, 5, 16, 64, 256]))
        problem = problem.with_nan_in_padding()
        layout = self.choice(["dense", "dense", "pitched", "transposed"])
        tensors = {name: getattr(problem, name) for name in ("query", "key", "value", "grad_out", "bias", "hidden")}
        return problem.but(**{name: laid_out(x, layout) for name, x in tensors.items() if x is not None}), layout


@pytest.mark.parametrize("seed", range(60))
def test_the_cpu_matches_float64_on_any_kind(seed):
    draw = Draw(seed)
    problem, layout = draw.problem(draw.kind())
    assert_right(problem, attention.run(problem, "cpu", layout=layout))


@pytest.mark.parametrize(
    ("kind", "seed"),
    [pytest.param(kind, seed, marks=pytest.mark.xdist_group(kind)) for kind in KINDS for seed in range(10)],
)
def test_the_tiled_kernels_match_float64(kind, seed, device):
    problem, layout = Draw(f"{kind} {seed}").problem(KINDS[kind])
    assert_right(problem, attention.run(problem, device, TILED, layout))


@contextlib.contextmanager
def unless_refused(refusals, seed):
    try:
        yield
    except Exception as error:
        if not isinstance(error, c_api.ApiError) or error.status != c_api.UNSUPPORTED:
            error.add_note(f"at seed {seed}")
            raise
        refusals[seed] = str(error)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "least"),
    [
        pytest.param(kind, least, marks=pytest.mark.xdist_group(kind))
        for kind, least in [("plain", 6), ("dropout", 3), ("bias", 2), ("alibi", 3), ("padding", 6)]
    ],
)
def test_cudnn_matches_float64_and_serves_its_share(kind, least, request):
    """Asked for by name, it serves or raises. Without dropout, backward also takes the other back end's forward."""
    if request.config.getoption("--cap") or torch.cuda.get_device_capability()[0] not in (9, 10):
        least = 0  # cuDNN gets no ragged sequences there.
    seeds, refusals = range(10), {}
    for seed in seeds:
        problem, layout = Draw(f"{kind} {seed}", for_cudnn=True).problem(KINDS[kind])
        with unless_refused(refusals, seed):
            kept = attention.recovered_kept(problem, "cuda", CUDNN) if problem.dropout else None
            assert_right(problem, attention.run(problem, "cuda", CUDNN, layout), kept)
        for first, second in [(CUDNN, TILED), (TILED, CUDNN)] * (problem.grad_out is not None and not problem.dropout):
            with unless_refused({}, seed):
                results = attention.forward(problem, "cuda", first, layout)
                assert_right(problem, attention.backward(problem, results, "cuda", second))
    assert len(seeds) - len(refusals) >= least, refusals
